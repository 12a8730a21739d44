"""The metrics that the report charts, and the words in which it names them."""

from tango_fast.config.schema import Role

# These metrics are charted for every step that has them, whichever role that step trains.
ROLE_CHARTS: dict[Role, dict[str, str]] = {
    "generator": {
        "accuracy": "Accuracy on the training batch",
        "solution_tokens": "Tokens per solution",
        "solution_steps": "Reasoning steps per solution",
    },
    "verifier": {
        "verifier_balanced_accuracy": "Balanced accuracy on the training batch (0.5 is chance)",
        "step_f1": "Step F1 on the training batch",
        "step_balanced_accuracy": "Step balanced accuracy on the training batch (0.5 is chance)",
        "verifier_says_correct": "Share of all solutions that the verifier calls correct",
        "wrong_pass_rate": "Share of wrong solutions that the verifier calls correct",
        "unverifiable": "Share of solutions with no usable step judgements",
        "verification_usable": "Share of verifications with one judgement per step",
        "reward_model_loss": "Reward model's loss",
        "reward_model_accuracy": "How often the reward model ranks a correct solution above a wrong one",
    },
}
_OPTIMIZATION_CHARTS = {
    "reward": "Mean outcome reward",
    "no_signal": "Share of groups whose advantages are all 0",
    "lr": "Learning rate",
    "loss": "Loss",
    "entropy": "Entropy per token",
    "kl": "KL divergence from the reference model",
    "grad_norm": "Gradient norm before clipping",
    "logprob_gap": "Log-prob difference between sampler and trainer",
}
# These metrics are charted only for the steps that train the role.
UPDATE_CHARTS: dict[Role, dict[str, str]] = {
    "generator": {
        "step_reward": "Total step reward per solution",
        "alpha": "α, the weight of the step rewards",
        **_OPTIMIZATION_CHARTS,
    },
    "verifier": _OPTIMIZATION_CHARTS,
}
# Each of these sections has a chart for every metric whose name has its prefix, against the updates of its role.
PREFIXED_SECTIONS: dict[str, tuple[str, Role]] = {
    "Accuracy by source": ("accuracy/", "generator"),
    "Parts of the reward": ("reward/", "generator"),
    "Parts of the verifier's reward": ("verifier_reward/", "verifier"),
}
# The keys are the suffixes of the `seconds_` metrics that add up to the trainer's time.
TIME_PHASES = {
    "update": "updating the weights",
    "waiting": "waiting for rollouts",
    "wake": "waking the engines",
    "sleep": "putting the engines to sleep",
    "offload": "offloading",
}

_SCORE_TITLES = {
    "pass@1": "Generator's accuracy with greedy decoding",
    "avg": "Generator's accuracy when sampling",
    "pass": "Generator's accuracy if any of {k} samples may count",
    "majority": "Generator's accuracy by majority vote of {k} samples",
    "verifier": "Accuracy of the verifier's choice among {k} samples",
    "f1": "Verifier's F1 at finding the first wrong step",
    "accuracy_with_error": "Verifier's accuracy at finding the first wrong step",
    "accuracy_without_error": "Verifier's accuracy on solutions with no wrong step",
    "balanced_accuracy": "Verifier's balanced accuracy",
    "step_f1": "Verifier's F1 at finding all wrong steps",
}


def describe_score(key: str) -> str:
    """Return what a benchmark metric such as math500/majority@8 measures, or its name if it is not a known one."""
    metric = key.rpartition("/")[2]
    kind, _, k = metric.partition("@")
    title = _SCORE_TITLES.get(metric) or _SCORE_TITLES.get(kind)
    return title.format(k=k) if title else metric
