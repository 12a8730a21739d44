"""The config: its schema, loading and validation, and other trainers' names for its keys."""
