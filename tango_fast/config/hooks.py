"""The functions that a user may supply, and the arguments that each may name. docs/research.md describes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tango_fast.runtime.functions import FunctionSource

LOSSES = ("ppo", "gspo", "cispo")
STEP_STYLES = ("tags", "paragraphs", "thinking")

# `solution_str`, `data_source`, `ground_truth` and `extra_info` are the names that verl's reward functions use.
_TEXT_ARGUMENTS = ("response", "text", "solution_str")
_ROW_ARGUMENTS = ("row", "data_source", "ground_truth", "extra_info")
_REWARD_ARGUMENTS = ("question", "answer", *_TEXT_ARGUMENTS, "steps", *_ROW_ARGUMENTS)
_POSITIONAL_ARGUMENTS = ("question", "answer", "response")
_PROBLEM_ARGUMENTS = ("question", "answer", "row")
_VERDICT_ARGUMENTS = (*_TEXT_ARGUMENTS, "steps", "logprobs", "tokens", *_PROBLEM_ARGUMENTS)
_VERIFICATION_ARGUMENTS = ("text", "judgements", "final", "format_score")
_VERIFIER_REWARD_ARGUMENTS = (*_VERIFICATION_ARGUMENTS, "label", "solution", "steps", *_PROBLEM_ARGUMENTS)
_ADVANTAGE_ARGUMENTS = ("rewards", "token_rewards", "mask", "alpha", "role", "step", "row", "responses")
_LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "ref_logprobs", "entropy", "advantages", "lengths")


@dataclass(frozen=True)
class Hook:
    """One setting at which the user may name a function. It is true if the user has named one.

    Attributes:
        key: The config key.
        arguments: The arguments that the function may name. It receives only those that it names.
        builtins: The values of the key that select built-in behaviour, and so name no function.
        positional: The arguments that a function gets, in this order, if its parameters have other names.
        name: The user's function, as FILE.py:function or module:function.
        source: Its code and parameters as they were when the command started, once it has been inspected.
        function: The function itself, in a process that has loaded it.
    """

    key: str
    arguments: tuple[str, ...]
    builtins: tuple[str, ...] = ("",)
    positional: tuple[str, ...] = ()
    name: str | None = None
    source: "FunctionSource | None" = None
    function: Callable[..., Any] | None = None

    def __bool__(self) -> bool:
        return self.name is not None

    def takes(self, *arguments: str) -> bool:
        """Return whether the inspected function names any of these arguments."""
        return self.source is not None and not set(arguments).isdisjoint(self.source.parameters)

    @property
    def needs_row(self) -> bool:
        """Whether the function reads more of a data row than its question and answer."""
        return self.takes(*_ROW_ARGUMENTS)

    @property
    def needs_reference_answer(self) -> bool:
        """Whether this reward reads the reference answer, as the built-in grader does."""
        return not self or self.takes("answer", "ground_truth")


@dataclass(frozen=True)
class Hooks:
    """Every hook. `Config.hooks` fills in the functions that a config names.

    The first five run in grader processes, and the last two in the ranks. The function that splits a solution may run
    where there is no problem, and must never see its answer.
    """

    reward: Hook = Hook("grading.reward", _REWARD_ARGUMENTS, positional=_POSITIONAL_ARGUMENTS)
    step_labels: Hook = Hook("eval.step_labels", _REWARD_ARGUMENTS, positional=_POSITIONAL_ARGUMENTS)
    step_style: Hook = Hook("generator.step_style", _TEXT_ARGUMENTS, STEP_STYLES)
    verdict: Hook = Hook("verifier.verdict", _VERDICT_ARGUMENTS)
    verifier_reward: Hook = Hook("verifier.reward", _VERIFIER_REWARD_ARGUMENTS)
    advantage: Hook = Hook("algorithm.advantage", _ADVANTAGE_ARGUMENTS)
    loss: Hook = Hook("algorithm.loss", _LOSS_ARGUMENTS, LOSSES)

    def __iter__(self) -> Iterator[Hook]:
        return (getattr(self, field.name) for field in fields(self))

    def for_inference(self) -> "Hooks":
        """Return the hooks without the verifier's reward, which only RL training needs to load."""
        return replace(self, verifier_reward=Hooks.verifier_reward)

    @property
    def named(self) -> dict[str, str]:
        """The names of the user's functions, by config key."""
        return {hook.key: hook.name for hook in self if hook.name is not None}
