"""Refuses values that are invalid in ways which a type or a range cannot express, and settings that conflict."""

from collections.abc import Iterator
from datetime import date

from tango_fast.config.schema import RESERVED_VLLM_OPTIONS, Config, as_tuple
from tango_fast.errors import InputError


def refuse_conflicts(config: Config) -> None:
    """Raise an InputError for the first conflict. Each check yields messages that give the setting and a remedy."""
    checks = [_run_conflicts, _hook_conflicts, _role_conflicts, _algorithm_conflicts, _verifier_conflicts]
    checks += [_eval_conflicts, _scorer_conflicts, _approximation_conflicts, _engine_conflicts, _split_conflicts]
    for check in checks:
        for message in check(config):
            raise InputError(message)


def _run_conflicts(config: Config) -> Iterator[str]:
    if not config.run.dir:
        yield "run.dir is empty: name a folder for the run"
    if config.run.branch_from and not config.run.branch_step:
        yield f"run.branch_from = {config.run.branch_from!r}: give one checkpoint, as in RUN/checkpoints/step-40"
    if config.run.branch_step > config.run.steps:
        step = config.run.branch_step
        yield f"run.steps = {config.run.steps} also counts the {step} steps before run.branch_from: raise it"
    if config.checkpoint.every != "auto" and config.checkpoint.every < 0:
        yield f"checkpoint.every = {config.checkpoint.every}: give a number of steps, 0 for none, or 'auto'"
    if config.run.profile_step > config.run.steps:
        yield f"run.profile_step = {config.run.profile_step} is after the last step, {config.run.steps}: lower it"
    try:
        date.fromisoformat(config.run.date or "2000-01-01")
    except ValueError:
        yield f"run.date = {config.run.date!r}: write it as 2026-01-31"
    if config.data.where and not all(config.data.where.partition("=")[:2]):
        yield f"data.where = {config.data.where!r}: write column=value, as in ability=math"
    weights = config.data.weights
    if weights and (len(weights) != len(as_tuple(config.data.train)) or min(weights) <= 0):
        yield f"data.weights = {list(weights)}: give one number above 0 for each source of data.train"
    if config.distill.endpoint and not config.distill.endpoint.startswith(("http://", "https://")):
        yield "distill.endpoint is no URL: give one, as in http://127.0.0.1:8000/v1"


def _hook_conflicts(config: Config) -> Iterator[str]:
    for hook in config.hooks:
        if hook.name is not None and not all(hook.name.rpartition(":")):
            others = f", or one of {', '.join(hook.builtins)}" if any(hook.builtins) else ""
            yield f"{hook.key} = {hook.name!r}: write FILE.py:function or module:function{others}"


