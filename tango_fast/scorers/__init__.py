"""What rewards the generator beyond the grade: Tango's verifier, an ORM, a PRM or PRIME, one file each."""

from collections.abc import Mapping

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.config.schema import Config, Role
from tango_fast.scorers.base import Scorer
from tango_fast.scorers.orm import OutcomeRewardModel
from tango_fast.scorers.prime import Prime
from tango_fast.scorers.prm import ProcessRewardModel
from tango_fast.scorers.verifier import VerifierScorer
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.policy import Policy


def make_scorer(
    config: Config, averages: ClassAverages, policies: Mapping[Role, Policy], prompters: Mapping[Role, Prompter]
) -> Scorer:
    match config.scorer.name:
        case "generative":
            return VerifierScorer(config, averages)
        case "orm":
            return OutcomeRewardModel(config, averages, policies["verifier"], prompters["verifier"])
        case "prm":
            return ProcessRewardModel(config, averages, policies["verifier"], prompters["verifier"])
        case "prime":
            return Prime(config, averages, policies["verifier"], prompters["verifier"])
    return Scorer(config, averages)
