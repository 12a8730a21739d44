"""Benchmarks for a CPU or a GPU. Run one with `python -m benchmarks.NAME [--json]`; see docs/performance.md."""
