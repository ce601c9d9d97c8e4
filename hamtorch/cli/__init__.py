"""The `hamtorch` command. Modules here import torch only once a command runs."""
