"""Keeps groups by their accuracy, as PRIME and DAPO do.

A step's candidates are an endless sequence of problems, and its batch is the first B of them that pass. So the batch
depends neither on the ranks nor on how many candidates each round samples.
"""

import math
from collections.abc import Mapping

from tango_fast.config.schema import AlgorithmConfig
from tango_fast.errors import Fault, StepFailed

_SPARE = 1.25  # every round pays a long tail, so one asks for more than it expects to need


def kept(algorithm: AlgorithmConfig, accuracies: Mapping[int, float]) -> list[int]:
    low, high = algorithm.keep_accuracy
    return [candidate for candidate in sorted(accuracies) if low <= accuracies[candidate] <= high][: algorithm.problems]


def next_candidates(algorithm: AlgorithmConfig, accuracies: Mapping[int, float], step: int) -> range:
    """Empty once the batch is full."""
    sampled = len(accuracies)
    found = len(kept(algorithm, accuracies))
    most = algorithm.max_batches * algorithm.problems
    if found < algorithm.problems and sampled >= most:
        low, high = algorithm.keep_accuracy
        below = sum(each < low for each in accuracies.values())
        above = sum(each > high for each in accuracies.values())
        raise StepFailed(
            Fault(
                f"step {step} kept {found} of the {algorithm.problems} groups that it needs, from {sampled} problems: "
                f"{below} were below algorithm.keep_accuracy = [{low}, {high}] and {above} above it. Raise "
                f"algorithm.max_batches to go on, or resume with --allow-changes and a wider range or "
                f"{'easier' if below > above else 'harder'} problems"
            )
        )
    wanted = math.ceil(_SPARE * (algorithm.problems - found) * sampled / max(1, found))
    return range(sampled, min(most, sampled + wanted))
