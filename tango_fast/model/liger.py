"""Liger's RMSNorm, SwiGLU and RoPE kernels, installed in one model's modules without patching any class."""

from functools import partial
from typing import Any

from liger_kernel.ops import LigerRMSNormFunction, LigerRopeFunction, LigerSiLUMulFunction
from torch import Tensor


def _sliding_window(block: Any) -> int | None:
    """Return an attention block's window. Mistral sets one in its config, and other families set it per layer."""
    return getattr(block.config if block.config.model_type == "mistral" else block, "sliding_window", None)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    # The last arguments select an offset of 0, Llama's casting, and a backward pass that does not work in place.
    return LigerRMSNormFunction.apply(x, norm.weight, norm.variance_epsilon, 0.0, "llama", False)


def _swiglu(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def _rotary_attention(
    block: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, attend: Any, **_: object
) -> tuple[Tensor, None]:
    """Run a transformers attention block with Liger's RoPE and the caller's `attend` function."""
    projections = block.q_proj, block.k_proj, block.v_proj
    q, k, v = (project(hidden_states).unflatten(-1, (-1, block.head_dim)) for project in projections)  # [1, T, h, d]
    if hasattr(block, "q_norm"):  # Qwen3 normalises its queries and keys.
        q = block.q_norm(q)
        k = block.k_norm(k)
    q, k = LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), *position_embeddings)
    out = attend(
        block.layer_idx,
        q.squeeze(0).transpose(0, 1),
        k.squeeze(0).transpose(0, 1),
        v.squeeze(0),
        block.scaling,
        _sliding_window(block),
    )
    return block.o_proj(out.flatten(1)[None]), None


def use_liger(decoder: Any) -> None:
    """Replace the forward methods of the decoder's norms, attention blocks and SiLU MLPs with Liger's kernels."""
    for name, module in decoder.named_modules():
        if name.endswith("norm"):
            module.forward = partial(_rms_norm, module)
        elif name.endswith(".self_attn"):
            module.forward = partial(_rotary_attention, module)
        elif name.endswith(".mlp") and decoder.config.hidden_act == "silu":
            module.forward = partial(_swiglu, module)
