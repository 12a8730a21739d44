"""A run's folder: its record, checkpoints, metrics and report."""
