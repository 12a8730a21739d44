"""The released recipe's update, written plainly. It is the rival in benchmarks.update and benchmarks.cycle.

It makes an old-log-prob pass and a reference pass, repeats every prompt and materializes all the logits, but does not
pad. It gets the same sharded model, layer kernels, attention kernel and optimizer as ours, and shares none of our
packing, masks or loss.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.model.attention import varlen_kernel
from tango_fast.records import Group, Response, Tokens
from tango_fast.runtime.devices import Compute, upload
from tango_fast.trainer.policy import Policy
from tango_kernels import policy_loss, token_logprobs

Sample = tuple[Tokens, Response]  # This is a prompt and one of its responses.


class MicroBatch:
    """Complete sequences, each with its own copy of the prompt, concatenated into one row on the device."""

    def __init__(self, samples: Sequence[Sample], compute: Compute) -> None:
        def upload_joined(parts: Sequence[np.ndarray]) -> Tensor:
            return upload(np.concatenate(parts).astype(np.int64), compute.device)

        sequences = [np.append(prompt, response.completion.tokens) for prompt, response in samples]
        self.responses = [response for _, response in samples]
        self._compute = compute
        self._starts = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        self._device_starts = upload(self._starts, compute.device)
        self._longest = max(map(len, sequences))
        self.tokens = upload_joined(sequences)
        self.positions = upload_joined([np.arange(len(ids)) for ids in sequences])
        ends = zip(self._starts[1:], self.responses, strict=True)
        # These are the positions whose next token belongs to a response.
        self.rows = upload_joined([np.arange(end - len(response) - 1, end - 1) for end, response in ends])
        self.next_tokens = self.tokens.roll(-1)
        self.old_logprobs: Tensor | None = None
        self.ref_logprobs: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: None) -> Tensor:
        """Compute causal attention within each sequence."""
        if self._compute.attention != "sdpa":
            layout = self._device_starts, self._device_starts, self._longest, self._longest
            return varlen_kernel(self._compute.attention)(q, k, v, *layout, scale=scale, window_size=(-1, 0))
        lengths = [int(end - start) for start, end in pairwise(self._starts)]
        parts = zip(*(heads.transpose(0, 1)[None].split(lengths, dim=2) for heads in (q, k, v)), strict=True)
        causal = partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        outputs = [causal(*part) for part in parts]
        return torch.cat([out.squeeze(0).transpose(0, 1) for out in outputs])


def make_micro_batches(groups: Sequence[Group], policy: Policy) -> list[MicroBatch]:
    """Pack the groups' sequences into micro-batches of the policy's size, by first fit and longest first."""
    budget = policy.plan.micro_batch_tokens
    samples = [(group.prompt, response) for group in groups for response in group.responses]
    batches: list[list[Sample]] = []

    def count_tokens(*samples: Sample) -> int:
        return sum(len(prompt) + len(response) for prompt, response in samples)

    for sample in sorted(samples, key=count_tokens, reverse=True):
        target = next((batch for batch in batches if count_tokens(*batch, sample) <= budget), None)
        if target is None:
            target = []
            batches.append(target)
        target.append(sample)
    return [MicroBatch(batch, policy.world.compute) for batch in batches]


def softmax_statistics(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's log-prob, and the entropy at its position."""
    log_p = logits.float().log_softmax(-1)
    return log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def logprobs_from_logits(logits: Tensor, tokens: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")


@cache
def compile_on_gpu(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Return the function compiled on a GPU, where the released code fuses its softmax, and unchanged on a CPU."""
    return torch.compile(function, dynamic=True) if device.type == "cuda" else function


def compute_token_losses(
    logp: Tensor, entropy: Tensor, old: Tensor, ref: Tensor, advantages: Tensor, algorithm: AlgorithmConfig
) -> Tensor:
    """Return each token's clipped surrogate loss with its KL and entropy terms. `old` and `ref` are log-probs."""
    ratio = (logp - old).exp()
    gap = ref - logp
    surrogate = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - algorithm.clip, 1 + algorithm.clip))
    return surrogate + algorithm.kl_coef * (gap.exp() - gap - 1).clamp(-10, 10) - algorithm.entropy_coef * entropy


def plain_update(
    policy: Policy,
    groups: Sequence[Group],
    algorithm: AlgorithmConfig,
    alpha: float,
    *,
    old_pass: bool = True,
    fused_head: bool = False,
) -> float:
    """Take one optimizer step at temperature 1, and return the gradient's norm.

    `old_pass=False` and `fused_head=True` switch on the first two of our savings.
    """
    compute = policy.world.compute
    params = advantage_params(groups, algorithm.estimator)
    batches = make_micro_batches(groups, policy)

    def logprobs(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor:
        if fused_head:
            return token_logprobs(hidden[batch.rows], weight, batch.next_tokens[batch.rows])[0]
        return compile_on_gpu(logprobs_from_logits, compute.device)(hidden @ weight.T, batch.next_tokens)[batch.rows]

    def loss(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor:
        advantages = token_advantages(batch.responses, params, alpha, compute.device, compute.kernels)
        weights = np.repeat([response.weight for response in batch.responses], list(map(len, batch.responses)))
        advantages = advantages * upload(weights.astype(np.float32), compute.device)  # Class weights are positive.
        if fused_head:
            return policy_loss(
                hidden[batch.rows],
                weight,
                batch.next_tokens[batch.rows],
                advantages,
                old_logprobs=batch.old_logprobs,
                ref_logprobs=batch.ref_logprobs,
                kl_coef=algorithm.kl_coef,
                entropy_coef=algorithm.entropy_coef,
            ).loss
        logp, entropy = compile_on_gpu(softmax_statistics, compute.device)(hidden @ weight.T, batch.next_tokens)
        logp = logp[batch.rows]
        entropy = entropy[batch.rows]
        old = logp.detach() if batch.old_logprobs is None else batch.old_logprobs
        return compute_token_losses(logp, entropy, old, batch.ref_logprobs, advantages, algorithm).sum()

    def run(model: Any, batch: MicroBatch, head: Callable[..., Tensor]) -> Tensor:
        return model(batch.tokens, batch.positions, batch.attend, partial(head, batch))

    with torch.no_grad():
        for batch in batches:
            batch.old_logprobs = run(policy.model, batch, logprobs) if old_pass else None
            batch.ref_logprobs = run(policy.reference, batch, logprobs)
    for batch in batches:
        run(policy.model, batch, loss).backward()
    return policy.step(sum(map(len, params)))
