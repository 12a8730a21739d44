"""Logging of metrics to TensorBoard and Weights & Biases. A tracker that fails never stops a run."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import Config, LogConfig
from tango_fast.errors import InputError, first_line, warn

Track = Callable[[int, Row], None]  # This logs a step's metrics.
_WANDB_TIMEOUT = 60.0


def check_trackers(settings: LogConfig) -> None:
    """Refuse a tracker that is enabled but not installed."""
    for name in _TRACKERS:
        if getattr(settings, name) and not find_spec(name):
            raise InputError(f"log.{name} is set, but {name} is not installed: pip install {name}")


@contextmanager
def open_trackers(config: Config, last_step: int, rank: int) -> Iterator[Track]:
    """Start the enabled trackers on rank 0, and yield a function that logs a step's metrics to all of them.

    The run goes on after `last_step`, which is 0 for a new run. A tracker that raises is dropped with a warning.
    """
    trackers: dict[str, Track] = {}

    @contextmanager
    def drop_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            trackers.pop(name, None)
            warn("%s failed (%s), so the run goes on without it", name, first_line(error))

    def track(step: int, row: Row) -> None:
        prefix = f"{row['role']}_steps/" if "role" in row else ""
        scalars = {prefix + key: row[key] for key in row if isinstance(row[key], int | float) and key != "step"}
        for name, tracker in list(trackers.items()):
            with drop_on_error(name):
                tracker(step, scalars)

    with ExitStack() as stack:
        for name, start in _TRACKERS.items():
            if getattr(config.log, name) and rank == 0:
                with drop_on_error(name):
                    trackers[name], close = start(config, last_step)
                    stack.callback(drop_on_error(name)(close))
        yield track


def _start_tensorboard(config: Config, last_step: int) -> tuple[Track, Callable[[], None]]:
    """Return functions that log to TensorBoard and close it. A resume purges the events after `last_step`."""
    from torch.utils.tensorboard import SummaryWriter

    purge_step = last_step + 1 if last_step else 0
    writer = SummaryWriter(Path(config.run.dir, "tensorboard"), purge_step=purge_step, flush_secs=10)

    def track(step: int, scalars: Row) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    return track, writer.close


def _start_wandb(config: Config, last_step: int) -> tuple[Track, Callable[[], None]]:
    """Return functions that log to a W&B run and finish it. A resume continues the same W&B run."""
    import wandb

    folder = Path(config.run.dir).resolve()
    id_file = folder / "wandb-id"
    if not id_file.exists() or not last_step:
        id_file.write_text(secrets.token_hex(8))
    timeout = min(_WANDB_TIMEOUT, config.run.timeout)
    run = wandb.init(
        project=config.log.wandb,
        name=folder.name,
        dir=folder,
        config=asdict(config.without_secrets()),
        id=id_file.read_text(),
        resume="allow",
        # By default W&B waits for ever for its last upload, while the GPUs idle. `wandb sync` can send the rest later.
        settings=wandb.Settings(init_timeout=timeout, finish_timeout=timeout),
    )
    run.define_metric("*", step_metric="step")  # W&B's own step counter cannot go back, but a resumed run can.
    return lambda step, scalars: run.log({"step": step, **scalars}), run.finish


_TRACKERS = {"tensorboard": _start_tensorboard, "wandb": _start_wandb}
