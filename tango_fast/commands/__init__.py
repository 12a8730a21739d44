"""The commands that are built on the others, or only look: demo, experiment, plan, doctor, data and grade."""
