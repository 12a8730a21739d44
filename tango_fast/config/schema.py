"""Every setting, with its default and its range. The defaults are the paper's recipe.

The tables are plain frozen dataclasses. pydantic is imported only to validate them, so engine and grader processes
start without it. docs/config.md describes each key.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from tango_fast.config.hooks import Hooks
from tango_fast.config.scorer_kinds import OUTCOME_ONLY, SCORER_KINDS, HeadKind, ScorerKind
from tango_fast.errors import InputError

Role = Literal["generator", "verifier"]
ROLES: tuple[Role, ...] = ("generator", "verifier")
Estimator = Literal["grpo", "rloo", "reinforce_pp"]
StepStyle = str  # It is one of STEP_STYLES, or the name of the user's function.
AlphaSchedule = Literal["exp", "linear", "cosine", "constant"]
ClassWeighting = Literal["sqrt_inverse", "inverse", "none"]
Sharing = Literal["auto", "none", "verifier", "engines", "all"]
Offload = Literal["auto", "none", "idle_role", "optimizer"]
Check = Literal["", "math", "truth", "literal", "table"]  # How an answer is graded; "" follows `grading`.
PaperRow = Literal[
    "none",
    "sft",
    "grpo",
    "rloo",
    "reinforce_pp",
    "prime",
    "grpo_tango",
    "rloo_tango",
    "reinforce_pp_tango",
    "grpo_tango_300",
]
if TYPE_CHECKING:
    ScorerName = str
else:
    ScorerName = Literal[*SCORER_KINDS]
Settings = Mapping[str, object]  # Config values by dotted key, such as {"run.steps": 4}.
VERSION = "0.6.0"
BUILTIN = "builtin:"  # This prefix marks the models, data and templates that need no download.
# This matches the end of a path that leads to one of a run's checkpoints, or to something inside it.
CHECKPOINT_PATH = re.compile(r"(?<![^/])checkpoints/+step-(?P<step>\d{1,18})(?:/+(?P<inside>.*))?$")


class Command(StrEnum):
    """The commands that have a run folder. `run.json` records which one wrote it."""

    TRAIN = "train"
    SFT = "sft"
    DISTILL = "distill"


def as_tuple(sources: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return a setting that takes one string or several as a tuple. An empty string gives an empty tuple."""
    return tuple(filter(None, [sources])) if isinstance(sources, str) else sources


def _ranged(default: Any, **limits: float) -> Any:
    return field(default=default, metadata=limits)


class _Table:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class RunConfig(_Table):
    dir: str = "runs/tango"
    steps: int = _ranged(440, ge=1)
    seed: int = _ranged(0, ge=0)
    processes: int = _ranged(0, ge=0)
    threads: int = _ranged(0, ge=0)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    attention: Literal["auto", "flash", "varlen", "sdpa"] = "auto"
    liger: bool = True
    max_skipped_steps: int = _ranged(3, ge=1)
    trace: bool = False
    profile_step: int = _ranged(0, ge=0)
    timeout: float = _ranged(300.0, ge=1, le=86400)
    allow_lr_change: bool = False
    allow_changes: bool = False
    date: str = ""  # Chat templates receive this date. A run defaults to the day on which it began.
    branch_from: str = ""

    @property
    def branch_step(self) -> int:
        """The step of the checkpoint that `branch_from` names, or 0 if it names none."""
        match = CHECKPOINT_PATH.search(self.branch_from)
        return int(match["step"]) if match and not match["inside"] else 0


@dataclass(frozen=True)
class DataConfig(_Table):
    train: str | tuple[str, ...] = ""
    held_out: str | tuple[str, ...] = ""
    question: str = ""
    answer: str = ""
    where: str = ""
    keep_context: bool = False
    weights: tuple[float, ...] = ()
    shuffle: bool = True
    limit: int = _ranged(0, ge=0)


@dataclass(frozen=True)
class CheckpointConfig(_Table):
    every: int | Literal["auto"] = "auto"
    keep: int = _ranged(2, ge=1)
    snapshots: int = _ranged(0, ge=0)
    best: str = ""

    def may_save_before(self, last_step: int) -> bool:
        """Return whether a checkpoint may be written before the run's last step."""
        return self.every == "auto" or 0 < self.every < last_step


