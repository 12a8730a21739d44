"""What a command has to work with once all has been checked, and building one rank's trainer from it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.algorithm.schedule import batch_rows, derive_seed, update_offset_of
from tango_fast.checkpoint.resume import load_samples_made_ahead
from tango_fast.checkpoint.store import RunState
from tango_fast.checks.engine import should_try_speculation, start_with_speculation
from tango_fast.checks.machine import shareable_bucket
from tango_fast.commands.startup.writer import RunWriter
from tango_fast.config.schema import Config, Role
from tango_fast.data.store import Problems
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineKind, EngineSpec
from tango_fast.engines.weight_sync import Bucket
from tango_fast.errors import log
from tango_fast.evaluation.cases import Case
from tango_fast.grading.graders import Graders
from tango_fast.grading.worker import takes_steps
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.plan import Plan
from tango_fast.planning.choose import PlanEstimate
from tango_fast.records import START_POSITION, DataPosition, Problem
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.episodes import RolloutWorkers, Sampler
from tango_fast.rollout.event_loop import EventLoop
from tango_fast.rollout.manager import RolloutManager
from tango_fast.rollout.step import Trainer
from tango_fast.runtime.devices import memory_limit
from tango_fast.runtime.distributed import World
from tango_fast.runtime.functions import FunctionSource
from tango_fast.runtime.trace import Trace
from tango_fast.scorers import make_scorer
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.losses import load_functions
from tango_fast.trainer.policy import Policy


@dataclass(frozen=True)
class Models:
    sources: Mapping[Role, ModelSource]
    prompters: Mapping[Role, Prompter]
    engine: EngineKind
    forecast: PlanEstimate


@dataclass(frozen=True)
class Job:
    config: Config
    problems: Problems
    models: Models
    functions: Mapping[str, FunctionSource] = field(default_factory=dict)  # the user's own, by key
    cases: Sequence[Case] = ()  # of the benchmarks
    mixture: Sequence[tuple[int, float]] = ()  # each source's rows and weight

    @property
    def plan(self) -> Plan:
        return self.models.forecast.plan

    def batch(self, seed: int, step: int, size: int, start: DataPosition = START_POSITION) -> list[Problem]:
        return [self.problems[row] for row in batch_rows(seed, step, size, len(self.problems), self.mixture, start)]


def load_policy(world: World, job: Job, role: Role, with_reference: bool) -> Policy:
    return Policy(
        job.models.sources[role],
        job.config.roles[role],
        world,
        with_reference=with_reference,
        plan=job.plan.roles[role],
        on_host=job.plan.offload == "optimizer",
        seed=derive_seed(job.config.run.seed, role),
    )


@contextmanager
def build_trainer(world: World, job: Job, writer: RunWriter | None = None) -> Iterator[Trainer]:
    """With a writer it goes on from that one's checkpoint. The child processes end on leaving."""
    config = job.config
    models = job.models
    compute = world.compute
    start = writer.state if writer else RunState()
    position = start.position or START_POSITION
    world = world.sharded_over(job.plan.shard_ranks)
    trace = Trace(world.rank, config.run.trace)

    def load(role: Role) -> Policy:
        policy = load_policy(world, job, role, config.holds_reference(role))
        return writer.restored(role, policy) if writer else policy

    def batch_at(step: int, refill: int) -> list[Problem]:
        seed = derive_seed(config.run.seed, "refill", refill) if refill else config.run.seed
        return job.batch(seed, step, config.algorithm.problems, position)

    with ExitStack() as stack:
        graders = stack.enter_context(closing(Graders(config, job.functions, trace)))
        shapes = [ModelInfo(models.sources[role].config) for role in config.sampled_roles]
        bucket = stack.enter_context(closing(shareable_bucket(shapes, compute, config.run.timeout)))
        passed = world.local_rank == 0 and should_try_speculation(config, compute, models.engine)
        drafts = world.gather(passed)[world.rank - world.local_rank]  # One rank checks for its whole node.
        engines = {}
        # Under a split a rank samples for one role only, except in an evaluation, which uses every rank for both.
        for role in [role for role in config.sampled_roles if job.cases or world.rank in job.plan.samplers(role)]:
            start_engine = partial(_engine, world, job, role, bucket, trace)
            engine = start_with_speculation(start_engine, config) if drafts else start_engine(config)
            engines[role] = stack.enter_context(closing(engine))
            if compute.device.type == "cuda":
                engine.wait_until_started()  # vLLM measures free memory as it starts and falls asleep
        colocator = Colocator(job.plan, world, engines, load, trace)
        for engine in engines.values():
            engine.wait_until_started()
        stack.enter_context(
            memory_limit(compute.device, models.forecast.hardware.device_bytes, models.forecast.engines_beside)
        )
        samplers = {
            role: Sampler(config.roles[role], models.prompters[role], engines.get(role))
            for role in config.sampled_roles
        }
        stored = load_samples_made_ahead(writer.record, start.step) if writer else {}
        workers = RolloutWorkers(samplers, graders, stack.enter_context(closing(EventLoop())), stored)
        rollouts = RolloutManager(
            config, job.plan, world, colocator, workers, batch_at, trace, update_offset_of(config, position)
        )
        scorer = make_scorer(config, ClassAverages(*start.class_averages), colocator.policies, models.prompters)
        functions = load_functions(config, job.functions)
        yield Trainer(config, colocator, rollouts, scorer, trace, functions, takes_steps(graders.source))


def _engine(world: World, job: Job, role: Role, bucket: Bucket, trace: Trace, config: Config) -> Engine:
    if config.engine.speculation is True and world.rank == 0:
        log.info("starting the %s engine with drafts", role)
    spec = EngineSpec.of(config, role, job.models.engine, job.models.sources[role], world.compute, job.plan.roles[role])
    spec = replace(spec, threads=max(1, world.cores // (1 if job.plan.sharing == "none" else 2)))
    return Engine(f"{role} engine", spec, bucket, Path(config.run.dir, f"logs/{role}-engine-{world.rank}.log"), trace)
