"""The method itself: the step plan, rewards and advantages."""
