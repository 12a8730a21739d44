"""Trains a verifier on a Brier score and on the paper's reward, from one warm-up. Its arguments are overrides."""

import json
import re
import sys
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from tango_fast import evaluate, load_config, train


def verdict(text: str, tokens: list[str], logprobs: list[float], steps: list[str]) -> dict | None:
    """Return how likely the verifier was to write CORRECT for each step, and for all of them."""
    ends = np.cumsum([len(token) for token in tokens])
    boxes = re.finditer(r"\\boxed\{((?:IN)?CORRECT)\}", text)
    written = [(box[1], np.exp(logprobs[np.searchsorted(ends, box.start(1), side="right")])) for box in boxes]
    chances = [chance if word == "CORRECT" else 1 - chance for word, chance in written]
    del chances[-1:]  # The last box only repeats what the others say, so its probability is always near 0 or 1.
    return {"judgements": chances, "final": np.prod(chances)} if chances and len(chances) == len(steps) else None


def brier(final: float | None, label: bool, format_score: float) -> float:
    """Return the paper's reward, with one minus the squared error in place of its 1 for a right verdict."""
    return 0.0 if final is None else 1 - (final - label) ** 2 + 0.8 * format_score


def report(name: str, run: Path, seed: int) -> None:
    settings = {"verifier.verdict": verdict, "run.seed": seed, "eval.greedy": False, "eval.samples": 1}
    out = Path(mkdtemp(prefix="scores-", dir=run.parent))
    evaluate(run, "builtin:letters", out=out, overrides=settings)
    rows = [json.loads(line) for line in (out / "letters_steps.jsonl").read_text().splitlines()]
    scores, right = np.array([(row["review"]["approval"], row["first_wrong_step"] is None) for row in rows]).T
    error = np.abs(np.bincount(np.minimum(scores * 10, 9).astype(int), scores - right)).sum() / len(rows)
    print(f"{name}, seed {seed}: calibration error {error:.3f}, accuracy {np.mean((scores > 0.5) == right):.3f}")


if __name__ == "__main__":
    shared = ["generator.frozen=true", "algorithm.class_weights=none", "run.steps=50", *sys.argv[1:]]
    warm_up = train(load_config("tiny", [*shared, "run.dir=runs/calibrated/warm-up", "run.steps=10"]))
    for seed in (1, 2, 3):
        report("warm-up", warm_up, seed)
        for name, reader, reward in (("paper", None, None), ("brier", verdict, brier)):
            branch = [f"run.dir=runs/calibrated/{name}-{seed}", f"run.branch_from={warm_up}/checkpoints/step-10"]
            config = load_config("tiny", [*shared, *branch, f"run.seed={seed}"])
            report(name, train(config, verdict=reader, verifier_reward=reward), seed)
