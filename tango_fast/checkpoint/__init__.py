"""A run's folder and its record, and saving, resuming, migrating and exporting checkpoints."""
