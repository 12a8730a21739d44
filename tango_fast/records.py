"""The frozen records that the stages of a step pass to each other.

A `Problem` is sampled into an `Episode`, which has one `Attempt` for each solution: the `Solution`, its `Grade` and its
`Verification`s. A scorer turns an episode into a `Group` of `Response`s with rewards, and the update trains on groups.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tango_fast.config.schema import Role

Tokens = NDArray[np.int32]
StepLabels = tuple[bool | None, ...]  # Whether each step of a solution is right, or None where that is not known.
# A reward model's probability that a solution is right, or one for each step. It is None if the text is too long.
Rating = float | tuple[float, ...] | None
Question = str | Mapping[str, object]  # `verify` and `solve` take a question's text, or a data row that has one.
FAILED_STATUSES = ("timeout", "error")  # A call that ends with one of these gave no grade.
NEEDS_CORRECT = (
    "and on such a scale the score does not tell which solutions are right: return a dict with `correct`, as in "
    '{"score": 7.0, "correct": False}'
)
REFERENCE_ASSISTED = "the verifier's scores are reference-assisted: it or verifier.verdict sees the reference answer"
LARGEST_REWARD = 1e15  # It also limits an advantage. Its square is still finite in float32.


def mostly_failed(failed: int, calls: int) -> bool:
    """Return whether so many of a function's calls failed that nothing may be concluded from the others."""
    return 2 * failed > calls


def is_judged_correct(probability: float) -> bool:
    """Turn the probability that a solution or a step is right into a judgement."""
    return probability > 0.5


@dataclass(frozen=True)
class Problem:
    """One row of a data set."""

    question: str
    answer: str
    row: str = ""  # The row and its answer as stored, in JSON, if a function asks for more than the two fields above.
    # These three are read for `sft`, `verify`, `grade` and a teacher that verifies.
    solution: str = ""
    verification: str = ""
    truncated: bool = False
    source: str = field(default="", compare=False)  # This is the name of the data set.
    options: str = field(default="", compare=False)  # A multiple-choice row's options, as JSON, for the grader.
    cells: Mapping[str, str] = field(default_factory=dict, hash=False)  # This has the columns that templates name.
    shows_answer: bool = False  # The verifier's template names a column that holds the reference answer.

    def read_row(self) -> dict[str, Any]:
        """Return the complete row, for a user's function. In a built-in task it has only two columns."""
        return json.loads(self.row)["row"] if self.row else {"question": self.question, "answer": self.answer}


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt with its sampling parameters, for an engine."""

    prompt: Tokens
    seed: int
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy decoding.
    top_p: float = 1.0
    stop: str = ""  # Sampling ends with the token that completes this text.
    priority: int = 0  # The lowest starts first.

    def continuation(self, so_far: "Completion", number: int, stop: str) -> "Request":
        """Return the request for the rest of a sample that met its stop text too soon, for the `number`-th time.

        It has a new seed, since the earlier draws were used.
        """
        prompt = np.concatenate([self.prompt, so_far.tokens])
        max_tokens = self.max_tokens - len(so_far.tokens)
        return replace(self, prompt=prompt, seed=self.seed ^ number, max_tokens=max_tokens, stop=stop)


@dataclass(frozen=True, eq=False)
class Completion:
    """The token ids that an engine sampled, with any final EOS. Training uses these, never text encoded again."""

    tokens: Tokens
    logprobs: NDArray[np.float32]
    truncated: bool = False
    version: int = 0  # The weights that sampled it had had this many updates.

    def followed_by(self, rest: "Completion") -> "Completion":
        """Return this completion joined with its continuation."""
        tokens = np.concatenate([self.tokens, rest.tokens])
        return Completion(tokens, np.concatenate([self.logprobs, rest.logprobs]), rest.truncated, self.version)


@dataclass(frozen=True)
class Grade:
    """The reward of a solution, from the built-in grader or `grading.reward`, or a result of `verifier.reward`."""

    reward: float
    status: Literal["graded", "no_answer", "timeout", "error"] = "graded"
    parts: Mapping[str, float] = field(default_factory=dict, hash=False)  # A user's reward may add these metrics.
    step_rewards: tuple[float, ...] | None = None  # It may add these too. +1 and -1 count as a verifier's judgements.

    @property
    def correct(self) -> bool:
        """Whether the solution is right."""
        return self.parts.get("correct", self.reward) > 0.5

    @property
    def known(self) -> bool:
        """Whether the call succeeded. If it did not, neither `reward` nor `correct` means anything."""
        return self.status not in FAILED_STATUSES

    @property
    def is_ambiguous(self) -> bool:
        """Whether the score shows a scale on which even 1 need not mean right. A small bonus does not."""
        return self.reward >= 2 and "correct" not in self.parts


class Block(NamedTuple):
    """A part of a text, such as one step: the characters from `start` up to `end`, and its content without tags."""

    start: int
    end: int
    body: str


@dataclass(frozen=True)
class ParsedSolution:
    """A solution's text and its steps, as a built-in step style or the user's function has split it."""

    text: str
    steps: Sequence[Block] = ()
    failed: bool = False  # The user's function failed, so there are no steps.

    @property
    def step_texts(self) -> tuple[str, ...]:
        """The text of each step."""
        return tuple(step.body.strip() for step in self.steps)


@dataclass(frozen=True, eq=False)
class Solution:
    """A solution that the generator has sampled."""

    completion: Completion
    parsed: ParsedSolution
    step_ends: tuple[int, ...]  # These are the indices of each step's last token.
    format_score: float

    @property
    def text(self) -> str:
        return self.parsed.text


@dataclass(frozen=True)
class Verdict:
    """The judgements that are read from one verification: one for each step, and a final one."""

    judgements: tuple[bool, ...] | None  # This is None unless exactly the solution's K > 0 steps are judged.
    final: bool | None
    format_score: float
    failed: bool = False  # The user's function for reading a verification failed.
    # That function may give probabilities of being right. The judgements above then say which of them exceed 0.5.
    step_probabilities: tuple[float, ...] | None = None
    probability: float | None = None

    @property
    def soft_judgements(self) -> tuple[float, ...] | None:
        """The steps' probabilities if there are any, and otherwise their judgements, which count as 1 and 0."""
        return self.step_probabilities or self.judgements

    @property
    def soft_final(self) -> float | None:
        """The solution's probability if there is one, and otherwise the final judgement, which counts as 1 or 0."""
        return self.final if self.probability is None else self.probability


