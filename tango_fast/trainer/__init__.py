"""The FSDP2 policies, their losses and their updates."""
