"""Benchmarks and studies. `python -m experiments.NAME` runs one and rewrites its tables in the docs."""