AUTO_CHECKPOINT_SECONDS = 900.0


@dataclass(frozen=True)
class RoleConfig(_Table):
    model: str = ""
    trust_remote_code: bool = False
    frozen: bool = False
    template: str = ""
    chat: bool = False
    max_prompt_tokens: int = _ranged(2048, ge=1)
    max_response_tokens: int = _ranged(2048, ge=1)
    temperature: float = _ranged(1.0, ge=0.01, le=2)  # This is the range that vLLM honours.
    top_p: float = _ranged(1.0, gt=0, le=1)
    format_weight: float = _ranged(0.0, ge=0)
    lr: float = _ranged(1e-6, gt=0)
    beta1: float = _ranged(0.9, ge=0, lt=1)
    beta2: float = _ranged(0.999, ge=0, lt=1)
    weight_decay: float = _ranged(0.01, ge=0)
    grad_clip: float = _ranged(1.0, gt=0)
    lora_rank: int = _ranged(0, ge=0)
    lora_alpha: float = _ranged(32.0, gt=0)
    # At their defaults, these three are left to the planner.
    micro_batch_tokens: int = _ranged(0, ge=0)
    recompute_layers: int = _ranged(-1, ge=-1)
    cache_gib: float = _ranged(0.0, ge=0)
    mean_response_tokens: int = _ranged(0, ge=0)  # Only the planner reads this, to predict time.
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    lr_warmup: int = _ranged(0, ge=0)
    system_prompt: str = ""
    chat_arguments: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def max_length(self) -> int:
        return self.max_prompt_tokens + self.max_response_tokens

    @property
    def passes_to_train(self) -> int:
        """The cost of a forward and a backward pass, in forward passes. LoRA needs no gradient for the weights."""
        return 2 if self.lora_rank else 3


@dataclass(frozen=True)
class GeneratorConfig(RoleConfig):
    step_style: StepStyle = "tags"


@dataclass(frozen=True)
class VerifierConfig(RoleConfig):
    enabled: bool = True
    max_prompt_tokens: int = _ranged(4096, ge=1)
    max_response_tokens: int = _ranged(4096, ge=1)
    format_weight: float = _ranged(0.8, ge=0)
    kind: ScorerName = "generative"
    verdict: str = ""
    reward: str = ""
    # At "auto", these two take their values from the algorithm's table.
    group_size: int | Literal["auto"] = "auto"
    kl_coef: float | Literal["auto"] = "auto"
    step_separator: str = "\n"  # Only a PRM reads this.
    beta: float = _ranged(0.05, gt=0)  # Only PRIME reads this.
    reference: str = ""  # This is the reference model of a trained PRIME model.


