"""Training: one start-up, and the loops of RL and SFT."""
