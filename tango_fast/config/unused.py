"""Finds and refuses the settings that another setting leaves without effect."""

import json
from operator import attrgetter

from tango_fast.config.schema import LOSSES, REINFORCE_PP_DEFAULTS, Command, Config
from tango_fast.errors import InputError, warn


def unused_settings(config: Config, command: Command) -> dict[str, str]:
    """Return the keys that another setting leaves without effect on this command, each with what it would need.

    Keys of another command, and those that the shipped recipes set for a verifier or a KL term that is then turned off,
    are not among them, so that one file serves several commands and baselines.
    """
    algorithm = config.algorithm
    kind = config.scorer
    needs: dict[str, tuple[object, str]] = {}
    if command == "distill":
        needs["distill.keep"] = config.distill.role == "generator", "distill.role=generator"
        needs["distill.concurrency"] = needs["distill.retries"] = config.distill.endpoint, "distill.endpoint"
    else:
        for role in config.roles if command == "train" else [config.sft.role]:
            settings = getattr(config, role)
            needs[f"{role}.lora_rank"] = not settings.frozen, f"{role}.frozen=false"
            needs[f"{role}.lora_alpha"] = settings.lora_rank and not settings.frozen, f"{role}.lora_rank"
    if command == "train":
        clips = algorithm.loss in ("ppo", "gspo")
        estimates = not (algorithm.advantage or kind.mirrors_generator)
        sets_defaults = algorithm.estimator == "reinforce_pp"
        own_kl_kind = sets_defaults and algorithm.kl_kind == REINFORCE_PP_DEFAULTS["kl_kind"]
        needs |= {
            "schedule.max_staleness": (config.schedule.mode == "async", "schedule.mode=async"),
            "algorithm.dual_clip": (clips, "algorithm.loss=ppo or gspo"),
            "algorithm.clip": (
                clips or (algorithm.loss == "cispo" and not algorithm.clip_high),
                "algorithm.loss=ppo or gspo, or cispo with no clip_high",
            ),
            "algorithm.clip_high": (algorithm.loss in LOSSES, "a built-in algorithm.loss"),
            "algorithm.estimator": (estimates or sets_defaults, "the built-in advantages"),
            "algorithm.divide_by_std": (estimates and algorithm.estimator == "grpo", "the built-in GRPO advantages"),
            "algorithm.kl_kind": (algorithm.kl_coef or own_kl_kind, "algorithm.kl_coef"),
            "algorithm.overlong_penalty": (algorithm.overlong_tokens, "algorithm.overlong_tokens"),
            "algorithm.max_batches": (algorithm.filters_groups, "algorithm.keep_accuracy"),
            "algorithm.verifications": (kind.generative, "a generative verifier"),
            "algorithm.verify_share": (kind.generative, "a generative verifier"),
            "algorithm.shuffle_labels": (kind.generative and not config.verifier.frozen, "a verifier that trains"),
            "algorithm.class_decay": (algorithm.class_weights != "none", "algorithm.class_weights"),
            "eval.every": (config.eval.benchmarks, "eval.benchmarks"),
        }
    if command == "train" and config.verifier.enabled:
        needs |= {
            "algorithm.class_weights": (
                not (config.verifier.frozen or kind.mirrors_generator),
                "a generative verifier or an ORM that trains",
            ),
            "verifier.beta": (kind.mirrors_generator, "verifier.kind=prime"),
            "verifier.step_separator": (kind.step_head, "verifier.kind=prm"),
            "verifier.verdict": (kind.generative, "verifier.kind=generative"),
            "verifier.top_p": (kind.generative, "verifier.kind=generative"),
        }
    return {key: need for key, (met, need) in needs.items() if not met}


def refuse_unused(config: Config, command: Command, stored: Config | None = None) -> Config:
    """Refuse a setting that differs from its default, but would have no effect.

    A run that is resumed may have been started with one. It keeps its `stored` values of such keys, so that it goes on
    with or without them.
    """
    unused = unused_settings(config, command)
    for key, need in unused.items():
        value, default, before = map(attrgetter(key), (config, Config(), stored or Config()))
        message = f"{key} = {value!r} has no effect without {need}"
        if value not in (default, before):
            raise InputError(f"{message}: use that, or set {key}={json.dumps(default)}")
        if value != default and ".lora_" not in key:  # A role that a resume has frozen still has its adapters.
            warn("%s", message)
    return config.with_overrides({key: attrgetter(key)(stored) for key in unused}) if stored else config
