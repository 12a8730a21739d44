"""The table of scorers, by `verifier.kind`. A new scorer is a file in scorers/ and an entry in `SCORER_KINDS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# A model ends in its language-model head, in one score that is read at a solution's last token, or in two labels that
# are read after each step.
HeadKind = Literal["lm", "score", "step"]


@dataclass(frozen=True)
class ScorerKind:
    """A scorer's class, and what it needs of the verifier's model.

    Attributes:
        class_path: The `Scorer` subclass. It is named rather than imported, so that reading a config needs no torch.
        head: The head of the verifier's model, or None if there is no such model.
        generative: Whether the model is sampled from, so that it has an engine and training steps of its own.
        copies_generator: Whether the model starts as the generator's, reads the generator's own tokens, and holds the
            reference model for both roles.
        template: The built-in prompt template, if it is not the generative verifier's.
        defaults: Other defaults for keys of the `verifier` table.
    """

    class_path: str
    head: HeadKind | None = None
    generative: bool = False
    copies_generator: bool = False
    template: str = ""
    defaults: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def is_reward_model(self) -> bool:
        """Whether the model scores in a forward pass. If it learns, it does so within the generator's steps."""
        return self.head is not None and not self.generative

    @property
    def judges_steps(self) -> bool:
        """Whether it judges each step of a solution."""
        return self.generative or self.head == "step"

    @property
    def uses_alpha(self) -> bool:
        """Whether its advantages are mixed with the outcome's by α."""
        return self.head is not None and not self.copies_generator


OUTCOME_ONLY = ScorerKind("tango_fast.scorers.base:Scorer")
SCORER_KINDS = {
    "generative": ScorerKind("tango_fast.scorers.verifier:VerifierScorer", "lm", generative=True),
    "orm": ScorerKind("tango_fast.scorers.orm:OutcomeRewardModel", "score", template="outcome"),
    "prm": ScorerKind(
        "tango_fast.scorers.prm:ProcessRewardModel", "step", template="outcome", defaults={"frozen": True}
    ),
    "prime": ScorerKind(
        "tango_fast.scorers.prime:Prime", "lm", copies_generator=True, defaults={"weight_decay": 0.0, "grad_clip": 10.0}
    ),
}
