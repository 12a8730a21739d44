"""A simulation that runs the real scheduler on a virtual clock, with cost models for the engines and the trainer."""
