"""The frozen records that stages pass to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tango_fast.config.schema import Role

Tokens = NDArray[np.int32]
StepLabels = tuple[bool | None, ...]  # the truth about each step of a solution; None where it is not known
Rating = float | tuple[float, ...] | None  # a reward model's, of a solution or of each step; None if it is too long
FAILED_STATUSES = ("timeout", "error")  # the statuses of a call that gave no grade
NEEDS_CORRECT = (
    "and on such a scale the score does not tell which solutions are right: return a dict with `correct`, as in "
    '{"score": 7.0, "correct": False}'
)
LARGEST_REWARD = 1e15  # It also limits an advantage. Its square is still finite in float32.


def mostly_failed(failed: int, calls: int) -> bool:
    """Return whether so many of a function's calls failed that nothing may be concluded from the others."""
    return 2 * failed > calls


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    row: str = ""  # as JSON, with its gold as it was stored, if the reward asks for more than these two
    # Where rows are read with what was written for them: for `sft`, `verify`, `grade` and a verifying teacher.
    solution: str = ""
    verification: str = ""
    truncated: bool = False
    source: str = field(default="", compare=False)  # the name of its data set
    options: str = field(default="", compare=False)  # A multiple-choice row's options, as JSON, for the grader.


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Tokens
    seed: int
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop: str = ""  # sampling ends with the token that completes this text
    priority: int = 0  # the lowest starts first

    def continuing(self, cut: "Completion", number: int, stop: str) -> "Request":
        """Return the request for the rest of a sample that met its stop text too soon, for the `number`-th time.

        It has a new seed, since the earlier draws were used.
        """
        prompt = np.concatenate([self.prompt, cut.tokens])
        max_tokens = self.max_tokens - len(cut.tokens)
        return replace(self, prompt=prompt, seed=self.seed ^ number, max_tokens=max_tokens, stop=stop)


@dataclass(frozen=True, eq=False)
class Completion:
    """The sampled ids, the final EOS included. Training uses these, never text encoded again."""

    tokens: Tokens
    logprobs: NDArray[np.float32]
    truncated: bool = False
    version: int = 0  # how many of its role's updates the sampling weights had had

    def followed_by(self, rest: "Completion") -> "Completion":
        tokens = np.concatenate([self.tokens, rest.tokens])
        return Completion(tokens, np.concatenate([self.logprobs, rest.logprobs]), rest.truncated, self.version)


@dataclass(frozen=True)
class Grade:
    reward: float
    status: Literal["graded", "no_answer", "timeout", "error"] = "graded"
    parts: Mapping[str, float] = field(default_factory=dict, hash=False)  # that a user's reward gives, for the metrics
    step_rewards: tuple[float, ...] | None = None  # likewise; +1 and -1 count as a verifier's judgements do

    @property
    def correct(self) -> bool:
        return self.parts.get("correct", self.reward) > 0.5

    @property
    def known(self) -> bool:
        """Return whether the call succeeded. If it did not, neither `reward` nor `correct` means anything."""
        return self.status not in FAILED_STATUSES

    @property
    def is_ambiguous(self) -> bool:
        """Return whether the score shows a scale on which even 1 need not mean right. A small bonus does not."""
        return self.reward >= 2 and "correct" not in self.parts


@dataclass(frozen=True, eq=False)
class Solution:
    completion: Completion
    text: str
    step_ends: tuple[int, ...]  # the index of each step's last token
    format_score: float


@dataclass(frozen=True)
class Verdict:
    """What is read from one verification."""

    judgements: tuple[bool, ...] | None  # None unless exactly the solution's K > 0 steps are judged
    final: bool | None
    format_score: float
    failed: bool = False  # the user's function for reading it


@dataclass(frozen=True, eq=False)
class Verification:
    completion: Completion
    text: str
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class Attempt:
    """A solution with its grade and its verifications."""

    solution: Solution
    grade: Grade
    verifier_prompt: Tokens | None  # None where no verification was called for
    verifications: tuple[Verification, ...]  # empty also where that prompt was too long

    def step_rewards(self, verifications: int = 1) -> tuple[tuple[float, ...] | None, ...]:
        """By each verification, None where it is unusable. Those of the user's reward count as much as each one's."""
        judged = [sample.verdict.judgements for sample in self.verifications] or [None] * max(1, verifications)
        signs = [tuple(2.0 * passed - 1 for passed in each) if each else None for each in judged]
        own = self.grade.step_rewards
        return tuple(tuple(np.add(each, own) / 2) if each and own else each or own for each in signs)


