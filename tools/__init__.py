"""What the demo, tests and benchmarks share. `python tools/run.py` is the entry point."""