@dataclass(frozen=True)
class AlgorithmConfig(_Table):
    estimator: Estimator = "grpo"
    problems: int = _ranged(256, ge=1)
    group_size: int = _ranged(5, ge=1)
    verifications: int = _ranged(1, ge=1)
    alpha: float = _ranged(0.1, ge=0, le=1)
    alpha_min: float = _ranged(0.001, ge=0, le=1)
    alpha_schedule: AlphaSchedule = "exp"
    class_weights: ClassWeighting = "sqrt_inverse"
    class_decay: float = _ranged(0.8, ge=0, lt=1)
    clip: float = _ranged(0.2, gt=0, lt=1)
    kl_kind: Literal["low_var_kl", "mse", "kl", "abs"] = "low_var_kl"
    kl_coef: float = _ranged(0.001, ge=0)
    entropy_coef: float = _ranged(0.001, ge=0)
    loss_mean: Literal["token", "sequence", "constant"] = "token"
    epochs: int = _ranged(1, ge=1)
    mini_batches: int = _ranged(1, ge=1)
    importance_cap: float = _ranged(0.0, ge=0)
    verify_share: float = _ranged(1.0, gt=0, le=1)
    zero_advantage_share: float = _ranged(1.0, gt=0, le=1)
    reference_share: float = _ranged(1.0, gt=0, le=1)
    vocab_share: float = _ranged(1.0, gt=0, le=1)
    shuffle_labels: bool = False
    verify_by_alpha: bool = False
    keep_accuracy: tuple[float, float] = (0.0, 1.0)
    max_batches: int = _ranged(10, ge=1)  # A step may sample this many batches to fill a filtered one.
    loss: str = "ppo"  # It is one of LOSSES, or the name of the user's function.
    advantage: str = ""
    clip_high: float = _ranged(0.0, ge=0)
    dual_clip: float = _ranged(0.0, ge=0)
    divide_by_std: bool = True
    overlong_tokens: int = _ranged(0, ge=0)
    overlong_penalty: float = _ranged(1.0, ge=0)
    mask_truncated: bool = False

    @property
    def filters_groups(self) -> bool:
        """Whether groups are dropped by their accuracy, as in DAPO's dynamic sampling."""
        return tuple(self.keep_accuracy) != (0.0, 1.0)

    def skipped_head_passes(self, role: RoleConfig) -> float:
        """Return how many of the head's matmuls `vocab_share` saves for each token, over all epochs."""
        return self.epochs * (role.passes_to_train - 1) * (1 - self.vocab_share)


REINFORCE_PP_DEFAULTS = {"alpha": 0.5, "kl_kind": "mse", "entropy_coef": 0.0}
OFF_POLICY_CAP = 2.0  # This is the default importance_cap where the sampler is stale or quantised.


@dataclass(frozen=True)
class ScheduleConfig(_Table):
    mode: Literal["serial", "overlap", "async"] = "overlap"
    max_staleness: int = _ranged(1, ge=0, le=16)
    generator_warmup: int = _ranged(0, ge=0)
    verifier_warmup: int = _ranged(40, ge=0)
    generator_steps: int = _ranged(3, ge=1)
    verifier_steps: int = _ranged(1, ge=1)
    steps_per_wake: int = _ranged(1, ge=1, le=64)
    split: Literal["auto", True, False] = "auto"

    @property
    def async_staleness(self) -> int:
        """The staleness that async mode allows, or 0 in another mode. Above 0, engines sample during an update."""
        return self.max_staleness if self.mode == "async" else 0

    @property
    def staleness(self) -> int:
        """The most updates by which a sample's weights may lag behind the trainer's."""
        return self.async_staleness or self.steps_per_wake - 1


@dataclass(frozen=True)
class MemoryConfig(_Table):
    gpu_gib: float = _ranged(0.0, ge=0)
    host_gib: float = _ranged(0.0, ge=0)
    sharing: Sharing = "auto"
    offload: Offload = "auto"
    shard_ranks: int = _ranged(0, ge=0)
    network_gbit: float = _ranged(0.0, ge=0)


@dataclass(frozen=True)
class EngineConfig(_Table):
    kind: Literal["auto", "vllm", "torch"] = "auto"
    max_sequences: int = _ranged(0, ge=0)
    tensor_parallel: int = _ranged(0, ge=0)
    fp8: bool = False
    vllm: dict[str, Any] = field(default_factory=dict)
    speculation: Literal["auto", True, False] = "auto"


