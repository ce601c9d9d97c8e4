"""Studies and benchmarks. Run one with `python -m experiments.NAME`; it writes under `logs/`."""
