"""Benchmarks: their cases, scoring them, and the figures."""
