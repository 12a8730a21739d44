"""What each `verifier.kind` needs. It stands below the config, so that no layer imports a scorer to ask."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ScorerKind:
    """What a kind of scorer needs of engines, memory and exports. The rest of the trainer asks for these needs."""

    name: str
    generative: bool = False  # its model is sampled from, so it has an engine and steps of its own
    rates: bool = False  # its model scores in a forward pass, and any learning is within the generator's step
    scalar_head: bool = False  # in place of the language model's, read at a solution's last token
    step_head: bool = False  # likewise, but of two labels, and read after each step
    # Its model starts as the generator's, reads the generator's own tokens, and holds the reference for both.
    mirrors_generator: bool = False
    blended: bool = False  # its advantages join the outcome's by α
    template: str = ""  # the built-in one, if not the verifier's
    defaults: Mapping[str, float] = field(default_factory=dict, hash=False)  # of the verifier's keys

    @property
    def judges_steps(self) -> bool:
        return self.generative or self.step_head


GRADE_ALONE = ScorerKind("none")
SCORER_KINDS = {  # by verifier.kind
    "generative": ScorerKind("generative", generative=True, blended=True),
    "orm": ScorerKind("orm", rates=True, scalar_head=True, blended=True, template="outcome"),
    "prm": ScorerKind("prm", rates=True, step_head=True, blended=True, template="outcome", defaults={"frozen": True}),
    "prime": ScorerKind("prime", rates=True, mirrors_generator=True, defaults={"weight_decay": 0.0, "grad_clip": 10.0}),
}
