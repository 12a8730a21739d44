"""TRL's GRPOTrainer with tango_kernels' fused loss. Use `FusedGRPOTrainer` where you had `GRPOTrainer` (TRL 1.21).

TRL still runs the model, reads its logit scale and soft cap, computes the loss and logs the metrics. Only its kernel
for the LM head is replaced. That kernel takes four matmuls, because it computes the logits again for the backward pass.
`fused_loss` takes three, because it differentiates TRL's loss for each chunk of completions while their logits exist.

Shapes: a micro-batch has B completions, padded to T tokens. N of those tokens are not padding.
"""

import copy
from collections import defaultdict
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled
from trl import GRPOTrainer
from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE
from trl.trainer import utils as trl_utils

from tango_kernels import fused_loss, token_logprobs


class FusedGRPOTrainer(GRPOTrainer):
    """A GRPOTrainer whose loss is fused with the LM head.

    `chunk_rows` is the number of tokens whose logits exist at once. By default, they fit in the memory that TRL's
    kernel uses. The rest of a longer completion takes four matmuls, as in TRL, so raise it if memory allows.
    """

    chunk_rows: int | None = None
    _micro_batch: dict[str, Any] | None = None

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        with patch.object(self, "_micro_batch", inputs):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        """Run TRL's forward pass with our kernel in place of its own.

        The old and reference log-probs use it too, so that they are rounded as the policy's are. TRL's `_use_triton`
        only decides whether padding is dropped before the kernel, which we want on every device.
        """
        if is_deepspeed_zero3_enabled():
            raise ValueError("ZeRO-3 frees the head's weight before our backward pass reads it: use ZeRO-2 or FSDP")
        kernel = SimpleNamespace(apply=self._score_tokens)
        with patch.multiple(trl_utils, _ChunkedLogProbFunction=kernel, _use_triton=lambda _: True):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    @torch.compiler.disable
    def _score_tokens(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        temperature: float,
        tile_columns: int,
        softcap: float | None,
        logit_scale: float,
        _outputs: tuple[str, ...],
        support_ids: Tensor | None,
        _score_ids: None,
        vocab_size: int | None,
    ) -> tuple[Tensor | None, ...]:
        """Return the log-probs [N] and entropy [N], with the signature of TRL's `ChunkedLogProbFunction`."""
        if support_ids is not None:
            raise ValueError(
                "the fused loss cannot normalize over vLLM's truncated vocabulary: leave top_p, top_k and min_p at "
                "their defaults, or set vllm_importance_sampling_correction=False"
            )
        if vocab_size is not None:
            weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
        if not torch.is_autocast_enabled(hidden.device.type):
            weight = weight.to(hidden.dtype)
        # TRL holds a tile of logits and, for a trained 16-bit head, a 16-bit copy of the fp32 gradient.
        gradient_rows = weight.shape[1] if weight.requires_grad and weight.itemsize == 2 else 0
        chunk_rows = self.chunk_rows or TOKEN_CHUNK_SIZE * tile_columns // len(weight) + gradient_rows
        head: dict[str, Any] = {"bias": bias, "temperature": temperature, "logit_scale": logit_scale}
        head |= {"softcap": softcap, "chunk_rows": chunk_rows, "skip_ignored": False}

        inputs = self._micro_batch if torch.is_grad_enabled() else None
        if inputs is None or self.top_entropy_quantile < 1:  # A quantile needs every chunk before any gradient.
            return *token_logprobs(hidden, weight, tokens, **head), None, None, None, None

        gradient = hidden.new_zeros(2, len(tokens), dtype=torch.float32)

        def chunk_loss(logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
            scores = torch.stack([logprobs, entropy])
            batch_scores = torch.zeros_like(gradient)  # The other completions' scores do not affect this gradient.
            batch_scores[:, rows] = scores.detach()
            gradient[:, rows] = slopes = self._differentiate_loss(inputs, batch_scores)[:, rows].clone()
            return (scores * slopes).sum()

        lengths = inputs["completion_mask"].sum(1)
        loss, logprobs, entropy = fused_loss(hidden, weight, tokens, chunk_loss, lengths=lengths, **head)
        return *_AttachGradient.apply(loss, torch.stack([logprobs, entropy]), gradient), None, None, None, None

    def _differentiate_loss(self, inputs: dict[str, Any], scores: Tensor) -> Tensor:
        """Return the gradient of TRL's loss with respect to `scores` [2, N], the log-probs and entropy.

        The loss runs on a copy of the trainer that logs nothing. The copy must not communicate either, since ranks
        have different numbers of chunks.
        """
        mask = inputs["completion_mask"].bool()
        scores.requires_grad_()
        padded = mask.new_zeros(2, *mask.shape, dtype=scores.dtype).masked_scatter(mask, scores.to(mask.device))
        trainer: Any = copy.copy(self)
        trainer._get_per_token_logps_and_entropies = lambda *_, **__: (*padded, padded.new_zeros(()))
        trainer._metrics = defaultdict(lambda: defaultdict(list))
        trainer.accelerator = SimpleNamespace(
            **dict.fromkeys(["gather", "gather_for_metrics", "reduce"], lambda *_, **__: torch.zeros(2)),
            num_processes=self.accelerator.num_processes,
            device=self.accelerator.device,
            sync_gradients=False,
        )
        return torch.autograd.grad(trainer._compute_loss(self.model, inputs), scores)[0]


class _AttachGradient(torch.autograd.Function):
    """Passes the scores on to TRL's loss, and backpropagates through the fused loss in their place.

    That is correct only if the gradient that arrives is a multiple of the one that was fused, so backward checks it.
    """

    @staticmethod
    def forward(ctx: Any, _loss: Tensor, scores: Tensor, fused_gradient: Tensor) -> Tensor:
        ctx.save_for_backward(fused_gradient)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        actual, fused = gradient.double(), ctx.saved_tensors[0].double()
        scale = (actual * fused).sum() / fused.square().sum().clamp(min=torch.finfo(torch.float64).tiny)
        if (actual - scale * fused).norm() > 1e-4 * actual.norm():
            raise ValueError(
                "the loss cannot be fused, because its gradient for one completion depends on the others: make "
                "_compute_loss a sum over completions, or use GRPOTrainer"
            )
        return scale.float(), None, None
