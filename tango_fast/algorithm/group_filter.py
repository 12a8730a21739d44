"""Keeps groups by their accuracy, as PRIME and DAPO do.

A step's candidates are an endless sequence of problems, and its batch is the first B of them that pass. So the batch
depends neither on the ranks nor on how many candidates each round samples.
"""

import math
from collections.abc import Mapping

from tango_fast.config.schema import AlgorithmConfig
from tango_fast.errors import Fault, StepFailed

# Every round of sampling waits for its slowest response, so a round asks for more than it expects to need.
_OVERSAMPLING = 1.25


def kept_candidates(algorithm: AlgorithmConfig, accuracies: Mapping[int, float]) -> list[int]:
    """Return the numbers of the first candidates whose accuracy is in range, up to a full batch."""
    low, high = algorithm.keep_accuracy
    return [candidate for candidate in sorted(accuracies) if low <= accuracies[candidate] <= high][: algorithm.problems]


def next_candidates(algorithm: AlgorithmConfig, accuracies: Mapping[int, float], step: int) -> range:
    """Return the numbers of the candidates to sample next, which is an empty range once the batch is full.

    Raise `StepFailed` if `algorithm.max_batches` batches of candidates have not filled it.
    """
    sampled = len(accuracies)
    kept = len(kept_candidates(algorithm, accuracies))
    limit = algorithm.max_batches * algorithm.problems
    if kept < algorithm.problems and sampled >= limit:
        low, high = algorithm.keep_accuracy
        below = sum(accuracy < low for accuracy in accuracies.values())
        above = sum(accuracy > high for accuracy in accuracies.values())
        raise StepFailed(
            Fault(
                f"step {step} kept {kept} of the {algorithm.problems} groups that it needs, from {sampled} problems: "
                f"{below} were below algorithm.keep_accuracy = [{low}, {high}] and {above} above it. Raise "
                f"algorithm.max_batches to go on, or resume with --allow-changes and a wider range or "
                f"{'easier' if below > above else 'harder'} problems"
            )
        )
    wanted = math.ceil(_OVERSAMPLING * (algorithm.problems - kept) * sampled / max(1, kept))
    return range(sampled, min(limit, sampled + wanted))
