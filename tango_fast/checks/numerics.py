"""Quick numerical checks of the paths that this machine would use, against plain references.

The inputs are large enough to cross the GPU kernels' block sizes, where their faults would hide.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.errors import RunError, describe_error
from tango_fast.model.attention import packed_attention
from tango_fast.model.decoder import Decoder
from tango_fast.model.info import ModelInfo
from tango_fast.model.packing import pack
from tango_fast.model.recurrent import TreeRecurrence, uses_fla
from tango_fast.model.synthetic import miniature, stock_model
from tango_fast.records import Completion, Group, Response, Tokens
from tango_fast.runtime.devices import Compute, upload
from tango_kernels import policy_loss, token_logprobs

_VOCABULARY = 152064  # Qwen2.5's
_TEMPLATE = 150
_LENGTHS = {9: (1, 260, 67), 79: (130, 3)}
Pairs = Iterable[tuple[Tensor, Tensor]]  # (found, expected)
Figures = dict[str, Tensor]  # the log-probs, and the gradient of each parameter that has one
LOGPROBS = "log-probs"


@dataclass(frozen=True)
class Check:
    name: str
    path: str
    error: float
    limit: float
    remedy: str
    crash: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN

    def __str__(self) -> str:
        fault = self.crash or f"error {self.error:.2g}, limit {self.limit:.2g}"
        return f"{self.name} ({self.path}) failed its check ({fault}): {self.remedy}"


def require_agreement(compute: Compute, configs: Iterable[PreTrainedConfig]) -> None:
    """Stop before training on a path that computes something else."""
    for check in numerical_checks(compute, list(configs)):
        if not check.passed:
            raise RunError(str(check))


def numerical_checks(compute: Compute, configs: Sequence[PreTrainedConfig]) -> Iterator[Check]:
    """`configs` are the transformers configs whose architecture and head shapes are to be tried."""
    limit = 0.05 if compute.dtype == torch.bfloat16 else 1e-4
    kernels = compute.kernels, "set run.kernels=torch"
    yield _run("log-probs and entropy", *kernels, limit, lambda: _head(compute, fused_loss=False))
    yield _run("policy loss", *kernels, limit, lambda: _head(compute, fused_loss=True))
    yield _run("step advantages", *kernels, 1e-5, lambda: _scattering(compute))
    for config in {each.to_json_string(): each for each in configs}.values():
        shape = ModelInfo(config)
        kind = config.model_type
        name = f"attention, {config.num_attention_heads}/{shape.kv_heads} heads of {shape.head_dim}"
        attention = partial(_attention, config.num_attention_heads, shape.kv_heads, shape.head_dim, compute)
        yield _run(name, compute.attention, "set run.attention=sdpa", limit, attention)
        layers = partial(_decoder, shape, compute)
        path: str = compute.layers
        remedy = "set run.liger=false or run.attention=sdpa"
        if shape.recurrent_layers and uses_fla(compute.device):
            path = "flash-linear-attention"
            remedy = "uninstall it, or set run.attention=sdpa"
        yield _run(f"{kind} decoder", path, remedy, limit, layers)


def _run(name: str, path: str, remedy: str, limit: float, compare: Callable[[], Pairs]) -> Check:
    try:
        errors = [(found.double() - expected).norm() / expected.norm() for found, expected in compare()]
    except Exception as error:  # a kernel that cannot run here is a finding too
        return Check(name, path, float("nan"), limit, remedy, describe_error(error))
    return Check(name, path, torch.stack(errors).max().item(), limit, remedy)


def _random(compute: Compute, *sizes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator).to(compute.device, compute.dtype).requires_grad_() for size in sizes]


def made_up_groups(template_tokens: int, lengths: Mapping[int, Sequence[int]]) -> list[Group]:
    """`lengths` has, for each prompt's length beyond the template, its responses'."""
    rng = np.random.default_rng(0)
    groups = []
    template = rng.integers(0, 256, template_tokens, np.int32)
    for index, (own, of_responses) in enumerate(lengths.items()):
        responses = []
        for length in of_responses:
            ends = tuple(range(0, length, 50))
            judgements = tuple((rng.random(len(ends)) < 0.5).tolist()), None
            completion = Completion(rng.integers(0, 256, length, np.int32), np.zeros(length, np.float32))
            responses.append(Response(completion, rng.random(), 1.0, ends, judgements))
        groups.append(Group(index, np.append(template, rng.integers(0, 256, own, np.int32)), tuple(responses)))
    return groups


def _head(compute: Compute, fused_loss: bool) -> Pairs:
    rows = 70
    temperature = 4.0  # hidden · weight has a spread of 8
    hidden, weight, noise = _random(compute, (rows, 64), (_VOCABULARY, 64), (3, rows))
    advantages, old_shift, ref_shift = noise.detach().float()
    tokens = torch.linspace(0, _VOCABULARY - 1, rows, device=compute.device).long()
    log_p = (hidden.double() @ weight.double().T / temperature).log_softmax(-1)
    logp = log_p.gather(1, tokens[:, None])[:, 0]
    entropy = -(log_p.exp() * log_p).sum(-1)
    head: dict[str, Any] = {"temperature": temperature, "chunk_rows": 32, "backend": compute.kernels}
    if fused_loss:
        # Ratios of 1, 0.6 and 1.6: far enough from the clip's edges that rounding cannot cross one.
        old = logp.detach() + 0.5 * old_shift.round().clamp(-1, 1)
        ref = logp.detach() + 0.5 * ref_shift
        ratio = (logp - old).exp()
        d = ref - logp
        surrogate = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
        expected = (surrogate + 0.5 * (d.exp() - d - 1) - 2 * entropy).sum()
        terms: dict[str, Any] = {"old_logprobs": old, "ref_logprobs": ref, "kl_coef": 0.5, "entropy_coef": 2.0}
        loss, found_logp, found_entropy, *_ = policy_loss(hidden, weight, tokens, advantages, **head, **terms)
    else:
        found_logp, found_entropy = token_logprobs(hidden, weight, tokens, **head)
        loss = (advantages * found_logp + 2 * found_entropy).sum()
        expected = (advantages * logp + 2 * entropy).sum()
    yield from ((found_logp, logp), (found_entropy, entropy), (loss, expected))
    yield from zip(*(torch.autograd.grad(total, (hidden, weight)) for total in (loss, expected)), strict=True)


def _scattering(compute: Compute) -> Pairs:
    credit = advantage_params(made_up_groups(_TEMPLATE, _LENGTHS), "grpo")
    expected = []
    for response, (outcome, centre, scale, _) in credit.items():
        advantages = torch.full((len(response),), 0.5 * outcome, dtype=torch.float64)
        for end, correct in zip(response.step_ends, response.judgements[0] or (), strict=True):
            advantages[: end + 1] += 0.5 * scale * ((2 * correct - 1) / len(response.step_ends) - centre) / 2
        expected.append(advantages)
    yield token_advantages(list(credit), credit, 0.5, compute.device, compute.kernels).cpu(), torch.cat(expected)


def _attention(heads: int, kv_heads: int, width: int, compute: Compute) -> Pairs:
    batch = pack(made_up_groups(_TEMPLATE, _LENGTHS))
    length = len(batch.tokens)
    *inputs, upstream = _random(compute, *((length, n, width) for n in (heads, kv_heads, kv_heads, heads)))
    visible = torch.zeros(length, length, dtype=torch.bool, device=compute.device)
    for segment in batch.segments:
        for rows in segment.context:
            visible[segment.rows.start : segment.rows.stop, rows.start : rows.stop] = True
    q, k, v = (x.float().repeat_interleave(heads // x.shape[1], dim=1).transpose(0, 1) for x in inputs)
    expected = ((q @ k.mT * width**-0.5).masked_fill(~visible.tril(), -torch.inf).softmax(-1) @ v).transpose(0, 1)
    found = packed_attention(batch.segments, compute)(0, inputs[0], inputs[1], inputs[2], width**-0.5, None)
    yield found, expected
    yield from zip(
        *(torch.autograd.grad(out, inputs, upstream.to(out.dtype)) for out in (found, expected)), strict=True
    )


def _decoder(shape: ModelInfo, compute: Compute) -> Pairs:
    config = miniature(shape)
    if shape.expert_weights:  # in bf16 a token could go to other experts, so each goes to all
        config.num_experts_per_tok = round(config.num_experts_per_tok / ModelInfo(config).routed_share)
    found, expected = against_transformers(stock_model(config), made_up_groups(_TEMPLATE, _LENGTHS), compute)
    mean = expected[LOGPROBS].mean()  # which the vocabulary's size alone would give
    yield found.pop(LOGPROBS) - mean, expected.pop(LOGPROBS) - mean
    yield _joined(found.values()), _joined(expected.values())


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def against_transformers(stock: PreTrainedModel, groups: Sequence[Group], compute: Compute) -> tuple[Figures, Figures]:
    """From the packed decoder and fused head, and from the stock model on one whole sequence at a time.

    The stock model stays on the CPU: on a GPU, transformers would give it the very kernels that are being checked.
    """
    device = compute.device
    ours = Decoder(stock.config, compute.dtype, liger=compute.layers == "liger")
    ours.materialise(device)
    ours.load_state_dict(stock.state_dict())
    batch = pack(groups)
    ids = (batch.tokens, batch.positions, batch.targets)
    tokens, positions, targets = (upload(each.astype(np.int64), device) for each in ids)

    def head(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        settings = ModelInfo(stock.config).logit_settings
        return token_logprobs(hidden[-len(targets) :], weight, targets, backend=compute.kernels, **settings)

    attend = packed_attention(batch.segments, compute)
    found, _ = ours(tokens, positions, attend, head, TreeRecurrence(batch.segments, device))
    sequences = [(group.prompt, response.completion.tokens) for group in groups for response in group.responses]
    expected = torch.cat([stock_logprobs(stock, *sequence) for sequence in sequences])
    upstream = _random(compute, expected.shape)[0].detach().float()
    return _with_gradients(ours, found, upstream), _with_gradients(stock, expected, upstream)


def stock_logprobs(stock: PreTrainedModel, prompt: Tokens, response: Tokens) -> Tensor:
    ids = upload(np.append(prompt, response).astype(np.int64), stock.device)
    logits = stock(ids[None, :-1], use_cache=False).logits[0, -len(response) :]
    return logits.log_softmax(-1).gather(1, ids[-len(response) :, None])[:, 0]


def _with_gradients(model: PreTrainedModel, logprobs: Tensor, upstream: Tensor) -> Figures:
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(
        logprobs, list(parameters.values()), upstream.to(logprobs.device), allow_unused=True
    )
    used = {name: gradient.cpu() for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
    return {LOGPROBS: logprobs.detach().cpu()} | used
