"""How well judgements of steps agree with labels of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tango_fast.records import StepLabels

RESAMPLES = 1000
Figure = list[float]  # the value, and its 95% interval's ends


def first_wrong(steps: Sequence[bool]) -> int | None:
    """Counted from 1."""
    return steps.index(False) + 1 if False in steps else None


class Tally(NamedTuple):
    """Counts of steps, or arrays of such counts, by label and judgement."""

    right_passed: Any = 0
    right_failed: Any = 0
    wrong_passed: Any = 0
    wrong_failed: Any = 0

    @staticmethod
    def of(labels: StepLabels, judgements: Sequence[bool | None] | None) -> "Tally":
        """An unreadable verification finds no wrong step. A step that either side leaves open is left out."""
        pairs = list(zip(labels, judgements or [True] * len(labels), strict=False))
        return Tally(*(pairs.count((label, passed)) for label in (True, False) for passed in (True, False)))

    def f1(self) -> Any:
        """For finding wrong steps."""
        found = 2 * self.wrong_failed
        return found / np.maximum(found + self.wrong_passed + self.right_failed, 1e-9)

    def balanced_accuracy(self) -> Any:
        of_right = self.right_passed / np.maximum(self.right_passed + self.right_failed, 1e-9)
        of_wrong = self.wrong_failed / np.maximum(self.wrong_passed + self.wrong_failed, 1e-9)
        return (of_right + of_wrong) / 2


def step_scores(tallies: Sequence[Tally]) -> dict[str, float | None]:
    """None where the steps cannot tell: F1 needs a wrong or a failed step, and balanced accuracy both labels."""
    total = Tally(*map(sum, zip(*tallies, strict=True)))
    right = total.right_passed + total.right_failed
    wrong = total.wrong_passed + total.wrong_failed
    return {
        "step_f1": float(total.f1()) if wrong or total.right_failed else None,
        "step_balanced_accuracy": float(total.balanced_accuracy()) if right and wrong else None,
    }


def step_figures(tallies: Sequence[Tally]) -> dict[str, Figure]:
    """The intervals are from a Bayesian bootstrap of the solutions, since one's steps are not independent.

    Half a step is added to each count, as Jeffreys' prior does, so that a few steps never give a narrow one.
    """
    if not tallies:
        return {}
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=(RESAMPLES, len(tallies)))
    resampled = Tally(*(weights @ np.array(tallies) + rng.gamma(0.5, size=(RESAMPLES, 4))).T)
    spreads = {"step_f1": resampled.f1(), "step_balanced_accuracy": resampled.balanced_accuracy()}
    return {name: with_ends(value, spreads[name]) for name, value in step_scores(tallies).items() if value is not None}


def with_ends(value: float, resampled: np.ndarray) -> Figure:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return [float(each) for each in (value, min(low, value), max(high, value))]