@dataclass(frozen=True, eq=False)
class Verification:
    """A verification that the verifier has sampled."""

    completion: Completion
    text: str
    verdict: Verdict
    grade: Grade | None = None  # This comes from `verifier.reward`, in a step that trains the verifier.


@dataclass(frozen=True, eq=False)
class Attempt:
    """A solution with its grade, and with what the verifier or a process reward model (PRM) says of it."""

    solution: Solution
    grade: Grade
    verifier_prompt: Tokens | None = None  # This is None if no verification was called for.
    verifications: tuple[Verification, ...] = ()  # This is also empty if that prompt was too long.
    step_scores: tuple[float, ...] | None = None  # A PRM gives these. They are empty if the solution was too long.

    @property
    def was_sent_to_verifier(self) -> bool:
        """Whether the verifier or a PRM was to judge the solution, even if it then proved too long."""
        return self.verifier_prompt is not None or self.step_scores is not None

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdict of each verification, or the one that a PRM's scores amount to."""
        if not self.step_scores:
            return [verification.verdict for verification in self.verifications]
        judgements = tuple(map(is_judged_correct, self.step_scores))
        return [Verdict(judgements, all(judgements), format_score=1.0)]


@dataclass(frozen=True, eq=False)
class Episode:
    """Everything that a step sampled for one problem."""

    index: int  # This is the problem's position in the step's batch.
    problem: Problem
    prompt: Tokens
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class FinishedEpisodes:
    """The episodes of a step that have finished since the ranks last exchanged reports."""

    episodes: Sequence[Episode]
    # In a verifier step, whether each episode's solution is right, by index. It is None until every grade is known,
    # which is usually before the verifications have finished.
    labels: dict[int, bool] | None
    dropped: Sequence[Episode] = ()  # These were sampled and graded, but filtered out of the batch.

    @staticmethod
    def merge(parts: Sequence["FinishedEpisodes"]) -> "FinishedEpisodes":
        """Combine the episodes of several ranks or rounds. The result has labels only if every part has them."""
        labels = dict(sorted(item for part in parts for item in (part.labels or {}).items()))
        return FinishedEpisodes(
            [episode for part in parts for episode in part.episodes],
            labels if all(part.labels is not None for part in parts) else None,
            [episode for part in parts for episode in part.dropped],
        )


# For each verification of a solution, this has a reward for each of its steps, or None if the verification is unusable.
StepRewards = tuple[tuple[float, ...] | None, ...]


@dataclass(frozen=True, eq=False)
class Response:
    """A completion to train on, with its rewards."""

    completion: Completion
    reward: float = 0.0
    weight: float = 1.0  # This is the weight of its class, for a verifier or a reward model.
    step_ends: tuple[int, ...] = ()
    step_rewards: StepRewards = (None,)
    token_rewards: NDArray[np.floating] | None = None  # A reward model gives these in place of step rewards.
    advantages: NDArray[np.floating] | None = None  # PRIME and a user's estimator give one for every token.
    ref_logprobs: NDArray[np.floating] | None = None  # PRIME has computed these already.
    failed: bool = False  # The function that scores it failed, so its advantages are never positive.
    text: str = ""

    def __len__(self) -> int:
        return len(self.completion.tokens)


