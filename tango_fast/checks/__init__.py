"""Checks of a machine and a model against plain references: kernels, a model's family, and a real engine."""
