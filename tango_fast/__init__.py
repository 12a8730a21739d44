"""A trainer for RL Tango. Its public surface is the command line and the config keys."""

__version__ = "0.1.0"
