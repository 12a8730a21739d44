"""The released recipe's update, written plainly. It is the rival in benchmarks.cycle.

It makes an old-log-prob pass and a reference pass, repeats every prompt and materializes all the logits, but does not
pad. It gets the same sharded model, layer kernels, attention kernel and optimizer as ours, and shares none of our
packing, masks or loss.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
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

Sample = tuple[Tokens, Response]  # This is a prompt and one of its responses.


class SequenceAttention:
    """Causal attention within each of the sequences that are concatenated in one row."""

    def __init__(self, lengths: Sequence[int], compute: Compute) -> None:
        self._lengths = list(lengths)
        self._kind = compute.attention
        starts = upload(np.cumsum([0, *lengths], dtype=np.int32), compute.device)
        self._layout = starts, starts, max(lengths), max(lengths)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: None) -> Tensor:
        if self._kind != "sdpa":
            return varlen_kernel(self._kind)(q, k, v, *self._layout, scale=scale, window_size=(-1, 0))
        parts = zip(*(heads.transpose(0, 1)[None].split(self._lengths, dim=2) for heads in (q, k, v)), strict=True)
        causal = partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        outputs = [causal(*part) for part in parts]
        return torch.cat([out.squeeze(0).transpose(0, 1) for out in outputs])


class MicroBatch:
    """Complete sequences, each with its own copy of the prompt, concatenated into one row on the device."""

    def __init__(self, samples: Sequence[Sample], compute: Compute) -> None:
        def upload_joined(parts: Sequence[np.ndarray]) -> Tensor:
            return upload(np.concatenate(parts).astype(np.int64), compute.device)

        sequences = [np.append(prompt, response.completion.tokens) for prompt, response in samples]
        lengths = [len(ids) for ids in sequences]
        self.responses = [response for _, response in samples]
        self.attend = SequenceAttention(lengths, compute)
        self.tokens = upload_joined(sequences)
        self.positions = upload_joined([np.arange(length) for length in lengths])
        ends = zip(np.cumsum(lengths), self.responses, strict=True)
        # These are the positions whose next token belongs to a response.
        self.rows = upload_joined([np.arange(end - len(response) - 1, end - 1) for end, response in ends])
        self.next_tokens = self.tokens.roll(-1)
        self.old_logprobs: Tensor
        self.ref_logprobs: Tensor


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


def plain_update(policy: Policy, groups: Sequence[Group], algorithm: AlgorithmConfig, alpha: float) -> float:
    """Take one optimizer step at temperature 1, and return the gradient's norm."""
    compute = policy.world.compute
    params = advantage_params(groups, algorithm.estimator)
    batches = make_micro_batches(groups, policy)

    def logprobs(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor:
        return compile_on_gpu(logprobs_from_logits, compute.device)(hidden @ weight.T, batch.next_tokens)[batch.rows]

    def loss(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor:
        advantages = token_advantages(batch.responses, params, alpha, compute.device, compute.kernels)
        weights = np.repeat([response.weight for response in batch.responses], list(map(len, batch.responses)))
        advantages = advantages * upload(weights.astype(np.float32), compute.device)  # Class weights are positive.
        logp, entropy = compile_on_gpu(softmax_statistics, compute.device)(hidden @ weight.T, batch.next_tokens)
        logp = logp[batch.rows]
        entropy = entropy[batch.rows]
        return compute_token_losses(logp, entropy, batch.old_logprobs, batch.ref_logprobs, advantages, algorithm).sum()

    def run(model: Any, batch: MicroBatch, head: Callable[..., Tensor]) -> Tensor:
        return model(batch.tokens, batch.positions, batch.attend, partial(head, batch))

    with torch.no_grad():
        for batch in batches:
            batch.old_logprobs = run(policy.model, batch, logprobs)
            batch.ref_logprobs = run(policy.reference, batch, logprobs)
    for batch in batches:
        run(policy.model, batch, loss).backward()
    return policy.step(sum(map(len, params)))
