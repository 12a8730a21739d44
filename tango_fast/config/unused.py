"""Finds and refuses the settings that another setting leaves without effect.

Each `unused_in_*` function returns such keys for one command, with what each key would need. Keys of another command,
and those that the shipped recipes set for a verifier or a KL term that is then turned off, are not among them, so that
one file serves several commands and baselines.
"""

import json
from collections.abc import Mapping
from operator import attrgetter

from tango_fast.config.schema import REINFORCE_PP_DEFAULTS, Config, Role
from tango_fast.errors import InputError, warn

_Requirements = dict[str, tuple[object, str]]  # For each key: whether its requirement is met, and what that is.


def unused_in_training(config: Config) -> dict[str, str]:
    """Return the keys that have no effect on `train` with this config, each with what it would need."""
    algorithm = config.algorithm
    kind = config.scorer
    clips = algorithm.loss in ("ppo", "gspo")
    uses_estimator = not (algorithm.advantage or kind.copies_generator)
    sets_defaults = algorithm.estimator == "reinforce_pp"
    is_default_kl_kind = sets_defaults and algorithm.kl_kind == REINFORCE_PP_DEFAULTS["kl_kind"]
    requirements = _lora_requirements(config, *config.roles) | {
        "schedule.max_staleness": (config.schedule.mode == "async", "schedule.mode=async"),
        "algorithm.dual_clip": (clips, "algorithm.loss=ppo or gspo"),
        "algorithm.clip": (
            clips or (algorithm.loss == "cispo" and not algorithm.clip_high),
            "algorithm.loss=ppo or gspo, or cispo with no clip_high",
        ),
        "algorithm.clip_high": (not config.hooks.loss, "a built-in algorithm.loss"),
        "algorithm.estimator": (uses_estimator or sets_defaults, "the built-in advantages"),
        "algorithm.divide_by_std": (uses_estimator and algorithm.estimator == "grpo", "the built-in GRPO advantages"),
        "algorithm.kl_kind": (config.has_kl_term or is_default_kl_kind, "algorithm.kl_coef"),
        "algorithm.overlong_penalty": (algorithm.overlong_tokens, "algorithm.overlong_tokens"),
        "algorithm.max_batches": (algorithm.filters_groups, "algorithm.keep_accuracy"),
        "algorithm.verifications": (kind.generative, "a generative verifier"),
        "algorithm.verify_share": (kind.generative, "a generative verifier"),
        "algorithm.shuffle_labels": (config.trains_verifier_by_rl, "a verifier that trains"),
        "algorithm.class_decay": (algorithm.class_weights != "none", "algorithm.class_weights"),
        "eval.every": (config.eval.benchmarks, "eval.benchmarks"),
    }
    if config.verifier.enabled:
        weighs_classes = not (config.verifier.frozen or kind.copies_generator)
        requirements |= {
            "algorithm.class_weights": (weighs_classes, "a generative verifier or an ORM that trains"),
            "verifier.beta": (kind.copies_generator, "verifier.kind=prime"),
            "verifier.step_separator": (kind.head == "step", "verifier.kind=prm"),
            "verifier.verdict": (kind.generative, "verifier.kind=generative"),
            "verifier.top_p": (kind.generative, "verifier.kind=generative"),
            "verifier.format_weight": (not config.hooks.verifier_reward, "the paper's reward, verifier.reward=''"),
        }
        for key in ("verifier.reward", "verifier.group_size", "verifier.kl_coef"):
            requirements[key] = config.trains_verifier_by_rl, "a generative verifier that trains"
    return _unmet(requirements)


def unused_in_sft(config: Config) -> dict[str, str]:
    """Return the keys that have no effect on `sft` with this config, each with what it would need."""
    return _unmet(_lora_requirements(config, config.sft.role))


def unused_in_distill(config: Config) -> dict[str, str]:
    """Return the keys that have no effect on `distill` with this config, each with what it would need."""
    requirements: _Requirements = {"distill.keep": (config.distill.role == "generator", "distill.role=generator")}
    requirements["distill.concurrency"] = requirements["distill.retries"] = config.distill.endpoint, "distill.endpoint"
    return _unmet(requirements)


def _lora_requirements(config: Config, *roles: Role) -> _Requirements:
    """Return what each role's LoRA keys need in order to have an effect."""
    requirements: _Requirements = {}
    for role in roles:
        settings = getattr(config, role)
        requirements[f"{role}.lora_rank"] = not settings.frozen, f"{role}.frozen=false"
        requirements[f"{role}.lora_alpha"] = settings.lora_rank and not settings.frozen, f"{role}.lora_rank"
    return requirements


def _unmet(requirements: _Requirements) -> dict[str, str]:
    return {key: requirement for key, (is_met, requirement) in requirements.items() if not is_met}


def refuse_unused(config: Config, unused: Mapping[str, str], stored: Config | None = None) -> Config:
    """Refuse any of the `unused` keys that differs from its default, and return the config to go on with.

    A run that is resumed may have been started with such a setting. It keeps its `stored` values of these keys, so that
    it resumes whether or not they are given again.
    """
    for key, requirement in unused.items():
        value, default, before = map(attrgetter(key), (config, Config(), stored or Config()))
        message = f"{key} = {value!r} has no effect without {requirement}"
        if value not in (default, before):
            raise InputError(f"{message}: use that, or set {key}={json.dumps(default)}")
        if value != default and ".lora_" not in key:  # A role that a resume has frozen still has its adapters.
            warn("%s", message)
    return config.with_overrides({key: attrgetter(key)(stored) for key in unused}) if stored else config
