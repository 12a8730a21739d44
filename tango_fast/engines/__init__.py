"""Inference engines. Each runs in a child process on its rank's device: client.py talks to server.py."""
