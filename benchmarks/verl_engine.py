"""Runs an update with verl 0.9.1's own FSDP2 engine and `ppo_loss`, in this process and without Ray.

It makes the calls that verl's trainer makes: the old log-probs, the reference's log-probs, and then the training step.
verl is imported inside the functions, because it must be told its platform before its engine is imported.

It differs from a stock verl run in these ways, none of which should slow verl:
  - Its attention is the varlen kernel that ours uses, or on a CPU one SDPA call for each sequence.
  - Without flash-attn 2's cross-entropy, verl would loop over the tokens in Python. It gets a vectorized one.
  - Its reference stays on the device in the compute dtype, where verl would offload it to the host in fp32.
  - Its batches and advantages are prepared before the timing, and nothing passes through Ray.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.models.qwen2 import modeling_qwen2

from benchmarks.plain import SequenceAttention, compile_on_gpu, logprobs_from_logits
from benchmarks.update import ALPHA, FIXED_WEIGHTS, perturb_weights
from benchmarks.workload import GROUP_SIZE
from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.records import Group
from tango_fast.runtime.devices import Compute

_ATTENTION = "packed_sequences"
# verl's `use_liger` replaces these names in transformers' module, for every model in the process.
_PATCHED_BY_LIGER = ("apply_rotary_pos_emb", "Qwen2RMSNorm", "Qwen2MLP")


@dataclass(frozen=True)
class VerlSettings:
    """The options of verl that affect the update's speed, with the defaults of its trainer's config."""

    enable_gradient_checkpointing: bool = True
    bypass_mode: bool = False  # This takes the sampler's log-probs as the old ones, and so skips a forward pass.
    fused_kernels: str | None = None  # This is the backend of `use_fused_kernels`.
    use_liger: bool = False
    use_torch_compile: bool = True  # verl compiles only the entropy.
    entropy_from_logits_with_chunking: bool = False
    fused_adamw: bool = False
    reshard_after_forward: bool = True
    forward_prefetch: bool = False
    use_no_sync_for_gradient_accumulation: bool = False
    log_prob_budget_factor: int = 1  # The passes without gradients get micro-batches this many times as large.


class PackedAttention:
    """An attention function for transformers, which finds the sequences in verl's packed row from their positions."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._positions: Tensor | None = None
        self._attend: SequenceAttention

    def __call__(
        self, block: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, position_ids: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        if position_ids is not self._positions:  # Reading the positions waits for the device, so only one layer does.
            starts = np.flatnonzero(position_ids[0].cpu().numpy() == 0)
            self._attend = SequenceAttention(np.diff(starts, append=q.shape[2]).tolist(), self._compute)
            self._positions = position_ids
        q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
        return self._attend(block.layer_idx, q, k, v, scaling, None)[None], None


def _use_cpu_platform() -> None:
    """Make verl run on a CPU with gloo, through its hook for other hardware."""
    from verl.plugin.platform.platform_cuda import PlatformCUDA
    from verl.plugin.platform.platform_manager import set_platform

    class PlatformCPU(PlatformCUDA):
        device_name = "cpu"
        device_module = SimpleNamespace(
            is_available=lambda: False,
            current_device=lambda: "cpu",
            empty_cache=lambda: None,
            memory_allocated=lambda: 0,
            memory_reserved=lambda: 0,
            mem_get_info=lambda: (0, 0),
        )

        def is_available(self) -> bool:
            return True

        def current_device(self) -> str:
            return "cpu"

        def communication_backend_name(self) -> str:
            return "gloo"

    set_platform(PlatformCPU())


@cache
def _set_up_verl(compute: Compute) -> None:
    """Choose verl's platform, and make the changes that the module's docstring lists. On a GPU, verl detects CUDA."""
    warnings.filterwarnings("ignore", r"\w+ engine is not available")  # These are verl's other engines.
    if compute.device.type == "cpu":
        _use_cpu_platform()
    from verl.models.transformers import monkey_patch
    from verl.utils import torch_functional
    from verl.workers.engine.fsdp import transformer_impl

    AttentionInterface.register(_ATTENTION, PackedAttention(compute))
    torch_functional.logprobs_from_logits_v2 = compile_on_gpu(logprobs_from_logits, compute.device)
    transformer_impl.CPUOffloadPolicy = lambda pin_memory: None
    monkey_patch.is_trl_available = lambda: False  # verl would patch a value head that our version of TRL lacks.


def _build_engine(folder: Path, settings: VerlSettings, compute: Compute, *, forward_only: bool) -> Any:
    """Return verl's engine for the actor, or with `forward_only` for the reference."""
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    dtype = "bf16" if compute.dtype == torch.bfloat16 else "fp32"
    model_config = HFModelConfig(
        path=str(folder),
        load_tokenizer=False,
        override_config={"attn_implementation": _ATTENTION},
        use_remove_padding=True,
        enable_gradient_checkpointing=settings.enable_gradient_checkpointing,
        use_liger=settings.use_liger,
        use_fused_kernels=settings.fused_kernels is not None,
        fused_kernel_options={"impl_backend": settings.fused_kernels},
    )
    model_config.model_type = "language_model"
    engine_config = FSDPEngineConfig(
        strategy="fsdp2",
        forward_only=forward_only,
        model_dtype=dtype if forward_only else "fp32",
        mixed_precision={"param_dtype": dtype},
        use_torch_compile=settings.use_torch_compile,
        entropy_from_logits_with_chunking=settings.entropy_from_logits_with_chunking,
        reshard_after_forward=settings.reshard_after_forward,
        forward_prefetch=settings.forward_prefetch,
        use_no_sync_for_gradient_accumulation=settings.use_no_sync_for_gradient_accumulation,
    )
    optimizer_config = FSDPOptimizerConfig(
        lr=FIXED_WEIGHTS.lr,
        clip_grad=FIXED_WEIGHTS.grad_clip,
        override_optimizer_config={"fused": True} if settings.fused_adamw else None,
    )
    engine = FSDPEngineWithLMHead(model_config, engine_config, optimizer_config, CheckpointConfig())
    # verl installs its fused kernels in the model's class. They are moved to this model, so that no other gets them.
    model_class = modeling_qwen2.Qwen2ForCausalLM
    with patch.object(model_class, "forward", model_class.forward), redirect_stdout(io.StringIO()):
        engine._build_model_optimizer()  # This is `initialize` without the checkpoint manager, which needs a tokenizer.
        engine.module.forward = MethodType(model_class.forward, engine.module)
    return engine


def pad_batch(groups: Sequence[Group]) -> dict[str, Tensor]:
    """Return the groups in verl's layout, with prompts padded on the left and responses on the right."""
    params = advantage_params(groups, AlgorithmConfig().estimator)
    samples = [(group.prompt, response) for group in groups for response in group.responses]
    prompt_width = max(len(prompt) for prompt, _ in samples)
    response_width = max(len(response) for _, response in samples)
    ids = torch.zeros(len(samples), prompt_width + response_width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    advantages = torch.zeros(len(samples), response_width)
    for row, (prompt, response) in enumerate(samples):
        columns = slice(prompt_width - len(prompt), prompt_width + len(response))
        ids[row, columns] = torch.from_numpy(np.append(prompt, response.completion.tokens))
        mask[row, columns] = 1
        advantages[row, : len(response)] = token_advantages([response], params, ALPHA, advantages.device, "torch")
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "prompts": ids[:, :prompt_width],
        "responses": ids[:, prompt_width:],
        "response_mask": mask[:, prompt_width:],
        "advantages": advantages,
    }


class VerlTrainer:
    """verl's actor and reference, with the recipe's loss. `open_verl` makes one."""

    def __init__(self, folder: Path, settings: VerlSettings, compute: Compute) -> None:
        from verl.workers.config import ActorConfig
        from verl.workers.utils.losses import ppo_loss

        self._settings = settings
        self._actor = _build_engine(folder, settings, compute, forward_only=False)
        self._reference = _build_engine(folder, settings, compute, forward_only=True)
        self.model = self._actor.module
        self.optimizer = self._actor.optimizer
        perturb_weights(self.model)
        algorithm = AlgorithmConfig()
        actor_config = ActorConfig(
            strategy="fsdp2",
            rollout_n=GROUP_SIZE,
            use_dynamic_bsz=True,
            use_kl_loss=True,
            kl_loss_coef=algorithm.kl_coef,
            entropy_coeff=algorithm.entropy_coef,
        )
        self._loss = partial(ppo_loss, actor_config)

    def prepare(self, groups: Sequence[Group]) -> Any:
        """Return the groups as the TensorDict that verl's engine takes. It stays on the host, as in verl's workers."""
        from tensordict import TensorDict
        from verl.utils.tensordict_utils import assign_non_tensor
        from verl.workers.utils.padding import left_right_2_no_padding

        tensors = pad_batch(groups)
        count = len(tensors["input_ids"])
        batch = left_right_2_no_padding(TensorDict(tensors, batch_size=[count]))
        fused = self._settings.fused_kernels is not None
        assign_non_tensor(batch, temperature=1.0, global_batch_size=count, use_fused_kernels=fused)
        if self._settings.bypass_mode:  # These stand for a sampler whose log-probs are exactly the actor's.
            batch["old_log_probs"] = self._logprobs(self._actor, batch, budget=0, entropy=False)
        return batch

    def update(self, batch: Any, budget: int) -> None:
        """Take one optimizer step on a prepared batch, in micro-batches of `budget` tokens."""
        batch = batch.copy()
        log_prob_budget = budget * self._settings.log_prob_budget_factor
        if not self._settings.bypass_mode:  # verl's trainer always asks this pass for the entropy too.
            batch["old_log_probs"] = self._logprobs(self._actor, batch, log_prob_budget, entropy=True)
        batch["ref_log_prob"] = self._logprobs(self._reference, batch, log_prob_budget, entropy=False)
        with self._actor.train_mode():
            self._actor.train_batch(_for_pass(batch, budget, entropy=True), self._loss)

    @staticmethod
    def _logprobs(engine: Any, batch: Any, budget: int, *, entropy: bool) -> Tensor:
        from verl.workers.utils.padding import no_padding_2_padding

        with engine.eval_mode():
            output = engine.infer_batch(_for_pass(batch, budget, entropy=entropy))
        return no_padding_2_padding(output["model_output"]["log_probs"].values().cpu(), batch)


def _for_pass(batch: Any, budget: int, *, entropy: bool) -> Any:
    """Return the batch with the settings of one pass. verl refuses a budget below the longest sequence's length."""
    from verl.utils.tensordict_utils import assign_non_tensor

    longest = int(batch["attention_mask"].sum(1).max())
    batch = batch.copy()
    assign_non_tensor(
        batch, use_dynamic_bsz=True, max_token_len_per_gpu=max(budget, longest), calculate_entropy=entropy
    )
    return batch


@contextmanager
def open_verl(folder: Path, settings: VerlSettings, compute: Compute) -> Iterator[VerlTrainer]:
    """Yield verl's trainer for the Qwen2 model in the folder, and afterwards undo Liger's changes to transformers."""
    _set_up_verl(compute)
    with ExitStack() as stack:
        for name in _PATCHED_BY_LIGER:
            stack.enter_context(patch.object(modeling_qwen2, name, getattr(modeling_qwen2, name)))
        yield VerlTrainer(folder, settings, compute)
