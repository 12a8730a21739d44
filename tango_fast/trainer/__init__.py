"""The sharded models and their updates."""
