"""The released recipe's update, written plainly: the rival of benchmarks.update.

It has an old-log-prob pass, a reference pass, every prompt repeated and whole logits, but no padding.
It gets the same sharded model, layer kernels, attention kernel and optimizer as ours, and shares none of
our packing, masks or loss.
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

Sample = tuple[Tokens, Response]


class MicroBatch:
    def __init__(self, samples: Sequence[Sample], compute: Compute) -> None:
        def put(parts: Sequence[np.ndarray]) -> Tensor:
            return upload(np.concatenate(parts).astype(np.int64), compute.device)

        sequences = [np.append(prompt, response.completion.tokens) for prompt, response in samples]
        self.responses = [response for _, response in samples]
        self._compute = compute
        self._starts = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
        self._device_starts = upload(self._starts, compute.device)
        self._longest = max(map(len, sequences))
        self.tokens = put(sequences)
        self.positions = put([np.arange(len(ids)) for ids in sequences])
        ends = zip(self._starts[1:], self.responses, strict=True)
        self.rows = put([np.arange(end - len(response) - 1, end - 1) for end, response in ends])
        self.following = self.tokens.roll(-1)
        self.old: Tensor | None = None
        self.ref: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: None) -> Tensor:
        if self._compute.attention != "sdpa":
            layout = self._device_starts, self._device_starts, self._longest, self._longest
            return varlen_kernel(self._compute.attention)(q, k, v, *layout, scale=scale, window_size=(-1, 0))
        lengths = [int(end - start) for start, end in pairwise(self._starts)]
        parts = zip(*(heads.transpose(0, 1)[None].split(lengths, dim=2) for heads in (q, k, v)), strict=True)
        causal = partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        outputs = [causal(*part) for part in parts]
        return torch.cat([out.squeeze(0).transpose(0, 1) for out in outputs])


def micro_batches(groups: Sequence[Group], budget: int) -> list[list[Sample]]:
    """First fit, longest first."""
    samples = [(group.prompt, response) for group in groups for response in group.responses]
    batches: list[list[Sample]] = []

    def size(*samples: Sample) -> int:
        return sum(len(prompt) + len(response) for prompt, response in samples)

    for sample in sorted(samples, key=size, reverse=True):
        home = next((batch for batch in batches if size(*batch, sample) <= budget), None)
        if home is None:
            home = []
            batches.append(home)
        home.append(sample)
    return batches


def softmax_statistics(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    log_p = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    return log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def only_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")


@cache
def tuned(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """On a GPU the released code fuses its softmax work, so this does too."""
    return torch.compile(function, dynamic=True) if device.type == "cuda" else function


def token_losses(
    logp: Tensor, entropy: Tensor, old: Tensor, ref: Tensor, advantages: Tensor, a: AlgorithmConfig
) -> Tensor:
    ratio = (logp - old).exp()
    d = ref - logp
    surrogate = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - a.clip, 1 + a.clip))
    return surrogate + a.kl_coef * (d.exp() - d - 1).clamp(-10, 10) - a.entropy_coef * entropy


def plain_update(
    policy: Policy,
    groups: Sequence[Group],
    algorithm: AlgorithmConfig,
    alpha: float,
    *,
    old_pass: bool = True,
    fused_head: bool = False,
) -> float:
    """One optimizer step at temperature 1; returns the gradient's norm. The flags switch on our first two savings."""
    compute = policy.world.compute
    credit = advantage_params(groups, algorithm.estimator)
    batches = [MicroBatch(samples, compute) for samples in micro_batches(groups, policy.plan.micro_batch_tokens)]

    def logprobs(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor:
        if fused_head:
            return token_logprobs(hidden[batch.rows], weight, batch.following[batch.rows])[0]
        return tuned(only_logprobs, compute.device)(hidden @ weight.T, batch.following)[batch.rows]

    def loss(batch: MicroBatch, hidden: Tensor, weight: Tensor) -> Tensor:
        advantages = token_advantages(batch.responses, credit, alpha, compute.device, compute.kernels)
        weights = np.repeat([each.weight for each in batch.responses], list(map(len, batch.responses)))
        advantages = advantages * upload(weights.astype(np.float32), compute.device)  # the class weight, w > 0
        if fused_head:
            return policy_loss(
                hidden[batch.rows], weight, batch.following[batch.rows], advantages, old_logprobs=batch.old,
                ref_logprobs=batch.ref, kl_coef=algorithm.kl_coef, entropy_coef=algorithm.entropy_coef,
            ).loss  # fmt: skip
        logp, entropy = tuned(softmax_statistics, compute.device)(hidden @ weight.T, batch.following)
        logp = logp[batch.rows]
        entropy = entropy[batch.rows]
        old = logp.detach() if batch.old is None else batch.old
        return token_losses(logp, entropy, old, batch.ref, advantages, algorithm).sum()

    def run(model: Any, batch: MicroBatch, head: Callable[..., Tensor]) -> Tensor:
        return model(batch.tokens, batch.positions, batch.attend, partial(head, batch))

    with torch.no_grad():
        for batch in batches:
            batch.old = run(policy.model, batch, logprobs) if old_pass else None
            batch.ref = run(policy.reference, batch, logprobs)
    for batch in batches:
        run(policy.model, batch, loss).backward()
    return policy.step(sum(map(len, credit)))
