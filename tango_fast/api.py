"""The Python API. docs/api.md describes it. Heavy imports wait until a call needs them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.load import build_config
from tango_fast.config.schema import ROLES, Config, Role, Settings
from tango_fast.errors import InputError
from tango_fast.records import Choice, Review

Models = Config | str | Path  # A path leads to a run's folder, a checkpoint, a model or a config file.
Function = Callable[..., object]


def train(
    config: Config,
    *,
    data: Iterable[Mapping[str, object]] | None = None,
    reward: Function | None = None,
    advantage: Function | None = None,
    loss: Function | None = None,
    step_labels: Function | None = None,
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> Path:
    """Train, or resume the run that `run.dir` holds, and return that folder.

    `data` replaces `data.train`, and each function replaces the one that the config names. `on_step` is called with
    each step's metrics.
    """
    from tango_fast.commands import train
    from tango_fast.data.sources import save_rows

    if not isinstance(config, Config):
        raise InputError(f"train needs a Config, not {config!r}: pass it through load_config")
    functions = {Hooks.reward: reward, Hooks.advantage: advantage, Hooks.loss: loss, Hooks.step_labels: step_labels}
    with _overrides_for_functions(functions) as overrides:
        if data is not None:
            overrides["data.train"] = str(save_rows(data))
        train.train(_resolve_config(config, overrides), on_step)
    return Path(config.run.dir)


def evaluate(
    models: Models,
    benchmarks: str | Sequence[str] = (),
    *,
    reward: Function | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Score the models, by default on their own `eval.benchmarks`, and return what `summary.json` holds."""
    from tango_fast.commands import evaluate

    with _overrides_for_functions({Hooks.reward: reward}) as overrides:
        if benchmarks:
            overrides["eval.benchmarks"] = benchmarks
        summary = evaluate.evaluate(_resolve_config(models, overrides, for_scoring=True), Path(out) if out else None)
    return json.loads(json.dumps(asdict(summary)))


def export(
    run: str | Path,
    out: str | Path,
    *,
    role: Role = "generator",
    step: int | None = None,
    merge: bool = True,
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Path:
    """Write one role of a checkpoint as a Hugging Face folder, and return that folder."""
    from tango_fast.checkpoint import export

    export.export(Path(run), role, Path(out), step, merge, dtype=dtype, trust_remote_code=trust_remote_code)
    return Path(out)


class Loaded:
    """Models that stay loaded between calls, until `close` is called or the `with` block ends.

    The thread that creates this object must outlive it, because the engines' processes end with that thread.
    """

    def __init__(self, models: Models, roles: Sequence[Role] = ("verifier",)) -> None:
        from tango_fast.commands.startup.service import prepare_inference

        if not roles or not set(roles) <= set(ROLES):
            raise InputError(f"roles = {roles!r}: give a list of generator, verifier or both")
        self._config = _resolve_config(models)
        self._stack = ExitStack()
        self._client, _ = self._stack.enter_context(prepare_inference(self._config, roles).started())
        self._closed = False

    def verify(self, pairs: Iterable[tuple[str, str | Sequence[str]]], *, votes: int = 1) -> list[Review]:
        """Judge each (question, solution) step by step, as `tango_fast.verify` does."""
        from tango_fast.commands import verify

        return verify.verify(self._config, pairs, votes, self._open_client())

    def solve(self, questions: Iterable[str], *, samples: int = 8, votes: int = 1) -> list[Choice]:
        """Sample solutions to each question and pick one, as `tango_fast.solve` does."""
        from tango_fast.commands import solve

        return solve.solve(self._config, questions, samples, votes, self._open_client())

    def close(self) -> None:
        """Stop the engines and free the models' memory."""
        self._closed = True
        self._stack.close()

    def __enter__(self) -> "Loaded":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_client(self) -> Any:
        if self._closed:
            raise InputError("these models have been closed: load them again")
        return self._client


def verify(models: Models, pairs: Iterable[tuple[str, str | Sequence[str]]], *, votes: int = 1) -> list[Review]:
    """Judge each (question, solution) step by step. A solution is a text, or a list of its steps."""
    from tango_fast.commands import verify

    return verify.verify(_resolve_config(models), pairs, votes)


def solve(models: Models, questions: Iterable[str], *, samples: int = 8, votes: int = 1) -> list[Choice]:
    """Sample solutions to each question, and pick one by the verifier's votes, or by majority if `votes` is 0."""
    from tango_fast.commands import solve

    return solve.solve(_resolve_config(models), questions, samples, votes)


def grade(response: str, answer: str) -> bool:
    """Return whether the maths grader finds the response's boxed answer equal to the reference `answer`.

    This runs in the calling process, so it has a time limit only when it is called from a reward function.
    """
    from tango_fast.grading.checks import check_response
    from tango_fast.records import Problem

    return check_response(Problem("", str(answer)), response)


def _resolve_config(models: Models, overrides: Settings | None = None, for_scoring: bool = False) -> Config:
    """Return a validated config for the models, with the overrides applied."""
    from tango_fast.commands.startup.trained import config_for, config_for_scoring

    overrides = overrides or {}
    if isinstance(models, Config):  # `dataclasses.replace` checks nothing, so a Config is validated again.
        return build_config(asdict(models.with_overrides(overrides)))
    return config_for_scoring(models, overrides) if for_scoring else config_for(models, overrides)


@contextmanager
def _overrides_for_functions(functions: Mapping[Hook, Function | None]) -> Iterator[dict[str, object]]:
    """Yield config overrides by which other processes can load these callables, for as long as the block lasts."""
    from tango_fast.runtime.functions import named_callable

    given = {hook.key: function for hook, function in functions.items() if function is not None}
    with ExitStack() as stack:
        yield {key: stack.enter_context(named_callable(function, key)) for key, function in given.items()}
