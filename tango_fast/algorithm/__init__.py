"""The RL method: the schedule of steps, the rewards and the advantages."""
