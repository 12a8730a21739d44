"""Benchmarks. Each is `python -m benchmarks.NAME [--json]`, on a CPU or a GPU; see docs/performance.md."""
