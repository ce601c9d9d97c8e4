from hamtorch.cli.main import main

raise SystemExit(main())
