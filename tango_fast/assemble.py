"""Builds one rank's engines, graders, policies and scheduler."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tango_fast.checkpoint.samples import read_samples
from tango_fast.checkpoint.shelf import RunState, Shelf
from tango_fast.colocate import Colocator
from tango_fast.config import Role
from tango_fast.devices import memory_limit
from tango_fast.engines.bucket import Bucket
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineSpec, vllm_options
from tango_fast.errors import RunError
from tango_fast.feeder import Feeder
from tango_fast.grading.pool import Graders
from tango_fast.keeping import restored
from tango_fast.model.decoder import Shape
from tango_fast.policy import Policy
from tango_fast.preflight import Job
from tango_fast.ranks import World
from tango_fast.records import Problem
from tango_fast.rewards import ClassAverages
from tango_fast.rollout import Crew, Voice
from tango_fast.schedule import batch_rows, derive_seed
from tango_fast.scheduler import Scheduler
from tango_fast.trace import Trace

_FRESH = RunState()


@contextmanager
def assembled(world: World, job: Job, start: RunState = _FRESH) -> Iterator[Scheduler]:
    """The child processes end on leaving."""
    config, compute, logs = job.config, world.compute, Path(job.config.run.dir) / "logs"
    if any(settings != job.plan.settings for settings in world.gather(job.plan.settings)):
        raise RunError("the nodes differ, and planned differently: set memory.gpu_gib and memory.host_gib to the least")
    world, trace = world.sharded_over(config.memory.shard_ranks), Trace(world.rank, config.run.trace)

    def load(role: Role) -> Policy:
        policy = Policy(
            job.sources[role],
            config.roles[role],
            world,
            with_reference=config.algorithm.kl_coef > 0,
            on_host=config.memory.offload == "optimizer",
            seed=derive_seed(config.run.seed, role),
        )
        return restored(policy, role, start, logs.parent)

    def batch_at(step: int) -> list[Problem]:
        rows = batch_rows(config.run.seed, step, config.algorithm.problems, len(job.problems))
        return [job.problems[row] for row in rows]

    with ExitStack() as stack:
        graders = stack.enter_context(closing(Graders(config.grading, trace)))
        shapes = [Shape(source.config) for source in job.sources.values()]
        bucket = stack.enter_context(closing(Bucket(shapes, compute.dtype, compute.device)))
        engines = {}
        for role in config.roles:
            log = logs / f"{role}-engine-{world.rank}.log"
            engine = Engine(f"{role} engine", _engine_spec(world, job, role), bucket, log, trace)
            engines[role] = stack.enter_context(closing(engine))
            if compute.device.type == "cuda":
                engine.wait_until_started()  # vLLM measures free memory as it starts and falls asleep
        colocator = Colocator(config.memory, world, engines, load, trace)
        for engine in engines.values():
            engine.wait_until_started()
        stack.enter_context(memory_limit(compute.device, job.plan.hardware.device_bytes, job.plan.engines_beside))
        voices = {role: Voice(config.roles[role], job.prompters[role], engine) for role, engine in engines.items()}
        crew = Crew(voices, graders, stack.enter_context(closing(Feeder())))
        ahead = read_samples(Shelf(logs.parent).path(start.step))
        yield Scheduler(config, world, colocator, crew, batch_at, trace, ClassAverages(*start.class_averages), ahead)


def _engine_spec(world: World, job: Job, role: Role) -> EngineSpec:
    config, settings = job.config, job.config.roles[role]
    return EngineSpec(
        job.engine,
        job.sources[role],
        world.compute.device,
        world.compute.dtype,
        max_length=settings.max_length,
        max_sequences=config.engine.max_sequences,
        cache_bytes=int(settings.cache_gib * 2**30),
        threads=max(1, world.cores // (1 if config.memory.sharing == "none" else 2)),
        timeout=config.run.timeout,
        vllm_options=vllm_options(config.engine),
    )
