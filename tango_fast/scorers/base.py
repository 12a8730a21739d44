"""A scorer turns a step's episodes into groups with rewards, beyond the grade if it has any. Every rank's is alike."""

from collections.abc import Sequence

from tango_fast.algorithm.rewards import ClassAverages, generator_group
from tango_fast.config.schema import Config, Role
from tango_fast.records import Episode, FinishedEpisodes, Group, Rating, StepPlan


class Scorer:
    """The grade alone: plain RL. The others add to it."""

    computes_as: Role | None = None  # the role whose training state `finish` needs on the device

    def __init__(self, config: Config, averages: ClassAverages) -> None:
        self.config = config
        self.averages = averages  # checkpoints keep them
        self.figures: dict[str, float | None] = {}  # of the last step, for the metrics
        self.judged: list[Episode] = []  # its episodes in order, where the scorer has added verifications

    def score(self, plan: StepPlan, arrived: FinishedEpisodes) -> list[Group]:
        """The groups that are ready, now that these episodes have arrived."""
        return [generator_group(episode, self.config) for episode in arrived.episodes]

    def finish(self, plan: StepPlan) -> list[Group]:
        """The rest, once all have. The device is free for the update by then, and the step will be finished."""
        return []

    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[Rating]:
        """Of a scorer that rates: that each (question, solution) is right, or each of its steps.

        Every rank must be given the same.
        """
        raise NotImplementedError
