"""The interface of a scorer. Every rank's scorer receives the same episodes, and must return the same groups."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tango_fast.algorithm.rewards import ClassAverages, generator_group
from tango_fast.config.schema import Config
from tango_fast.records import Episode, FinishedEpisodes, Group, StepPlan

Metrics = Mapping[str, float | None]


class BatchScores(NamedTuple):
    """What a scorer returns once it has seen the whole batch."""

    groups: Sequence[Group]  # These are the groups that `score` has not already returned.
    episodes: Sequence[Episode]  # These are the batch's episodes, with any step scores that the scorer has added.
    metrics: Metrics


class Scorer:
    """Rewards each solution by its grade alone, which is plain outcome RL. The other scorers add to that."""

    def __init__(self, config: Config, averages: ClassAverages) -> None:
        self.config = config
        self.averages = averages  # Checkpoints store these.

    def score(self, plan: StepPlan, finished: FinishedEpisodes) -> list[Group]:
        """Return the groups whose rewards are known, now that these episodes have finished."""
        return [generator_group(episode, self.config) for episode in finished.episodes]

    def score_batch(self, plan: StepPlan, episodes: Sequence[Episode]) -> BatchScores:
        """Return any rewards that needed the whole batch, with the scorer's metrics for this step.

        It is called once a step, when sampling has finished and the device is free. From then on the step is not
        interrupted, so this is also where a scorer updates `averages` or its model's weights. A checkpoint stores those
        two and nothing else of a scorer, so any other state must not outlive the step.
        """
        return BatchScores([], episodes, {})
