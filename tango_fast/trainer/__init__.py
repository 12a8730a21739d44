"""The FSDP2 policies, their losses and their updates. The training step that calls them is in rollout/step.py."""