@dataclass(frozen=True, eq=False)
class Group:
    """The responses to one prompt. Advantages are normalised within a group, and its responses share their prefix."""

    index: int
    prompt: Tokens
    responses: tuple[Response, ...]
    step_weight: float = 1.0  # This multiplies the step advantages.
    problem: Problem = Problem("", "")


class AdvantageParams(NamedTuple):
    """The numbers from which `step_advantages` computes the advantage of each token of a response.

    `outcome` is the outcome advantage. A step's reward r is normalised to (r - centre) · scale. `offset` is added to
    the step advantage of every token: it holds REINFORCE++'s baseline, or the whole advantage from a reward model.
    """

    outcome: float
    centre: float
    scale: float
    offset: float = 0.0


@dataclass(frozen=True)
class StepPlan:
    """What one training step does: the role that it trains, and how much it samples."""

    step: int  # Steps count from 1.
    role: Role
    solutions: int  # This many are sampled for each problem.
    verifications: int  # This many are sampled for each solution.
    alpha: float  # This is the weight of the step advantages against the outcome advantage.
    verify_chance: float = 1.0  # This generator step was verified with this probability.


@dataclass(frozen=True)
class DataPosition:
    """How much data a run has used. It cannot be worked out from the step, since a resume may change the settings."""

    step: int = 0
    problems: int = 0
    by_source: tuple[int, ...] = ()  # The problems drawn from each source, if the sources have weights.
    generator_updates: int = 0


START_POSITION = DataPosition()


@dataclass(frozen=True)
class UpdateStats:
    """The metrics of an update. Most are means over its tokens; loss and gradient norm are over its optimizer steps."""

    loss: float
    grad_norm: float
    logprob_gap: float
    entropy: float
    kl: float
    clip_fraction: float
    advantage_abs: float
    importance_truncated: float
    tokens: int
    optimizer_steps: int
    skipped_steps: int
    flops: float  # This is summed over the ranks, and leaves out recomputation.
    lr: float = 0.0
    no_signal: float | None = None  # This is the share of groups whose advantages are all 0.


@dataclass(frozen=True)
class EngineWork:
    """An engine's count of forward passes, and of the tokens that speculative decoding drafted and accepted."""

    passes: int = 0
    drafted: int = 0
    accepted: int = 0

    def __add__(self, other: "EngineWork") -> "EngineWork":
        return EngineWork(self.passes + other.passes, self.drafted + other.drafted, self.accepted + other.accepted)

    def __sub__(self, other: "EngineWork") -> "EngineWork":
        return EngineWork(self.passes - other.passes, self.drafted - other.drafted, self.accepted - other.accepted)


@dataclass(frozen=True)
class StepResult:
    """Everything that the metrics and the sample log need to know of a finished step."""

    plan: StepPlan
    episodes: Sequence[Episode]  # These are from every rank, in the order of their indices.
    stats: UpdateStats
    staleness: Mapping[Role, int]  # Each role's oldest sample was this many updates old.
    work: Mapping[Role, EngineWork]  # This has the busiest engine's passes, and the draft tokens of all the engines.
    dropped: Sequence[Episode] = ()
    scorer_metrics: Mapping[str, float | None] = field(default_factory=dict)
    groups: Sequence[Group] = ()
    advantage_params: Mapping[Response, AdvantageParams] = field(default_factory=dict)


@dataclass(frozen=True)
class Review:
    """What the verifier says of one solution. This class and the next two are public, and docs/api.md has them."""

    steps: tuple[str, ...]
    judgements: tuple[bool, ...] | None  # This is None if no verification judged exactly these steps.
    first_wrong_step: int | None  # Steps count from 1. This is None if none is wrong, or there are no judgements.
    correct: bool | None  # This is None if no final judgement was readable.
    approval: float  # This is the share of all the votes that say "correct". A probability counts as a part.
    verifications: tuple[str, ...]  # This is empty if the solution was too long to verify.
    score: float | None = None  # This is the probability that the solution is right, if the verifier gives one.
    step_scores: tuple[float, ...] = ()  # A PRM or `verifier.verdict` may give one for each step.
    failed: bool = False  # `verifier.verdict` failed on most of the verifications.
    reference_assisted: bool = False  # The verifier or `verifier.verdict` saw the reference answer.


@dataclass(frozen=True)
class Candidate:
    """One of the solutions that `solve` chooses from."""

    solution: str
    answer: str | None  # Answers that are equal are spelt alike.
    review: Review | None


@dataclass(frozen=True)
class Choice:
    """The solutions that were sampled for a question, and the one that was chosen."""

    question: str
    candidates: tuple[Candidate, ...]
    chosen: int  # This indexes the candidate that the verifier's votes pick.
    majority: int  # This indexes the first candidate that has the commonest answer.

    @property
    def answer(self) -> str | None:
        return self.candidates[self.chosen].answer

    @property
    def solution(self) -> str:
        return self.candidates[self.chosen].solution
