"""The paper's figures, in percent (arXiv 2505.15034)."""

from tango_fast.config import PaperRow

GROUPS = {
    "math": ["math500", "aime2024", "aime2025", "amc2023", "olympiadbench"],
    "out_of_domain": ["boardgameqa", "cruxeval", "strategyqa", "tablebench"],
}
MEANS = GROUPS | {"processbench": [f"processbench_{name}" for name in ("gsm8k", "math", "olympiadbench", "omnimath")]}

_GENERATOR = {  # the five math benchmarks, their mean, and the out-of-domain mean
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
_VERIFIER = (53.1, 48.2, 37.8, 36.3, 43.9)


def published(row: PaperRow) -> dict[str, float]:
    """Greedy pass@1 for the generator, and F1 for the paper's one published verifier."""
    if row == "none":
        return {}
    names = [*GROUPS["math"], "math mean", "out_of_domain mean", *MEANS["processbench"], "processbench mean"]
    if row == "prime":  # it has only the math columns
        return dict(zip(names, _GENERATOR[row], strict=False))
    return dict(zip(names, (*_GENERATOR[row], *_VERIFIER), strict=True))
