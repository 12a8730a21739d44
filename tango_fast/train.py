"""`tango-fast train`: runs the steps from wherever the run's folder left off, and keeps that folder."""

import json
import logging
import math
import signal
import time
from contextlib import closing, nullcontext
from dataclasses import asdict, astuple
from pathlib import Path

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tango_fast import run_folder, stopping
from tango_fast.assemble import assembled
from tango_fast.checkpoint.shelf import RunState, Shelf, write_whole
from tango_fast.checkpoint.tensors import Saver
from tango_fast.config import Config
from tango_fast.devices import matmul_rate
from tango_fast.errors import InputError, RunError
from tango_fast.health import Health
from tango_fast.metrics import Row, append_row, learning_figures, speed_figures
from tango_fast.planning.footprint import GIB
from tango_fast.policy import Policy
from tango_fast.preflight import Job, prepare
from tango_fast.ranks import World, has_first_rank, launch
from tango_fast.records import StepResult
from tango_fast.scheduler import Scheduler
from tango_fast.selfcheck import require_agreement
from tango_fast.trace import append_events

log = logging.getLogger(__name__)

_GAP_LIMIT = 0.3  # about ten times what rounding to bf16 gives


def train(config: Config) -> None:
    job, folder = prepare(config), Path(config.run.dir)
    with (
        run_folder.held(folder) if has_first_rank() else nullcontext(),
        stopping.listening(signal.SIGTERM, signal.SIGINT),
    ):
        step = launch(config.run, _train, job)
        if step < config.run.steps:
            number = stopping.requested() or signal.SIGTERM  # if only another node was told
            raise stopping.Stopped(number, f"stopped and saved after step {step}: run the same command to go on")


def _train(world: World, job: Job) -> int:
    """Returns the last step that was finished."""
    config, shelf = job.config, Shelf(Path(job.config.run.dir))
    start = _take_up(world, job, shelf)
    if world.compute.device.type == "cuda":
        require_agreement(world.compute, (source.config for source in job.sources.values()))
    ceiling, health, saved, done = matmul_rate(world.compute, repeats=4), Health(config), start.step, start.step
    torch.cuda.empty_cache()
    with assembled(world, job, start) as scheduler, closing(Saver(shelf, world, config.checkpoint.keep)) as saver:
        policies, steps = scheduler.colocator.policies, range(start.step + 1, config.run.steps + 1)
        with (
            logging_redirect_tqdm(),
            tqdm(steps, total=config.run.steps, initial=done, unit="step", disable=world.rank > 0) as progress,
        ):
            for step in progress:
                began = time.perf_counter()
                if (result := scheduler.step(step)) is None:
                    break
                if row := _log_step(world, job, scheduler, result, time.perf_counter() - began, ceiling, health):
                    progress.set_postfix({key: row[key] for key in ("role", "accuracy", "loss")}, refresh=False)
                _stop_if_unsound(config, policies[result.plan.role], result)
                saver.check()
                done = step
                if config.checkpoint.every and step % config.checkpoint.every == 0:
                    saved = _save(saver, scheduler, done)
        if saved < done:
            _save(saver, scheduler, done)
        saver.wait()
        for role, policy in policies.items():
            if done == config.run.steps and not policy.settings.frozen:
                policy.save(Path(config.run.dir) / role)
    return done


def _save(saver: Saver, scheduler: Scheduler, step: int) -> int:
    policies = {role: policy for role, policy in scheduler.colocator.policies.items() if not policy.settings.frozen}
    counts = (
        {role: getattr(policy, name) for role, policy in policies.items()} for name in ("steps", "skipped_in_a_row")
    )
    with scheduler.trace.span("checkpoint"):
        saver.wait()  # first, so that the host never holds two copies
        tensors = {
            f"{role}/{name}": copy for role, policy in policies.items() for name, copy in policy.snapshot().items()
        }
        saver.start(RunState(step, astuple(scheduler.averages), *counts), tensors)
    return step


def _log_step(
    world: World, job: Job, scheduler: Scheduler, result: StepResult, seconds: float, ceiling: float, health: Health
) -> Row | None:
    folder, spent = Path(job.config.run.dir), world.gather(scheduler.trace.take())
    if world.rank:
        return None
    shapes = {role: policy.shape for role, policy in scheduler.colocator.policies.items()}
    row = learning_figures(result) | speed_figures(result, shapes, seconds, spent, ceiling)
    append_row(folder / run_folder.METRICS, row)
    if job.config.run.trace:
        append_events(folder / run_folder.TRACE, [event for rank in spent for event in rank.events])
    for warning in health.warnings(row):
        log.warning("%s", warning)
    return row


def _stop_if_unsound(config: Config, policy: Policy, result: StepResult) -> None:
    role, gap = result.plan.role, result.stats.logprob_gap
    if policy.skipped_in_a_row >= config.run.max_skipped_steps:
        raise RunError(f"{policy.skipped_in_a_row} {role} gradients in a row were not finite: lower {role}.lr")
    # Top-p shifts log-probs by at most its log. A stale sample may rightly differ by any amount.
    if gap > _GAP_LIMIT - math.log(policy.settings.top_p) and not result.staleness[role]:
        raise RunError(
            f"the {role}'s engine and trainer disagree (logprob_gap {gap:.2f}), so they are not "
            "running the same model: run `tango-fast doctor`"
        )


def _take_up(world: World, job: Job, shelf: Shelf) -> RunState:
    """Nothing in the folder changes until the run is known to be able to go on."""
    config, folder = job.config, Path(job.config.run.dir)
    run_folder.check_shared(folder, world)
    start = shelf.newest_whole(world.gather, world.rank)
    if start.step > config.run.steps:
        raise InputError(f"run.steps = {config.run.steps}, but {folder} is already at step {start.step}: raise it")
    if world.rank == 0:
        run_folder.rewind(folder, start.step)
        paths = f"{job.engine} engine, {world.compute}, {config.schedule.mode} schedule"
        record = {"format": run_folder.FORMAT, "paths": paths, "trades": config.trades, "ranks": world.size}
        record |= {"models": {role: str(source.folder) for role, source in job.sources.items()}}
        record |= {"identity": job.identity, "config": asdict(config)}
        write_whole(folder / run_folder.RECORD, json.dumps(record, indent=2) + "\n")
        for note in job.notes:
            log.info("%s", note)
        log.info("%s; ranks: %d; writing to %s", paths, world.size, folder)
        chosen = " ".join(f"{key}={value}" for key, value in job.plan.settings.items())
        log.info("planned for %.1f GiB a rank: %s", job.plan.peak / GIB, chosen)
        if config.trades:
            log.info("trades, which depart from the paper's exact update: %s", "; ".join(config.trades))
        if start.step:
            log.info("resuming after step %d of %d", start.step, config.run.steps)
    world.gather(None)
    return start
