"""Infrastructure for a run: devices, ranks, child processes, signals, files, and loading the user's functions."""
