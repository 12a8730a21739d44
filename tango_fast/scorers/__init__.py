"""Scorers turn a step's episodes into groups with rewards: Tango's verifier, an ORM, a PRM or PRIME, one file each.

To add one, subclass `Scorer` or `RewardModel` in a new file, and add an entry to config/scorer_kinds.py. Its model
is the one in the config's `verifier` table, and any settings of its own go in `VerifierConfig`.
"""

from collections.abc import Mapping
from pkgutil import resolve_name

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.config.schema import Config, Role
from tango_fast.scorers.base import Scorer
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.policy import Policy


def make_scorer(
    config: Config, averages: ClassAverages, policies: Mapping[Role, Policy], prompters: Mapping[Role, Prompter]
) -> Scorer:
    """Build the scorer that `verifier.kind` selects. A reward model also gets the verifier's policy and prompter."""
    scorer_class = resolve_name(config.scorer.class_path)
    if config.scorer.is_reward_model:
        return scorer_class(config, averages, policies["verifier"], prompters["verifier"])
    return scorer_class(config, averages)