def _role_conflicts(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    for role, settings in config.roles.items():
        if (settings.system_prompt or settings.chat_arguments) and not (settings.chat or config.distill.endpoint):
            yield f"{role}.system_prompt and chat_arguments are for a chat template: set {role}.chat = true"
        if settings.mean_response_tokens > settings.max_response_tokens:
            yield f"{role}.mean_response_tokens exceeds max_response_tokens = {settings.max_response_tokens}: lower it"
        if settings.top_p < 1 and algorithm.importance_cap:
            yield (
                f"{role}.top_p = {settings.top_p} renormalises the sampler's log-probs, which biases "
                f"algorithm.importance_cap = {algorithm.importance_cap}: set top_p to 1 or the cap to 0"
            )
    if all(settings.frozen for settings in config.roles.values()):
        yield "generator.frozen = true and the verifier is frozen or off, so nothing would train: unfreeze one"


def _verifier_conflicts(config: Config) -> Iterator[str]:
    """Yield the invalid settings among those that change how a generative verifier is trained."""
    algorithm = config.algorithm_of("verifier")
    smallest = 1 if algorithm.estimator == "reinforce_pp" else 2
    if algorithm.group_size < smallest:
        yield f"verifier.group_size = {algorithm.group_size}: use {smallest} or more with {algorithm.estimator}"
    if algorithm.kl_coef < 0:
        yield f"verifier.kl_coef = {algorithm.kl_coef}: use 0 or more, or 'auto' for algorithm.kl_coef"
    if algorithm.shuffle_labels and config.hooks.verifier_reward:
        yield "algorithm.shuffle_labels permutes the labels of the paper's reward only: remove it, or verifier.reward"


def _eval_conflicts(config: Config) -> Iterator[str]:
    if 0 < config.eval.temperature < 0.01:
        yield f"eval.temperature = {config.eval.temperature}: use 0.01 or more, or 0 for the role's own"
    if not config.eval.samples and (config.eval.votes or not config.eval.greedy):
        yield "eval.samples = 0, but eval.votes and eval.greedy = false are for sampled solutions: raise it"
    if not config.verifier.enabled and (config.eval.votes or config.sft.role == "verifier"):
        yield "verifier.enabled = false, but eval.votes or sft.role needs the verifier: enable it"


def _engine_conflicts(config: Config) -> Iterator[str]:
    options = config.engine.vllm
    reserved = RESERVED_VLLM_OPTIONS & options.keys()
    if reserved:
        yield f"engine.vllm.{min(reserved)} is set by the trainer: remove it, and see docs/config.md"
    speculation = options.get("speculative_config")
    if isinstance(speculation, dict) and "model" in speculation:
        yield "engine.vllm.speculative_config.model would lose its weights when the engine sleeps: use method ngram"
    if isinstance(speculation, dict) and speculation.get("rejection_sample_method") == "synthetic":
        yield (
            "engine.vllm.speculative_config.rejection_sample_method = 'synthetic' accepts drafts that the model "
            "would not have sampled: remove it; `tango-fast plan --measure` times speculation on random weights"
        )


def _algorithm_conflicts(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if 0 < algorithm.dual_clip <= 1 + (algorithm.clip_high or algorithm.clip):
        yield f"algorithm.dual_clip = {algorithm.dual_clip} is within the usual clip: raise it, or use 0 for none"
    if algorithm.overlong_tokens > config.generator.max_response_tokens:
        yield f"algorithm.overlong_tokens = {algorithm.overlong_tokens} exceeds generator.max_response_tokens: lower it"
    if algorithm.group_size < 2 and algorithm.estimator != "reinforce_pp":
        yield f"algorithm.group_size = 1 leaves {algorithm.estimator} no baseline: use 2 or more"
    if algorithm.mini_batches > algorithm.problems:
        yield (
            f"algorithm.mini_batches = {algorithm.mini_batches} exceeds algorithm.problems = "
            f"{algorithm.problems}: lower it"
        )
    if algorithm.alpha_schedule != "constant" and 0 < algorithm.alpha < algorithm.alpha_min:
        yield f"algorithm.alpha = {algorithm.alpha} is below algorithm.alpha_min = {algorithm.alpha_min}: raise it"
    if algorithm.alpha_schedule == "exp" and algorithm.alpha and not algorithm.alpha_min:
        yield "algorithm.alpha_min = 0 cannot be reached by the exp schedule: raise it, or use linear or cosine"
    if 0 < algorithm.importance_cap < 1:
        yield f"algorithm.importance_cap = {algorithm.importance_cap}: use 1 or more, or 0 for no importance weights"
    low, high = algorithm.keep_accuracy
    size = algorithm.group_size
    if not (0 <= low <= high <= 1 and any(low <= right / size <= high for right in range(size + 1))):
        yield f"algorithm.keep_accuracy = [{low}, {high}] would keep no group of {size}: widen it, within [0, 1]"


def _scorer_conflicts(config: Config) -> Iterator[str]:
    """Yield the settings that the reward model which `verifier.kind` selects cannot work with."""
    algorithm = config.algorithm
    kind = config.scorer
    name = config.verifier.kind
    if kind.head == "step" and not (config.verifier.frozen and config.verifier.step_separator):
        yield "a PRM is read after each step and never trained: set verifier.frozen = true, and a step_separator"
    if kind.is_reward_model and (config.generator.frozen or config.sft.role == "verifier"):
        yield f"verifier.kind = {name!r} learns only in generator steps: unfreeze the generator, and use `train`"
    if kind.is_reward_model and (algorithm.verify_share < 1 or algorithm.verify_by_alpha or algorithm.shuffle_labels):
        yield f"verifier.kind = {name!r} has no engine: remove verify_share, verify_by_alpha and shuffle_labels"
    if kind.copies_generator and config.verifier.frozen:
        yield "verifier.frozen = true leaves PRIME's model equal to its reference, so every reward 0: unfreeze it"
    if kind.copies_generator and (algorithm.group_size < 2 or algorithm.zero_advantage_share < 1):
        yield "PRIME leaves one out and whitens over the batch: use group_size 2 or more, and zero_advantage_share 1"


def _approximation_conflicts(config: Config) -> Iterator[str]:
    """Yield the conflicts of the options that give up exactness for speed."""
    algorithm = config.algorithm
    sharing = config.memory.sharing
    if (config.schedule.staleness or config.engine.fp8) and not algorithm.importance_cap:
        yield "algorithm.importance_cap = 0, but stale and FP8 samples need importance weights: use 1 or more"
    if config.schedule.async_staleness and config.schedule.steps_per_wake > 1:
        yield "schedule.steps_per_wake and async mode are two ways to sample ahead: use one, or overlap mode"
    if config.schedule.async_staleness and sharing not in ("auto", "all"):
        yield f"memory.sharing = {sharing!r}, but async mode samples while it trains: use 'all', or overlap mode"
    if config.schedule.mode == "serial" and sharing not in ("auto", "none"):
        yield f"memory.sharing = {sharing!r}, but serial mode runs one thing at a time: use 'none', or overlap mode"
    for key in ("verify_share", "zero_advantage_share"):
        if getattr(algorithm, key) < 1 and algorithm.estimator == "reinforce_pp":
            yield f"algorithm.{key} below 1 would bias reinforce_pp, which whitens over the batch: use grpo or rloo"
    if algorithm.reference_share < 1 and config.hooks.loss:
        yield "algorithm.reference_share below 1 would give your own loss no ref_logprobs on some steps: set it to 1"
    if algorithm.advantage and algorithm.zero_advantage_share < 1:
        yield "algorithm.zero_advantage_share needs the built-in advantages: set it to 1, or remove algorithm.advantage"


def _split_conflicts(config: Config) -> Iterator[str]:
    """Yield the settings that `schedule.split`, which gives each role half of the GPUs, cannot work with."""
    if config.schedule.split is not True:
        return
    if "verifier" not in config.sampled_roles:
        yield "schedule.split = true gives half the ranks to a generative verifier, and this run has none: use 'auto'"
    if config.schedule.mode == "serial" or config.schedule.async_staleness:
        yield f"schedule.split = true is a form of overlap mode, but the mode is {config.schedule.mode}: change one"
    if config.memory.sharing not in ("auto", "none"):
        yield f"memory.sharing = {config.memory.sharing!r}, but schedule.split gives each part its own GPUs: use 'none'"
