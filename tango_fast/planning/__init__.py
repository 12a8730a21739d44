"""The planner, which predicts a run's memory and time without loading any weights, and chooses settings by them.

`hardware`, `lengths` and `role` describe the run. `memory` predicts bytes, and `timing` and `steps` predict seconds.
`choose` searches for the fastest plan that fits, and `advice` says which changes would make a run fit or go faster.
`pessimistic` times the chosen plan again under worse assumptions, and `sft_outputs` knows the shapes of models that
an SFT has yet to write.
"""
