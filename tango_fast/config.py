"""Every setting, with its default and its range. The defaults are the paper's recipe.

These are plain frozen dataclasses that pydantic validates in config_file.py, so the layers that only
compute (policy, engines, benchmarks) import without it. docs/config.md describes each key.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Role = Literal["generator", "verifier"]
Estimator = Literal["grpo", "rloo", "reinforce_pp"]
StepStyle = Literal["tags", "paragraphs"]
AlphaSchedule = Literal["exp", "linear", "cosine", "constant"]
ClassWeighting = Literal["sqrt_inverse", "inverse", "none"]

BUILTIN = "builtin:"  # prefix of the models, data and templates that need no download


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
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    attention: Literal["auto", "flash", "varlen", "sdpa"] = "auto"
    liger: bool = True
    max_skipped_steps: int = _ranged(3, ge=1)
    trace: bool = False


@dataclass(frozen=True)
class DataConfig(_Table):
    train: str = ""


@dataclass(frozen=True)
class RoleConfig(_Table):
    model: str = ""
    frozen: bool = False
    template: str = ""
    chat: bool = False
    max_prompt_tokens: int = _ranged(2048, ge=1)
    max_response_tokens: int = _ranged(2048, ge=1)
    temperature: float = _ranged(1.0, ge=0.01, le=2)  # the range that vLLM honours
    top_p: float = _ranged(1.0, gt=0, le=1)
    format_weight: float = _ranged(0.0, ge=0)
    lr: float = _ranged(1e-6, gt=0)
    beta1: float = _ranged(0.9, ge=0, lt=1)
    beta2: float = _ranged(0.999, ge=0, lt=1)
    weight_decay: float = _ranged(0.01, ge=0)
    grad_clip: float = _ranged(1.0, gt=0)
    micro_batch_tokens: int = _ranged(16384, ge=1)
    recompute_layers: int = _ranged(-1, ge=-1)
    cache_gib: float = _ranged(8.0, gt=0)


@dataclass(frozen=True)
class GeneratorConfig(RoleConfig):
    step_style: StepStyle = "tags"


@dataclass(frozen=True)
class VerifierConfig(RoleConfig):
    enabled: bool = True
    max_prompt_tokens: int = _ranged(4096, ge=1)
    max_response_tokens: int = _ranged(4096, ge=1)
    format_weight: float = _ranged(0.8, ge=0)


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
    loss_mean: Literal["token", "sequence"] = "token"
    epochs: int = _ranged(1, ge=1)
    mini_batches: int = _ranged(1, ge=1)
    importance_cap: float = _ranged(0.0, ge=0)
    shuffle_labels: bool = False


REINFORCE_PP_DEFAULTS = {"alpha": 0.5, "kl_kind": "mse", "entropy_coef": 0.0}


@dataclass(frozen=True)
class ScheduleConfig(_Table):
    mode: Literal["serial", "overlap"] = "overlap"
    generator_warmup: int = _ranged(0, ge=0)
    verifier_warmup: int = _ranged(40, ge=0)
    generator_steps: int = _ranged(3, ge=1)
    verifier_steps: int = _ranged(1, ge=1)


@dataclass(frozen=True)
class EngineConfig(_Table):
    kind: Literal["auto", "vllm", "torch"] = "auto"
    max_sequences: int = _ranged(256, ge=1)


@dataclass(frozen=True)
class GradingConfig(_Table):
    workers: int = _ranged(2, ge=1)
    timeout: float = _ranged(5.0, gt=0, le=3600)
    memory_gib: float = _ranged(2.0, ge=0.5)


@dataclass(frozen=True)
class Config(_Table):
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    generator: GeneratorConfig = GeneratorConfig()
    verifier: VerifierConfig = VerifierConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    engine: EngineConfig = EngineConfig()
    grading: GradingConfig = GradingConfig()

    @property
    def roles(self) -> dict[Role, RoleConfig]:
        """The roles that take part in the run."""
        if self.verifier.enabled:
            return {"generator": self.generator, "verifier": self.verifier}
        return {"generator": self.generator}
