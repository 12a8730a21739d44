"""The commands that only sample: `eval`, `audit`, `verify`, `solve` and `distill`."""
