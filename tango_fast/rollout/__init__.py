"""The RL step: it schedules sampling, grading and training, and decides which of them holds each GPU."""
