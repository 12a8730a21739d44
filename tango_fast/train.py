"""`tango-fast train`: builds each rank's policies, engines and graders, and runs the steps."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tango_fast.config import Config, Role
from tango_fast.engines.bucket import Bucket
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineSpec
from tango_fast.errors import RunError
from tango_fast.grading.pool import Graders
from tango_fast.metrics import append_row, step_row
from tango_fast.model.decoder import Shape
from tango_fast.policy import Policy
from tango_fast.preflight import METRICS_FILE, Job, prepare
from tango_fast.ranks import World, launch
from tango_fast.records import UpdateStats
from tango_fast.rollout import Voice
from tango_fast.schedule import batch_rows, plan_step
from tango_fast.scheduler import Scheduler
from tango_fast.selfcheck import require_agreement
from tango_fast.trace import Trace

log = logging.getLogger(__name__)

_GAP_LIMIT = 0.3  # about ten times what rounding to bf16 gives


def train(config: Config) -> None:
    launch(config.run, _train, prepare(config))


def _train(world: World, job: Job) -> None:
    config, folder, first = job.config, Path(job.config.run.dir), world.rank == 0
    if first:
        _announce(world, job)
    if world.compute.device.type == "cuda":
        require_agreement(world.compute, (source.config for source in job.sources.values()))
        torch.cuda.empty_cache()
    with assembled(world, job) as (scheduler, policies), logging_redirect_tqdm():
        progress = tqdm(range(1, config.run.steps + 1), unit="step", disable=not first)
        for step in progress:
            began, plan = time.perf_counter(), plan_step(config, step)
            rows = batch_rows(config.run.seed, step, config.algorithm.problems, len(job.problems))
            episodes, stats = scheduler.step(plan, [job.problems[row] for row in rows])
            if first:
                row = step_row(plan, episodes, stats, time.perf_counter() - began)
                append_row(folder / METRICS_FILE, row)
                progress.set_postfix({key: row[key] for key in ("role", "accuracy", "loss")}, refresh=False)
                if not stats.tokens:
                    log.warning("step %d trained nothing: every prompt exceeds verifier.max_prompt_tokens", step)
            _stop_if_unsound(config, plan.role, policies[plan.role], stats)
        for role, policy in policies.items():
            if not policy.settings.frozen:
                policy.save(folder / role)


def _stop_if_unsound(config: Config, role: Role, policy: Policy, stats: UpdateStats) -> None:
    if policy.skipped_in_a_row >= config.run.max_skipped_steps:
        raise RunError(f"{policy.skipped_in_a_row} {role} gradients in a row were not finite: lower {role}.lr")
    if stats.logprob_gap > _GAP_LIMIT - math.log(policy.settings.top_p):  # top-p shifts them by at most this
        raise RunError(
            f"the {role}'s engine and trainer disagree (logprob_gap {stats.logprob_gap:.2f}), so they are not "
            "running the same model: run `tango-fast doctor`"
        )


@contextmanager
def assembled(world: World, job: Job) -> Iterator[tuple[Scheduler, dict[Role, Policy]]]:
    """A rank's parts. Its child processes end on leaving."""
    config, compute, folder = job.config, world.compute, Path(job.config.run.dir)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        trace_file = folder / f"trace-{world.rank}.json" if config.run.trace else None
        trace = stack.enter_context(closing(Trace(trace_file, world.rank)))
        graders = stack.enter_context(closing(Graders(config.grading)))
        shapes = [Shape(source.config) for source in job.sources.values()]
        bucket = stack.enter_context(closing(Bucket(shapes, compute.dtype, compute.device)))
        voices = {}
        for role, settings in config.roles.items():
            spec = EngineSpec(
                job.engine,
                job.sources[role],
                compute.device,
                compute.dtype,
                max_length=settings.max_prompt_tokens + settings.max_response_tokens,
                max_sequences=config.engine.max_sequences,
                cache_bytes=int(settings.cache_gib * 2**30),
                threads=max(1, world.cores // (2 if config.schedule.mode == "overlap" else 1)),
            )
            engine_log = folder / "logs" / f"{role}-engine-{world.rank}.log"
            engine = stack.enter_context(closing(Engine(f"{role} engine", spec, bucket, engine_log, trace)))
            voices[role] = Voice(settings, job.prompters[role], engine)
            if compute.device.type == "cuda":
                engine.wait_until_started()  # vLLM measures free memory as it starts and falls asleep
        policies = {
            role: Policy(job.sources[role], settings, world, with_reference=config.algorithm.kl_coef > 0)
            for role, settings in config.roles.items()
        }
        for voice in voices.values():
            voice.engine.wait_until_started()
        yield Scheduler(config, world, policies, voices, graders, trace), policies


def _announce(world: World, job: Job) -> None:
    config, folder = job.config, Path(job.config.run.dir)
    paths = f"{job.engine} engine, {world.compute}, {config.schedule.mode} schedule"
    log.info("%s; ranks: %d; problems: %d; writing to %s", paths, world.size, len(job.problems), folder)
    folder.mkdir(parents=True, exist_ok=True)
    record = {"format": 1, "paths": paths, "ranks": world.size, "config": asdict(config)}
    (folder / "run.json").write_text(json.dumps(record, indent=2) + "\n")
