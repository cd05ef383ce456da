"""Benchmarks. Each runs by itself as `python -m benchmarks.NAME [--quick] [--json FILE]`."""
