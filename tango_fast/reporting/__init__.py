"""What runs have logged, read back and drawn."""
