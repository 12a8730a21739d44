"""Samplers. Each runs in a child process on its rank's device: client.py talks to child.py."""
