"""Trains a verifier on a Brier score, and compares it with the paper's reward. Both branch from one warm-up.

docs/results.md has its results. Run: python examples/calibrated_verifier.py [FOLDER] [key=value …]
"""

import json
import re
import sys

import numpy as np

import tango_fast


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


if __name__ == "__main__":
    folder, *overrides = sys.argv[1:] or ["runs/calibrated"]
    shared = ["generator.frozen=true", "algorithm.class_weights=none", "algorithm.problems=24", "run.steps=50"]
    warm_up = tango_fast.load_config("tiny", [*shared, *overrides, f"run.dir={folder}/warm-up", "run.steps=10"])
    checkpoint = tango_fast.train(warm_up, verdict=verdict) / "checkpoints/step-10"
    shared += ["eval.benchmarks=builtin:letters", "eval.greedy=false", "eval.samples=1"]
    for seed in (1, 2, 3):
        for name, reward in (("paper", None), ("brier", brier)):
            branch = [f"run.dir={folder}/{name}-{seed}", f"run.branch_from={checkpoint}", f"run.seed={seed}"]
            config = tango_fast.load_config("tiny", [*shared, *overrides, *branch])
            run = tango_fast.train(config, verdict=verdict, verifier_reward=reward)
            for path in sorted(run.glob("eval/*/letters_steps.jsonl")):  # It is scored at its start and at its end.
                rows = [json.loads(line) for line in path.read_text().splitlines()]
                right = np.array([row["first_wrong_step"] is None for row in rows])
                scores = np.array([row["review"]["approval"] for row in rows])  # An unreadable verdict counts as 0.
                error = np.abs(np.bincount(np.minimum(scores * 10, 9).astype(int), scores - right)).sum() / len(rows)
                accuracy = np.mean((scores > 0.5) == right)
                print(f"{name} seed {seed} {path.parent.name}: calibration error {error:.3f}, accuracy {accuracy:.3f}")
