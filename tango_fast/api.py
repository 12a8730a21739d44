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

Models = Config | str | Path  # a config, or the path of a run's folder, a checkpoint, a model or a config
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
    """Train, or resume what `run.dir` holds. Returns that folder. The keywords stand in for the config's own."""
    from tango_fast.commands import train
    from tango_fast.data.sources import save_rows

    if not isinstance(config, Config):
        raise InputError(f"train needs a Config, not {config!r}: pass it through load_config")
    hooks = (Hooks.reward, Hooks.advantage, Hooks.loss, Hooks.step_labels)
    with _named(zip(hooks, (reward, advantage, loss, step_labels), strict=True)) as given:
        given |= {} if data is None else {"data.train": str(save_rows(data))}
        train.train(_config(config, given), on_step)
    return Path(config.run.dir)


def evaluate(
    models: Models,
    benchmarks: str | Sequence[str] = (),
    *,
    reward: Function | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Score the models, by default on their own `eval.benchmarks`. Returns what `summary.json` holds."""
    from tango_fast.commands import evaluate

    with _named([(Hooks.reward, reward)]) as given:
        given |= {"eval.benchmarks": benchmarks} if benchmarks else {}
        summary = evaluate.evaluate(_config(models, given, for_scoring=True), Path(out) if out else None)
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
    """Write one role of a checkpoint as a Hugging Face folder, which is returned."""
    from tango_fast.checkpoint import export

    export.export(Path(run), role, Path(out), step, merge, dtype=dtype, trust_remote_code=trust_remote_code)
    return Path(out)


class Loaded:
    """Keeps models loaded between calls, until `close` or the end of a `with`. Its thread must outlive it."""

    def __init__(self, models: Models, roles: Sequence[Role] = ("verifier",)) -> None:
        from tango_fast.commands.startup.service import prepare_inference

        if not roles or not set(roles) <= set(ROLES):
            raise InputError(f"roles = {roles!r}: give a list of generator, verifier or both")
        self._config = _config(models)
        self._stack = ExitStack()
        self._started, _ = self._stack.enter_context(prepare_inference(self._config, roles).started())
        self._closed = False

    def verify(self, pairs: Iterable[tuple[str, str | Sequence[str]]], *, votes: int = 1) -> list[Review]:
        from tango_fast.commands import verify

        return verify.verify(self._config, pairs, votes, self._open())

    def solve(self, questions: Iterable[str], *, samples: int = 8, votes: int = 1) -> list[Choice]:
        from tango_fast.commands import solve

        return solve.solve(self._config, questions, samples, votes, self._open())

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def __enter__(self) -> "Loaded":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Any:
        if self._closed:
            raise InputError("these models have been closed: load them again")
        return self._started


def verify(models: Models, pairs: Iterable[tuple[str, str | Sequence[str]]], *, votes: int = 1) -> list[Review]:
    """Judge each (question, solution) step by step. A solution is a text, or a list of its steps."""
    from tango_fast.commands import verify

    return verify.verify(_config(models), pairs, votes)


def solve(models: Models, questions: Iterable[str], *, samples: int = 8, votes: int = 1) -> list[Choice]:
    """Sample solutions to each question, and pick one by the verifier's votes; with no votes, by majority."""
    from tango_fast.commands import solve

    return solve.solve(_config(models), questions, samples, votes)


def grade(response: str, answer: str) -> bool:
    """Whether the response's boxed answer equals this one, by the maths grader. Only a reward has a time limit."""
    from tango_fast.grading.checks import check_response
    from tango_fast.records import Problem

    return check_response(Problem("", str(answer)), response)


def _config(models: Models, given: Settings | None = None, for_scoring: bool = False) -> Config:
    """Return a validated config for the models, with the given settings on top."""
    from tango_fast.commands.startup.trained import config_for, config_for_scoring

    given = given or {}
    if isinstance(models, Config):  # `dataclasses.replace` checks nothing, so a Config is validated again.
        return build_config(asdict(models.with_overrides(given)))
    return config_for_scoring(models, given) if for_scoring else config_for(models, given)


@contextmanager
def _named(functions: Iterable[tuple[Hook, Function | None]]) -> Iterator[dict[str, object]]:
    """Yield the settings that name the callables which were given."""
    from tango_fast.runtime.functions import named_callable

    given = {hook.key: function for hook, function in functions if function is not None}
    with ExitStack() as stack:
        yield {key: stack.enter_context(named_callable(function, key)) for key, function in given.items()}
