"""Uses a trained verifier as the reward function of TRL's GRPOTrainer.

Run: python examples/trl_reward.py [FOLDER]

It needs trl. The tiny models stand in for your own run, and the reward uses no reference answer.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import tango_fast

QUESTIONS = ["frog fish crab", "zebra lamb cloud", "apple leaf taxi", "wolf moth duck"]


def verifier_reward(verifier: tango_fast.Loaded) -> Callable[..., list[float]]:
    """Return a reward function for TRL that asks the verifier to review each completion."""

    def passed_steps(completions: list[str], question: list[str], **_: Any) -> list[float]:
        """Average the final verdict and the share of steps that pass. TRL passes dataset columns by name."""
        solutions = [text if text.strip() else "(nothing)" for text in completions]
        reviews = verifier.verify(zip(question, solutions, strict=True))
        shares = [fmean(review.judgements) if review.judgements else 0.0 for review in reviews]
        return [(review.approval + share) / 2 for review, share in zip(reviews, shares, strict=True)]

    return passed_steps


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/trl_reward")
    run = tango_fast.train(tango_fast.load_config("tiny", {"run.dir": folder / "tango", "run.steps": 2}))
    rows = [{"question": question, "prompt": f"Last letters of: {question} ?"} for question in QUESTIONS]
    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=64,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    # On GPUs, the verifier's cache takes what memory it finds: give `Loaded` a config with verifier.cache_gib.
    with tango_fast.Loaded(run) as verifier:
        reward = verifier_reward(verifier)
        trainer = GRPOTrainer(str(run / "generator"), reward, settings, train_dataset=Dataset.from_list(rows))
        trainer.train()
    first = trainer.state.log_history[0]
    print(f"reward: {first['reward']:.3f} ± {first['reward_std']:.3f}, gradient norm: {first['grad_norm']:.3f}")
