"""The families that can be packed, and all that the trainer must know of each. A new family starts here."""

from typing import NamedTuple


class Architecture(NamedTuple):
    heads: tuple[int, int]  # of a real model, for `doctor`: query heads, and key heads
    qk_norm: bool = False  # whether queries and keys are normed, which saves more activations
    norms: int = 2  # of the hidden state, in a layer
    liger: bool = True  # whether its norms and attention block are Llama's, which model/liger.py replaces


# By transformers' model_type.
ARCHITECTURES = {
    "llama": Architecture((32, 8)),
    "qwen2": Architecture((28, 4)),
    "qwen3": Architecture((16, 8), qk_norm=True),
    "mistral": Architecture((32, 8)),
    "gemma3_text": Architecture((4, 1), qk_norm=True, norms=4, liger=False),
    "olmo3": Architecture((32, 32), qk_norm=True, liger=False),
    "smollm3": Architecture((16, 4), liger=False),
}
# A setting that marks a model which cannot be packed, and why.
OBSTACLES = {
    "vision_config": "it also reads images; save its text model alone",
    "is_encoder_decoder": "it has an encoder",
    "use_bidirectional_attention": "its attention is not causal, so a prefix cannot be shared",
    "final_logit_softcapping": "it caps its logits, which the fused head does not",
    "attn_logit_softcapping": "it caps its attention scores, which the packed attention does not",
    "num_experts": "its experts' routing and loss are not supported",
    "num_local_experts": "its experts' routing and loss are not supported",
    "state_size": "a recurrent state would run on from one packed sequence into the next",
    "linear_conv_kernel_dim": "a recurrent state would run on from one packed sequence into the next",
    "quantization_config": "it is quantised; use its full-precision weights",
}
