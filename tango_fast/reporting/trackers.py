"""Copies of the metrics for TensorBoard and Weights & Biases. A tracker that fails never stops a run."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import Config, LogConfig
from tango_fast.errors import InputError, first_line, warn

Track = Callable[[int, Row], None]  # takes a step and its figures
_WANDB_SECONDS = 60.0


def check_trackers(settings: LogConfig) -> None:
    for name in _TRACKERS:
        if getattr(settings, name) and not find_spec(name):
            raise InputError(f"log.{name} is set, but {name} is not installed: pip install {name}")


@contextmanager
def tracking(config: Config, done: int, rank: int) -> Iterator[Track]:
    """For a run that goes on after step `done`. Only rank 0 writes."""
    trackers: dict[str, Track] = {}

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            trackers.pop(name, None)
            warn("%s failed (%s), so the run goes on without it", name, first_line(error))

    def track(step: int, figures: Row) -> None:
        prefix = f"{figures['role']}_steps/" if "role" in figures else ""
        numbers = {prefix + key: v for key, v in figures.items() if isinstance(v, int | float) and key != "step"}
        for name, tracker in list(trackers.items()):
            with guarded(name):
                tracker(step, numbers)

    with ExitStack() as stack:
        for name, start in _TRACKERS.items():
            if getattr(config.log, name) and rank == 0:
                with guarded(name):
                    trackers[name], close = start(config, done)
                    stack.callback(guarded(name)(close))
        yield track


def _tensorboard(config: Config, done: int) -> tuple[Track, Callable[[], None]]:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(Path(config.run.dir, "tensorboard"), purge_step=done and done + 1, flush_secs=10)

    def track(step: int, numbers: Row) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    return track, writer.close


def _wandb(config: Config, done: int) -> tuple[Track, Callable[[], None]]:
    import wandb

    folder = Path(config.run.dir).resolve()
    kept = folder / "wandb-id"
    if not kept.exists() or not done:
        kept.write_text(secrets.token_hex(8))
    patience = min(_WANDB_SECONDS, config.run.timeout)
    run = wandb.init(
        project=config.log.wandb,
        name=folder.name,
        dir=folder,
        config=asdict(config.without_secrets()),
        id=kept.read_text(),
        resume="allow",
        # By default W&B waits for ever for its last upload, while the GPUs idle. `wandb sync` can send the rest later.
        settings=wandb.Settings(init_timeout=patience, finish_timeout=patience),
    )
    run.define_metric("*", step_metric="step")  # its own step counter cannot go back, as a resumed run does
    return lambda step, numbers: run.log({"step": step, **numbers}), run.finish


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
