"""vLLM's own worker processes import this, and so find a CPU build's kernels as our engine's process does."""

from tango_fast.engines.vllm_engine import load_cpu_kernels

load_cpu_kernels()


class Extension:
    """vLLM wants a class to name."""