@dataclass(frozen=True, eq=False)
class Episode:
    """All that a step sampled for one problem."""

    index: int  # the problem's place in the step's batch
    problem: Problem
    prompt: Tokens
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class FinishedEpisodes:
    """The episodes of a step that have finished since the last round."""

    episodes: Sequence[Episode]
    labels: dict[int, bool] | None  # a verifier step's grades by index, once all are known; they precede the episodes
    dropped: Sequence[Episode] = ()  # sampled and graded, but not kept for the batch

    @staticmethod
    def pooled(ranks: Sequence["FinishedEpisodes"]) -> "FinishedEpisodes":
        labels = dict(sorted(item for rank in ranks for item in (rank.labels or {}).items()))
        known = all(rank.labels is not None for rank in ranks)
        return FinishedEpisodes(
            [episode for rank in ranks for episode in rank.episodes],
            labels if known else None,
            [episode for rank in ranks for episode in rank.dropped],
        )


@dataclass(frozen=True, eq=False)
class Response:
    """A completion to train on, with its rewards."""

    completion: Completion
    reward: float = 0.0
    weight: float = 1.0  # the class weight
    step_ends: tuple[int, ...] = ()
    judgements: tuple[tuple[float, ...] | None, ...] = (None,)  # for each of the R verifications; False is -1
    token_rewards: NDArray[np.floating] | None = None  # a reward model's, in place of judgements
    advantages: NDArray[np.floating] | None = None  # of every token, where the scorer has its own estimator
    ref_logprobs: NDArray[np.floating] | None = None  # where the scorer has computed them already
    failed: bool = False  # The function that scores it failed, so its advantages are never positive.

    def __len__(self) -> int:
        return len(self.completion.tokens)


@dataclass(frozen=True, eq=False)
class Group:
    """The responses to one prompt: the unit of advantages, and of prefix sharing."""

    index: int
    prompt: Tokens
    responses: tuple[Response, ...]
    step_weight: float = 1.0  # on A_step


class AdvantageParams(NamedTuple):
    """A response's A_out, and the normalisation of its step rewards (see `step_advantages`)."""

    outcome: float
    centre: float
    scale: float
    offset: float = 0.0


@dataclass(frozen=True)
class StepPlan:
    step: int  # from 1
    role: Role
    solutions: int  # for each problem
    verifications: int  # for each solution
    alpha: float
    verify_chance: float = 1.0  # that this generator step had of being verified at all


@dataclass(frozen=True)
class DataPosition:
    """How far a run has come. It cannot be worked out from the step, since a resume may change the settings."""

    step: int = 0
    problems: int = 0  # drawn from the data
    by_source: tuple[int, ...] = ()  # drawn from each source, if the sources have weights
    generator_updates: int = 0


START_POSITION = DataPosition()


@dataclass(frozen=True)
class UpdateStats:
    """Means over the batch's tokens; loss and gradient norm are means over its optimizer steps."""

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
    flops: float  # over all ranks, without recomputation
    lr: float = 0.0
    no_signal: float | None = None  # the share of groups whose advantages are all 0


@dataclass(frozen=True)
class EngineWork:
    passes: int = 0  # through the model
    drafted: int = 0  # tokens
    accepted: int = 0

    def __add__(self, other: "EngineWork") -> "EngineWork":
        return EngineWork(self.passes + other.passes, self.drafted + other.drafted, self.accepted + other.accepted)

    def __sub__(self, other: "EngineWork") -> "EngineWork":
        return EngineWork(self.passes - other.passes, self.drafted - other.drafted, self.accepted - other.accepted)


@dataclass(frozen=True)
class StepResult:
    plan: StepPlan
    episodes: Sequence[Episode]  # every rank's, by index
    stats: UpdateStats
    staleness: Mapping[Role, int]  # of each role's oldest sample
    work: Mapping[Role, EngineWork]  # during the step: the busiest engine's passes, and all the engines' drafts
    dropped: Sequence[Episode] = ()
    scorer_figures: Mapping[str, float | None] = field(default_factory=dict)
    groups: Sequence[Group] = ()  # that were trained on
    credit: Mapping[Response, AdvantageParams] = field(default_factory=dict)


@dataclass(frozen=True)
class Review:
    """What the verifier says of one solution. This class and the next two are public."""

    steps: tuple[str, ...]
    judgements: tuple[bool, ...] | None  # None if no verification judged exactly these steps
    first_wrong_step: int | None  # from 1; None if there is none, or no judgements
    correct: bool | None  # None if no final judgement was readable
    approval: float  # the share of all the votes that say "correct"
    verifications: tuple[str, ...]  # empty if the solution was too long to verify
    score: float | None = None  # a reward model's probability that the solution is right; a PRM's least
    step_scores: tuple[float, ...] = ()  # a PRM's, for each step
    failed: bool = False  # whether `verifier.verdict` failed on most of the verifications


@dataclass(frozen=True)
class Candidate:
    solution: str
    answer: str | None  # equal answers are spelt alike
    review: Review | None


@dataclass(frozen=True)
class Choice:
    question: str
    candidates: tuple[Candidate, ...]
    chosen: int  # the candidate that the verifier's votes pick
    majority: int  # the first with the commonest answer

    @property
    def answer(self) -> str | None:
        return self.candidates[self.chosen].answer

    @property
    def solution(self) -> str:
        return self.candidates[self.chosen].solution
