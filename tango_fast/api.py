"""The Python API. docs/api.md describes it. Heavy imports wait until a call needs them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.load import Overrides, build_config, flatten, parse_overrides
from tango_fast.config.schema import ROLES, Config, Role
from tango_fast.errors import InputError, default_logging
from tango_fast.records import Choice, Question, Review
from tango_fast.runtime.status import activity, show_status

Models = Config | str | Path  # A path leads to a run's folder, a checkpoint, a model or a config file.
Function = Callable[..., object]
Pairs = Iterable[tuple[Question, str | Sequence[str]]]


@contextmanager
def _showing_progress(call: str) -> Iterator[None]:
    """Report on a call as the command line would, unless the program's own logging settings say otherwise."""
    with default_logging(), show_status(), activity(f"tango_fast.{call}"):
        yield


@_showing_progress("train")
def train(
    config: Config,
    *,
    data: Iterable[Mapping[str, object]] | None = None,
    reward: Function | None = None,
    advantage: Function | None = None,
    loss: Function | None = None,
    step_labels: Function | None = None,
    verdict: Function | None = None,
    verifier_reward: Function | None = None,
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
    functions |= {Hooks.verdict: verdict, Hooks.verifier_reward: verifier_reward}
    overrides = {} if data is None else {"data.train": str(save_rows(data))}
    with _resolve_config(config, overrides, functions) as resolved:
        train.train(resolved, on_step)
    return Path(config.run.dir)


@_showing_progress("evaluate")
def evaluate(
    models: Models,
    benchmarks: str | Sequence[str] = (),
    *,
    reward: Function | None = None,
    out: str | Path | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Score the models, by default on their own `eval.benchmarks`, and return what `summary.json` holds."""
    from tango_fast.commands import evaluate

    overrides = parse_overrides(overrides) | ({"eval.benchmarks": benchmarks} if benchmarks else {})
    with _resolve_config(models, overrides, {Hooks.reward: reward}, for_scoring=True) as config:
        summary = evaluate.evaluate(config, Path(out) if out else None)
    return json.loads(json.dumps(asdict(summary)))


@_showing_progress("export")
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

    @_showing_progress("Loaded")
    def __init__(self, models: Models, roles: Sequence[Role] = ("verifier",), overrides: Overrides = ()) -> None:
        from tango_fast.commands.startup.service import prepare_inference

        if not roles or not set(roles) <= set(ROLES):
            raise InputError(f"roles = {roles!r}: give a list of generator, verifier or both")
        with ExitStack() as stack:
            self._config = stack.enter_context(_resolve_config(models, overrides))
            self._client, _ = stack.enter_context(prepare_inference(self._config, roles).started())
            self._stack = stack.pop_all()
        self._closed = False

    @_showing_progress("Loaded.verify")
    def verify(self, pairs: Pairs, *, votes: int = 1) -> list[Review]:
        """Judge each (question, solution) step by step, as `tango_fast.verify` does."""
        from tango_fast.commands import verify

        return verify.verify(self._config, pairs, votes, self._open_client())

    @_showing_progress("Loaded.solve")
    def solve(self, questions: Iterable[Question], *, samples: int = 8, votes: int = 1) -> list[Choice]:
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


@_showing_progress("verify")
def verify(models: Models, pairs: Pairs, overrides: Overrides = (), *, votes: int = 1) -> list[Review]:
    """Judge each (question, solution) step by step. A solution is a text, or a list of its steps."""
    from tango_fast.commands import verify

    with _resolve_config(models, overrides) as config:
        return verify.verify(config, pairs, votes)


@_showing_progress("solve")
def solve(
    models: Models, questions: Iterable[Question], overrides: Overrides = (), *, samples: int = 8, votes: int = 1
) -> list[Choice]:
    """Sample solutions to each question, and pick one by the verifier's votes, or by majority if `votes` is 0."""
    from tango_fast.commands import solve

    with _resolve_config(models, overrides) as config:
        return solve.solve(config, questions, samples, votes)


def grade(response: str, answer: str) -> bool:
    """Return whether the maths grader finds the response's boxed answer equal to the reference `answer`.

    This runs in the calling process, so it has a time limit only when it is called from a reward function.
    """
    from tango_fast.grading.checks import check_response
    from tango_fast.records import Problem

    return check_response(Problem("", str(answer)), response)


@contextmanager
def _resolve_config(
    models: Models, overrides: Overrides, functions: Mapping[Hook, Function | None] = {}, for_scoring: bool = False
) -> Iterator[Config]:
    """Yield a validated config for the models, with the overrides and the given functions applied.

    A hook's override may be a callable too. Other processes can load the callables for as long as the block lasts.
    """
    from tango_fast.commands.startup.trained import config_for, config_for_scoring
    from tango_fast.runtime.functions import named_callable

    values = parse_overrides(overrides)
    callables: dict[str, Any] = {hook.key: values[hook.key] for hook in Hooks() if callable(values.get(hook.key))}
    callables |= {hook.key: function for hook, function in functions.items() if function is not None}
    with ExitStack() as stack:
        values |= {key: stack.enter_context(named_callable(function, key)) for key, function in callables.items()}
        if isinstance(models, Config):  # `dataclasses.replace` checks nothing, so a Config is validated again.
            yield build_config(dict(flatten(asdict(models))) | values)
        else:
            yield config_for_scoring(models, values) if for_scoring else config_for(models, values)
