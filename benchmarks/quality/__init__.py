"""Compares Coterie with baselines on public data sets: `python -m benchmarks.quality --help`."""
