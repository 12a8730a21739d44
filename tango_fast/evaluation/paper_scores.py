"""The scores that the paper reports, and whether they can be compared with those of the models in a config."""

from pathlib import Path

from tango_fast.config.schema import Config, PaperRow, Role
from tango_fast.evaluation.cases import GROUPS, MEAN_GROUPS
from tango_fast.model.origin import find_first_model

PAPER_MODELS: dict[Role, str] = {"generator": "Qwen/Qwen2.5-Math-7B", "verifier": "Qwen/Qwen2.5-7B"}

# These are the paper's results in percent (arXiv 2505.15034). A generator's row has the five math benchmarks, their
# mean, and the out-of-domain mean. The verifier's row has the four ProcessBench subsets and their mean.
_GENERATOR_SCORES = {
    "sft": (66.6, 3.3, 3.3, 27.5, 28.1, 25.8, 52.8),
    "grpo": (74.6, 13.3, 10.0, 50.0, 36.9, 37.0, 57.6),
    "grpo_tango": (81.4, 20.0, 20.0, 65.0, 43.9, 46.1, 61.1),
    "rloo": (74.0, 13.3, 10.0, 52.5, 36.0, 37.2, 57.4),
    "rloo_tango": (80.8, 23.3, 16.7, 67.5, 45.3, 46.7, 61.8),
    "reinforce_pp": (73.2, 13.3, 10.0, 52.5, 36.7, 37.1, 57.0),
    "reinforce_pp_tango": (81.6, 20.0, 23.3, 65.0, 44.6, 46.9, 61.6),
    "grpo_tango_300": (82.4, 26.7, 23.3, 70.0, 45.3, 49.5, 62.8),
    "prime": (80.4, 26.7, 13.3, 60.0, 43.7, 44.8),
}
_VERIFIER_SCORES = (53.1, 48.2, 37.8, 36.3, 43.9)


def published_scores(row: PaperRow, role: Role) -> dict[str, float]:
    """Return a role's scores in a row of the paper's results, in percent, by benchmark.

    They are greedy pass@1 for the generator, and F1 for the only verifier that the paper reports.
    """
    if row == "none":
        return {}
    if role == "generator":  # The paper gives only the math scores for PRIME.
        return dict(zip([*GROUPS["math"], "math mean", "out_of_domain mean"], _GENERATOR_SCORES[row], strict=False))
    names = [*MEAN_GROUPS["processbench"], "processbench mean"]
    return {} if row == "prime" else dict(zip(names, _VERIFIER_SCORES, strict=True))


def started_from_papers_model(config: Config, role: Role) -> bool:
    """Return whether a role's model is the paper's pretrained one, or was trained from it by this package.

    A local copy of that model is recognised by its folder's name, or by its place in the Hugging Face cache.
    """
    first = Path(find_first_model(getattr(config, role).model))
    owner, name = PAPER_MODELS[role].split("/")
    return first.name == name or f"models--{owner}--{name}" in first.parts
