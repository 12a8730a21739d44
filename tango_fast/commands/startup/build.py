"""Builds one rank's trainer from a job: its graders, engines and policies, in that order."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.algorithm.schedule import derive_seed, update_offset_of
from tango_fast.checkpoint.checkpointer import Checkpointer
from tango_fast.checkpoint.resume import load_samples_made_ahead
from tango_fast.checkpoint.store import RunState
from tango_fast.checks.machine import shareable_bucket
from tango_fast.checks.speculation import should_try_speculation, start_with_speculation
from tango_fast.commands.startup.job import Job
from tango_fast.config.schema import Config, Role
from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup, EngineShard
from tango_fast.engines.spec import EngineSpec
from tango_fast.errors import log
from tango_fast.grading.graders import Graders
from tango_fast.records import START_POSITION, Problem
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.episodes import RolloutWorkers, Sampler
from tango_fast.rollout.event_loop import EventLoop
from tango_fast.rollout.manager import RolloutManager
from tango_fast.rollout.step import Trainer
from tango_fast.runtime.devices import limit_trainer_memory
from tango_fast.runtime.distributed import World
from tango_fast.runtime.functions import load_hook
from tango_fast.runtime.status import activity
from tango_fast.runtime.trace import Trace
from tango_fast.scorers import make_scorer
from tango_fast.trainer.policy import Policy


@contextmanager
def build_trainer(world: World, job: Job, checkpointer: Checkpointer | None = None) -> Iterator[Trainer]:
    """Yield this rank's trainer, restored from the checkpointer's checkpoint. Its child processes end on leaving."""
    config = job.config
    estimate = job.models.estimate
    state = checkpointer.state if checkpointer else RunState()
    position = state.position or START_POSITION
    world = world.sharded_over(job.plan.shard_ranks)
    trace = Trace(world.rank, config.run.trace)

    def batch_at(step: int, refill: int) -> list[Problem]:
        return job.batch(step, config.algorithm.problems, position, refill)

    with ExitStack() as stack:
        # An engine's leader grades for all the ranks of its group. A pool starts only the workers that it uses.
        grading = config.with_overrides({"grading.workers": config.grading.workers * job.plan.tensor_parallel})
        graders = stack.enter_context(closing(Graders(grading, job.hooks, trace)))
        engines = _start_engines(world, job, trace, stack)
        colocator = Colocator(job.plan, world, engines, trace)
        for role in job.plan.roles:
            policy = load_policy(world, job, role, config.holds_reference(role))
            if checkpointer:
                checkpointer.restore(role, policy)
            colocator.add_policy(role, policy)
        for engine in engines.values():
            engine.wait_until_started()
        stack.enter_context(
            limit_trainer_memory(world.compute.device, estimate.hardware.device_bytes, estimate.colocated_engine_bytes)
        )

        prompters = job.models.prompters
        samplers = {
            role: Sampler(config.roles[role], prompters[role], engines.get(role)) for role in config.sampled_roles
        }
        stored = load_samples_made_ahead(checkpointer.record, state.step) if checkpointer else {}
        workers = RolloutWorkers(samplers, graders, stack.enter_context(closing(EventLoop())), batch_at, stored)
        rollouts = RolloutManager(config, colocator, workers, trace, update_offset_of(config, position))
        scorer = make_scorer(config, ClassAverages(*state.class_averages), colocator.policies, prompters)
        hooks = replace(graders.hooks, advantage=load_hook(job.hooks.advantage), loss=load_hook(job.hooks.loss))
        yield Trainer(config, colocator.policies, rollouts, scorer, trace, hooks)


@activity("loading the weights")
def load_policy(world: World, job: Job, role: Role, with_reference: bool) -> Policy:
    """Load this rank's shard of a role's starting model, as the job's plan lays it out."""
    return Policy(
        job.models.sources[role],
        job.config.roles[role],
        world,
        with_reference=with_reference,
        plan=job.plan.roles[role],
        on_host=job.plan.offload == "optimizer",
        seed=derive_seed(job.config.run.seed, role),
    )


@activity("starting the engines")
def _start_engines(world: World, job: Job, trace: Trace, stack: ExitStack) -> dict[Role, EngineShard]:
    """Start this rank's engines, asleep, and have `stack` close them. On a CPU they may still be starting."""
    config = job.config
    infos = [job.models.infos[role] for role in config.sampled_roles]
    bucket = stack.enter_context(closing(shareable_bucket(infos, world.compute, config.run.timeout)))
    size = job.plan.tensor_parallel
    group = EngineGroup.of(world, size, bucket)
    passed_check = world.local_rank == 0 and should_try_speculation(config, world.compute, job.models.engine, size)
    speculates = world.gather(passed_check)[world.rank - world.local_rank]  # One rank checks for its whole node.
    engines = {}
    for role in config.sampled_roles:
        # Under a split a rank samples for one role only, except in an evaluation, which uses every rank for both.
        if job.cases or world.rank in job.plan.sampling_ranks(role):
            engine: EngineShard
            if group.is_leader:
                start = partial(_start_engine, world, job, role, group, trace)
                engine = start_with_speculation(start, config) if speculates else start(config)
            else:
                engine = EngineShard(f"{role} engine", job.models.sources[role], group)
            engines[role] = stack.enter_context(closing(engine))
            if world.compute.device.type == "cuda":
                engine.wait_until_started()  # vLLM measures free memory as it starts and falls asleep.
                group.barrier()
    return engines


def _start_engine(world: World, job: Job, role: Role, group: EngineGroup, trace: Trace, config: Config) -> Engine:
    if config.engine.speculation is True and world.rank == 0:
        log.info("starting the %s engine with speculative decoding", role)
    spec = EngineSpec.of(config, role, job.models.engine, job.models.sources[role], world.compute, job.plan)
    spec = replace(spec, threads=max(1, world.cores // (1 if job.plan.sharing == "none" else 2)))
    return Engine(f"{role} engine", spec, group, Path(config.run.dir, f"logs/{role}-engine-{world.rank}.log"), trace)
