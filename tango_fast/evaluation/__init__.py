"""Evaluation on benchmarks: loading their cases, running the models on them, and computing the metrics."""
