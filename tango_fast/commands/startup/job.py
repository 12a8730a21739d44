"""What a command has to work with once its config, data and models have been checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tango_fast.algorithm.schedule import batch_rows, derive_seed
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config, Role
from tango_fast.data.store import Problems
from tango_fast.engines.spec import EngineKind
from tango_fast.evaluation.cases import Case
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.plan import Plan
from tango_fast.planning.choose import PlanEstimate
from tango_fast.records import START_POSITION, DataPosition, Problem
from tango_fast.text.prompts import Prompter


@dataclass(frozen=True)
class Models:
    """Each role's model files and prompter, the kind of engine, and the memory plan. No weights are loaded yet."""

    sources: Mapping[Role, ModelSource]
    prompters: Mapping[Role, Prompter]
    engine: EngineKind
    estimate: PlanEstimate

    @property
    def infos(self) -> dict[Role, ModelInfo]:
        return {role: ModelInfo(source.config) for role, source in self.sources.items()}


@dataclass(frozen=True)
class Job:
    """The checked inputs of `train`, `sft` or `distill`. It is pickled and sent to every rank."""

    config: Config
    problems: Problems
    models: Models
    hooks: Hooks
    cases: Sequence[Case] = ()  # These are the benchmarks' cases.
    mixture: Sequence[tuple[int, float]] = ()  # This has each data source's number of rows and its weight.

    @property
    def plan(self) -> Plan:
        return self.models.estimate.plan

    def batch(self, step: int, size: int, start: DataPosition = START_POSITION, refill: int = 0) -> list[Problem]:
        """Return the problems of a step, for a run that has had this batch size since `start`.

        `refill` numbers the further batches that filtering may need. Each comes from another shuffle of the data or, if
        the data is read in order, is one of the batches that follow.
        """
        shuffle = self.config.data.shuffle
        seed = derive_seed(self.config.run.seed, "refill", refill) if refill else self.config.run.seed
        step = step if shuffle else step + refill
        rows = batch_rows(seed, step, size, len(self.problems), self.mixture, start, shuffle)
        return [self.problems[row] for row in rows]
