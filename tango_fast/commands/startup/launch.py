"""The start-up that `train` and `sft` share: first in the command's process, and then on each rank."""

import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from tango_fast.checkpoint.folder import fault_recorder, lock_run_folder
from tango_fast.checkpoint.record import RunRecord
from tango_fast.checkpoint.resume import RunStart, resume
from tango_fast.checks.numerics import require_agreement
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.training_run import TrainingRun
from tango_fast.config.schema import RunConfig
from tango_fast.errors import InputError, LogMessage, RunError, Stopped, collect_log_messages, log
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.runtime import restarts, signals
from tango_fast.runtime.cluster import cluster_job
from tango_fast.runtime.distributed import World
from tango_fast.runtime.processes import has_first_rank


@contextmanager
def report_failures(run: RunConfig) -> Iterator[None]:
    """Write any `RunError` to last-fault.txt, and on a cluster report failures to the other nodes.

    An `InputError` leaves the run's folder untouched.
    """
    record_fault = fault_recorder(Path(run.dir))
    try:
        with cluster_job(run, record_fault):
            yield
    except RunError as error:
        record_fault(str(error))
        raise


@contextmanager
def guard_run(run: RunConfig) -> Iterator[None]:
    """Lock the run's folder, and turn a stop signal into a request, so that the ranks can save before they exit."""
    with (
        lock_run_folder(Path(run.dir)) if has_first_rank() else nullcontext(),
        signals.handle_stop_signals(*signals.STOP_SIGNALS),
    ):
        yield


def raise_if_unfinished(run: RunConfig, last_step: int) -> None:
    """Raise `Stopped` if the ranks returned before the run's last step, which they do only when asked to stop."""
    if last_step < run.steps:
        # `scancel` signals every rank. If this one got no signal, another host is shutting down, so ask for a restart.
        if not signals.stop_signal():
            restarts.write_requeue_marker("restart")
        signal_number = signals.stop_signal() or signal.SIGTERM
        raise Stopped(signal_number, f"stopped and saved after step {last_step}: run the same command to go on")


def check_ranks(world: World, job: Job, record: RunRecord) -> Job:
    """Check that all nodes have the same inputs and plan, and that the GPU kernels match their references.

    Return the job, with its memory plan redone for the measured interconnect bandwidths.
    """
    _require_same_inputs(world, record)
    job = _replan_for_measured_links(world, job)
    if any(plan != job.plan for plan in world.gather(job.plan)):
        raise RunError("the nodes planned differently: set memory.gpu_gib and memory.host_gib to the smallest node's")
    if world.compute.device.type == "cuda":
        require_agreement(world.compute, (source.config for source in job.models.sources.values()))
    return job


@contextmanager
def open_run(world: World, job: Job, start: RunStart, paths: str) -> Iterator[TrainingRun]:
    """Write run.json, and yield the run at its newest intact checkpoint.

    `paths` describes the engine and kernels in use, for the record and the log.
    """
    record = replace(
        start.record,
        config=job.config.without_secrets().with_overrides(job.plan.settings),
        paths=paths,
        dtype="bfloat16" if world.compute.dtype == torch.bfloat16 else "float32",
        ranks=world.size,
    )
    plan_message = LogMessage(logging.INFO, str(job.models.estimate))
    start = replace(start, record=record, messages=[*start.messages, plan_message])
    with collect_log_messages(hold=False) as messages:
        record, state = resume(world, start)
        with closing(TrainingRun(world, record, state, messages)) as run:
            yield run


def _require_same_inputs(world: World, record: RunRecord) -> None:
    """Refuse to run if the nodes' copies of the data or the models differ. Each node reads its own."""
    local = {key: value for key, value in record.identity.contents.items() if key.endswith((".train", ".model"))}
    (first_host, first), *others = world.gather((socket.gethostname(), local))
    for host, inputs in others:
        for key in (key for key in first if inputs.get(key) != first[key]):
            raise InputError(
                f"{key} is {first[key]} on {first_host}, but {inputs.get(key)} on {host}: give all nodes the same files"
            )


def _replan_for_measured_links(world: World, job: Job) -> Job:
    """Redo the plan with the measured bandwidths within a node and between nodes. The first plan assumed NVLink.

    It is also redone for the smallest /dev/shm of any node.
    """
    hardware = job.models.estimate.hardware
    config = job.config
    if hardware.gpu and any(world.gather(world.local_rank)):
        gbit = world.node_link_gbit()
        card = hardware.card._replace(link=gbit * 1e9 / 8)
        hardware = replace(hardware, card=card, shm_bytes=min(world.gather(hardware.shm_bytes)))
        if world.rank == 0:
            log.info("the link between a node's GPUs carries %g Gbit/s", gbit)
    if hardware.ranks > hardware.node_ranks and not config.memory.network_gbit:
        config = config.with_overrides({"memory.network_gbit": world.network_gbit()})
        if world.rank == 0:
            log.info("the network between nodes carries %g Gbit/s", config.memory.network_gbit)
    if (config, hardware) == (job.config, job.models.estimate.hardware):
        return job
    estimate = require_fitting_plan(config, job.models.infos, hardware)
    return replace(job, config=config, models=replace(job.models, estimate=estimate))
