"""Metrics for how well a verifier's judgements of steps agree with their true labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tango_fast.records import StepLabels

RESAMPLES = 1000
Estimate = list[float]  # This holds a value, then the low and high ends of its 95% confidence interval.


def find_first_wrong(steps: Sequence[bool]) -> int | None:
    """Return the number of the first wrong step, counted from 1, or None if every step is correct."""
    return steps.index(False) + 1 if False in steps else None


class StepConfusion(NamedTuple):
    """A confusion matrix of steps, by true label (right or wrong) and by judgement (passed or failed).

    Each field is a count, or an array of counts with one for each bootstrap resample.
    """

    right_passed: Any = 0
    right_failed: Any = 0
    wrong_passed: Any = 0
    wrong_failed: Any = 0

    @staticmethod
    def of(labels: StepLabels, judgements: Sequence[bool | None] | None) -> "StepConfusion":
        """Count the steps of one solution, leaving out any whose label or judgement is None.

        An unreadable verification, for which `judgements` is None, counts as passing every step.
        """
        pairs = list(zip(labels, judgements or [True] * len(labels), strict=False))
        return StepConfusion(*(pairs.count((label, passed)) for label in (True, False) for passed in (True, False)))

    def f1(self) -> Any:
        """Return the F1 score, with wrong steps as the positive class."""
        twice_detected = 2 * self.wrong_failed
        return twice_detected / np.maximum(twice_detected + self.wrong_passed + self.right_failed, 1e-9)

    def balanced_accuracy(self) -> Any:
        """Return the mean of the accuracies on right steps and on wrong steps."""
        right_accuracy = self.right_passed / np.maximum(self.right_passed + self.right_failed, 1e-9)
        wrong_accuracy = self.wrong_failed / np.maximum(self.wrong_passed + self.wrong_failed, 1e-9)
        return (right_accuracy + wrong_accuracy) / 2


def step_scores(confusions: Sequence[StepConfusion]) -> dict[str, float | None]:
    """Return the F1 score and the balanced accuracy over the steps of all solutions, with None if one is undefined.

    F1 needs at least one wrong or failed step, and balanced accuracy needs both right and wrong steps.
    """
    total = StepConfusion(*map(sum, zip(*confusions, strict=True)))
    right = total.right_passed + total.right_failed
    wrong = total.wrong_passed + total.wrong_failed
    return {
        "step_f1": float(total.f1()) if wrong or total.right_failed else None,
        "step_balanced_accuracy": float(total.balanced_accuracy()) if right and wrong else None,
    }


def step_estimates(confusions: Sequence[StepConfusion]) -> dict[str, Estimate]:
    """Return those metrics of `step_scores` that are defined, each with its 95% confidence interval.

    The intervals come from a Bayesian bootstrap over solutions, because the steps of one solution are not independent.
    Half a step is added to each count, as in Jeffreys' prior, so that a small sample never gives a narrow interval.
    """
    if not confusions:
        return {}
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=(RESAMPLES, len(confusions)))
    resampled = StepConfusion(*(weights @ np.array(confusions) + rng.gamma(0.5, size=(RESAMPLES, 4))).T)
    draws = {"step_f1": resampled.f1(), "step_balanced_accuracy": resampled.balanced_accuracy()}
    scores = step_scores(confusions)
    return {name: with_interval(value, draws[name]) for name, value in scores.items() if value is not None}


def with_interval(value: float, resampled: np.ndarray) -> Estimate:
    """Return the value with the central 95% interval of its resamples, widened if needed to contain the value."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return [float(value), float(min(low, value)), float(max(high, value))]