# The trainer depends on these arguments of vLLM, or has its own key for them.
RESERVED_VLLM_OPTIONS = {
    *("model", "dtype", "quantization", "load_format", "skip_tokenizer_init", "trust_remote_code", "enable_lora"),
    *("generation_config", "override_generation_config", "logprobs_mode", "weight_transfer_config"),
    *("max_model_len", "max_num_seqs", "kv_cache_memory_bytes", "enable_sleep_mode", "worker_extension_cls"),
    *("distributed_executor_backend", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
}


@dataclass(frozen=True)
class GradingConfig(_Table):
    reward: str = ""
    workers: int = _ranged(2, ge=1)
    timeout: float = _ranged(5.0, gt=0, le=3600)
    memory_gib: float = _ranged(2.0, ge=0.5)
    tolerance: float = _ranged(0.0, ge=0, lt=1)


@dataclass(frozen=True)
class SftConfig(_Table):
    role: Role = "generator"
    batch: int = _ranged(64, ge=1)
    warmup: float = _ranged(0.1, ge=0, le=1)


@dataclass(frozen=True)
class DistillConfig(_Table):
    keep: Literal["all", "well_formed", "right"] = "all"
    role: Role = "generator"
    endpoint: str = ""
    concurrency: int = _ranged(16, ge=1, le=1024)
    retries: int = _ranged(6, ge=0)


@dataclass(frozen=True)
class EvalConfig(_Table):
    benchmarks: str | tuple[str, ...] = ""
    every: int = _ranged(0, ge=0)
    greedy: bool = True
    samples: int = _ranged(0, ge=0)
    votes: int = _ranged(0, ge=0)
    limit: int = _ranged(0, ge=0)
    paper_row: PaperRow = "none"
    temperature: float = _ranged(0.0, ge=0, le=2)
    step_labels: str = ""


@dataclass(frozen=True)
class LogConfig(_Table):
    samples: int = _ranged(4, ge=0)
    tensorboard: bool = False
    wandb: str = ""


# The arguments of vLLM whose names match this may hold a secret.
_SECRET = re.compile(r"(?i)(^|_)(token|key|secret|password|credentials?)$|extra_config$")
# PRIME's reward model takes these settings from the generator.
SHARED_WITH_PRIME: tuple[str, ...] = ("trust_remote_code", "template", "chat", "system_prompt", "chat_arguments")
SHARED_WITH_PRIME += ("max_prompt_tokens", "max_response_tokens")


def _redact(options: Settings) -> dict[str, object]:
    inner = {key: _redact(value) if isinstance(value, dict) else value for key, value in options.items()}
    return {key: "***" if _SECRET.search(key) else value for key, value in inner.items()}


@dataclass(frozen=True)
class Config(_Table):
    """A complete configuration, with one attribute for each table."""

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    generator: GeneratorConfig = GeneratorConfig()
    verifier: VerifierConfig = VerifierConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    memory: MemoryConfig = MemoryConfig()
    engine: EngineConfig = EngineConfig()
    grading: GradingConfig = GradingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    sft: SftConfig = SftConfig()
    distill: DistillConfig = DistillConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @property
    def roles(self) -> dict[Role, RoleConfig]:
        """The settings of each role that takes part in the run."""
        if not self.verifier.enabled:
            return {"generator": self.generator}
        if not self.scorer.copies_generator:
            return {"generator": self.generator, "verifier": self.verifier}
        shared = {key: getattr(self.generator, key) for key in SHARED_WITH_PRIME}
        shared["model"] = self.verifier.model if self.verifier.reference else self.generator.model
        return {"generator": self.generator, "verifier": replace(self.verifier, **shared)}

    @property
    def scorer(self) -> ScorerKind:
        """The kind of scorer that rewards the generator."""
        return SCORER_KINDS[self.verifier.kind] if self.verifier.enabled else OUTCOME_ONLY

    @property
    def hooks(self) -> Hooks:
        """The hooks, with the names of the user's functions that this config gives."""
        values = ((hook, attrgetter(hook.key)(self)) for hook in Hooks())
        hooks = Hooks(*(hook if value in hook.builtins else replace(hook, name=value) for hook, value in values))
        hooks = hooks if self.trains_verifier_by_rl else hooks.for_inference()
        return hooks if self.scorer.generative else replace(hooks, verdict=Hooks.verdict)

    @property
    def trains_verifier_by_rl(self) -> bool:
        """Whether some of the run's steps train a generative verifier."""
        return self.scorer.generative and not self.verifier.frozen

    def algorithm_of(self, role: Role) -> AlgorithmConfig:
        """Return the algorithm of the role's updates. A generative verifier may have its own group size and KL term."""
        if role == "generator" or not self.scorer.generative:
            return self.algorithm
        own = {key: getattr(self.verifier, key) for key in ("group_size", "kl_coef")}
        return replace(self.algorithm, **{key: value for key, value in own.items() if value != "auto"})

    @property
    def sampled_roles(self) -> tuple[Role, ...]:
        """The roles that have a rollout engine."""
        return ROLES if self.scorer.generative else ("generator",)

    @property
    def learns_from_labels(self) -> bool:
        """Whether training depends on which solutions are right, and not only on their rewards."""
        return self.algorithm.filters_groups or (self.verifier.enabled and not self.verifier.frozen)

    def head_of(self, role: Role) -> HeadKind | None:
        """Return the kind of head that the role's model ends in."""
        return self.scorer.head if role == "verifier" else "lm"

    def holds_reference(self, role: Role) -> bool:
        """Return whether the role keeps a frozen reference model, for the KL term or for PRIME's rewards."""
        if self.scorer.copies_generator:
            return role == "verifier"
        return self.algorithm_of(role).kl_coef > 0 and role in self.sampled_roles

    @property
    def has_kl_term(self) -> bool:
        """Whether the loss of any role has a KL term."""
        return any(self.algorithm_of(role).kl_coef for role in self.sampled_roles)

    @property
    def approximations(self) -> list[str]:
        """Descriptions of the settings that give up the paper's exact update for speed or memory."""
        verified = self.algorithm.verify_share
        kept = self.algorithm.zero_advantage_share
        referenced = self.algorithm.reference_share
        steps = self.schedule.steps_per_wake
        is_in_use = {
            f"staleness up to {self.schedule.async_staleness}": self.schedule.async_staleness,
            f"{steps} steps per rollout phase, so staleness up to {steps - 1}": steps > 1,
            "verifying fewer steps as α decays": self.algorithm.verify_by_alpha,
            f"verifying {verified:g} of groups": verified < 1,
            f"keeping {kept:g} of zero-advantage groups": kept < 1,
            f"the KL term on {referenced:g} of steps": referenced < 1,
            f"the head's backward pass on {self.algorithm.vocab_share:g} of the vocabulary": (
                self.algorithm.vocab_share < 1
            ),
            "FP8 rollouts": self.engine.fp8,
            f"vLLM options {self.without_secrets().engine.vllm}": self.engine.vllm,
            **{f"LoRA for the {role}": settings.lora_rank for role, settings in self.roles.items()},
        }
        return [description for description, used in is_in_use.items() if used]

    def without_secrets(self) -> "Config":
        """Return a copy that is safe to store or print, with tokens and passwords replaced by asterisks."""
        # With an @ after a ?, either may be part of a secret, so all that follows the scheme is hidden.
        endpoint = re.sub(r"(?:^(?!\w+://)|(?<=://))(?:.*\?.*@.*|.*(?=@))|(?<=\?).*", "***", self.distill.endpoint)
        return self.with_overrides({"engine.vllm": _redact(self.engine.vllm), "distill.endpoint": endpoint})

    def with_default_importance_cap(self) -> "Config":
        """Return a copy that uses importance weights, as samples that are not from the trainer's weights need."""
        return self.with_overrides({"algorithm.importance_cap": self.algorithm.importance_cap or OFF_POLICY_CAP})

    def with_overrides(self, values: Settings) -> "Config":
        """Return a copy with these dotted keys set.

        Each value's type and range are validated. Conflicts between settings are checked only by `build_config`.
        """
        tables = asdict(self)
        for key, value in values.items():
            table, name = key.split(".")
            tables[table][name] = value
        return validate_tables(tables)


def validate_tables(tables: Mapping[str, object]) -> Config:
    """Build a Config from nested dicts, or raise an InputError that names the first invalid key."""
    from pydantic import ValidationError

    try:  # Strict JSON mode accepts 1 for a float, but not true or "1" for a number.
        return _config_adapter().validate_json(json.dumps(tables, default=str), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        # A key that takes several types fails once for each of them.
        errors_of_key = (other for other in error.errors() if other["loc"][:2] == first["loc"][:2])
        rules = (other["msg"].replace("Input", "it") for other in errors_of_key)
        raise InputError(f"{key} = {first['input']!r}: {', or '.join(dict.fromkeys(rules))}") from None


@cache
def _config_adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Config)
