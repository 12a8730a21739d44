"""`tango-fast train`: runs the steps, and writes the run's folder."""

import json
import logging
import math
import time
from dataclasses import asdict
from pathlib import Path

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tango_fast.assemble import assembled
from tango_fast.config import Config
from tango_fast.devices import matmul_rate
from tango_fast.errors import RunError
from tango_fast.metrics import append_row, learning_figures, speed_figures
from tango_fast.planning.footprint import GIB
from tango_fast.policy import Policy
from tango_fast.preflight import METRICS_FILE, TRACE_FILE, Job, prepare
from tango_fast.ranks import World, launch
from tango_fast.records import StepResult
from tango_fast.selfcheck import require_agreement
from tango_fast.trace import append_events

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
    ceiling = matmul_rate(world.compute, repeats=4)
    torch.cuda.empty_cache()
    with assembled(world, job) as scheduler, logging_redirect_tqdm():
        policies = scheduler.colocator.policies
        shapes = {role: policy.shape for role, policy in policies.items()}
        progress = tqdm(range(1, config.run.steps + 1), unit="step", disable=not first)
        for step in progress:
            began = time.perf_counter()
            result = scheduler.step(step)
            seconds, spent = time.perf_counter() - began, world.gather(scheduler.trace.take())
            if first:
                row = learning_figures(result) | speed_figures(result, shapes, seconds, spent, ceiling)
                append_row(folder / METRICS_FILE, row)
                if config.run.trace:
                    append_events(folder / TRACE_FILE, [event for rank in spent for event in rank.events])
                progress.set_postfix({key: row[key] for key in ("role", "accuracy", "loss")}, refresh=False)
                if not result.stats.optimizer_steps + result.stats.skipped_steps:
                    log.warning("step %d trained nothing: every prompt exceeds verifier.max_prompt_tokens", step)
            _stop_if_unsound(config, policies[result.plan.role], result)
        for role, policy in policies.items():
            if not policy.settings.frozen:
                policy.save(folder / role)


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


def _announce(world: World, job: Job) -> None:
    config, folder = job.config, Path(job.config.run.dir)
    paths = f"{job.engine} engine, {world.compute}, {config.schedule.mode} schedule"
    log.info("%s; ranks: %d; problems: %d; writing to %s", paths, world.size, len(job.problems), folder)
    chosen = " ".join(f"{key}={value}" for key, value in job.plan.settings.items())
    log.info("planned for %.1f GiB a rank: %s", job.plan.peak / GIB, chosen)
    if config.trades:
        log.info("trades, which depart from the paper's exact update: %s", "; ".join(config.trades))
    folder.mkdir(parents=True, exist_ok=True)
    record = {"format": 1, "paths": paths, "trades": config.trades, "ranks": world.size, "config": asdict(config)}
    (folder / "run.json").write_text(json.dumps(record, indent=2) + "\n")
