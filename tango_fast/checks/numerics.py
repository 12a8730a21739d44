"""Quick numerical checks of the paths that this machine would use, against plain references.

The inputs are large enough to cross the GPU kernels' block sizes, where bugs would hide.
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
from tango_fast.model.synthetic import miniature_config, stock_model
from tango_fast.records import Completion, Group, Response, Tokens
from tango_fast.runtime.devices import Compute, upload
from tango_kernels import policy_loss, token_logprobs

_VOCABULARY = 152064  # This is the size of Qwen2.5's vocabulary.
# These are the arguments of `synthetic_groups`.
_TEMPLATE = 150
_LENGTHS = {9: (1, 260, 67), 79: (130, 3)}
Pairs = Iterable[tuple[Tensor, Tensor]]  # Each pair is (actual, expected).
Outputs = dict[str, Tensor]  # This holds the log-probs under `LOGPROBS`, and each gradient under its parameter's name.
LOGPROBS = "log-probs"


@dataclass(frozen=True)
class Check:
    """The result of one check, which passes if `error` is at most `limit`.

    `path` names the implementation that was tried, and `remedy` says what to do if it failed. If it raised an
    exception, `crash` describes that.
    """

    name: str
    path: str
    error: float
    limit: float
    remedy: str
    crash: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # A NaN error fails.

    def __str__(self) -> str:
        detail = self.crash or f"error {self.error:.2g}, limit {self.limit:.2g}"
        return f"{self.name} ({self.path}) failed its check ({detail}): {self.remedy}"


def require_agreement(compute: Compute, configs: Iterable[PreTrainedConfig]) -> None:
    """Raise `RunError` if a numerical check fails, so that training never starts on a kernel that is wrong."""
    for check in numerical_checks(compute, list(configs)):
        if not check.passed:
            raise RunError(str(check))


def numerical_checks(compute: Compute, configs: Sequence[PreTrainedConfig]) -> Iterator[Check]:
    """Yield the results of checking the fused kernels, and the attention and decoder of each distinct config."""
    limit = 0.05 if compute.dtype == torch.bfloat16 else 1e-4
    kernels = compute.kernels, "set run.kernels=torch"
    yield _run_check("log-probs and entropy", *kernels, limit, lambda: _compare_head(compute, fused_loss=False))
    yield _run_check("policy loss", *kernels, limit, lambda: _compare_head(compute, fused_loss=True))
    yield _run_check("step advantages", *kernels, 1e-5, lambda: _compare_advantages(compute))
    for config in {config.to_json_string(): config for config in configs}.values():
        info = ModelInfo(config)
        kind = config.model_type
        name = f"attention, {config.num_attention_heads}/{info.kv_heads} heads of {info.head_dim}"
        attention = partial(_compare_attention, config.num_attention_heads, info.kv_heads, info.head_dim, compute)
        yield _run_check(name, compute.attention, "set run.attention=sdpa", limit, attention)
        layers = partial(_compare_decoder, info, compute)
        path: str = compute.layers
        remedy = "set run.liger=false or run.attention=sdpa"
        if info.recurrent_layers and uses_fla(compute.device):
            path = "flash-linear-attention"
            remedy = "uninstall it, or set run.attention=sdpa"
        yield _run_check(f"{kind} decoder", path, remedy, limit, layers)


def _run_check(name: str, path: str, remedy: str, limit: float, compare: Callable[[], Pairs]) -> Check:
    """Run a comparison, and return a `Check` with the largest relative error among its pairs."""
    try:
        errors = [(actual.double() - expected).norm() / expected.norm() for actual, expected in compare()]
    except Exception as error:  # A kernel that cannot run on this machine fails its check.
        return Check(name, path, float("nan"), limit, remedy, describe_error(error))
    return Check(name, path, torch.stack(errors).max().item(), limit, remedy)


def _random_tensors(compute: Compute, *sizes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator).to(compute.device, compute.dtype).requires_grad_() for size in sizes]


def synthetic_groups(template_tokens: int, lengths: Mapping[int, Sequence[int]]) -> list[Group]:
    """Return groups of random tokens, with random rewards and step judgements, whose prompts share a template.

    `lengths` maps each prompt's length after the template to the lengths of its responses.
    """
    rng = np.random.default_rng(0)
    groups = []
    template = rng.integers(0, 256, template_tokens, np.int32)
    for index, (prompt_length, response_lengths) in enumerate(lengths.items()):
        responses = []
        for length in response_lengths:
            ends = tuple(range(0, length, 50))
            step_rewards = tuple(np.where(rng.random(len(ends)) < 0.5, 1.0, -1.0).tolist()), None
            completion = Completion(rng.integers(0, 256, length, np.int32), np.zeros(length, np.float32))
            responses.append(Response(completion, rng.random(), 1.0, ends, step_rewards))
        prompt = np.append(template, rng.integers(0, 256, prompt_length, np.int32))
        groups.append(Group(index, prompt, tuple(responses)))
    return groups


def _compare_head(compute: Compute, fused_loss: bool) -> Pairs:
    """Compare the fused head's log-probs, entropy, loss and gradients with the same formulas in fp64.

    If `fused_loss` is true the kernel is `policy_loss`, and otherwise it is `token_logprobs`.
    """
    rows = 70
    temperature = 4.0  # hidden · weight has a standard deviation of 8.
    hidden, weight, noise = _random_tensors(compute, (rows, 64), (_VOCABULARY, 64), (3, rows))
    advantages, old_shift, ref_shift = noise.detach().float()
    tokens = torch.linspace(0, _VOCABULARY - 1, rows, device=compute.device).long()
    log_p = (hidden.double() @ weight.double().T / temperature).log_softmax(-1)
    logp = log_p.gather(1, tokens[:, None])[:, 0]
    entropy = -(log_p.exp() * log_p).sum(-1)
    head: dict[str, Any] = {"temperature": temperature, "chunk_rows": 32, "backend": compute.kernels}
    if fused_loss:
        # The ratios are 1, 0.6 and 1.6, which are far enough from the clip's edges that rounding cannot cross one.
        old = logp.detach() + 0.5 * old_shift.round().clamp(-1, 1)
        ref = logp.detach() + 0.5 * ref_shift
        ratio = (logp - old).exp()
        log_ref_ratio = ref - logp
        surrogate = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
        expected = (surrogate + 0.5 * (log_ref_ratio.exp() - log_ref_ratio - 1) - 2 * entropy).sum()
        terms: dict[str, Any] = {"old_logprobs": old, "ref_logprobs": ref, "kl_coef": 0.5, "entropy_coef": 2.0}
        loss, actual_logp, actual_entropy, *_ = policy_loss(hidden, weight, tokens, advantages, **head, **terms)
    else:
        actual_logp, actual_entropy = token_logprobs(hidden, weight, tokens, **head)
        loss = (advantages * actual_logp + 2 * actual_entropy).sum()
        expected = (advantages * logp + 2 * entropy).sum()
    yield from ((actual_logp, logp), (actual_entropy, entropy), (loss, expected))
    yield from zip(*(torch.autograd.grad(total, (hidden, weight)) for total in (loss, expected)), strict=True)


def _compare_advantages(compute: Compute) -> Pairs:
    """Compare the kernel that spreads advantages over tokens with a plain loop."""
    params = advantage_params(synthetic_groups(_TEMPLATE, _LENGTHS), "grpo")
    expected = []
    for response, (outcome, centre, scale, _) in params.items():
        advantages = torch.full((len(response),), 0.5 * outcome, dtype=torch.float64)
        for end, reward in zip(response.step_ends, response.step_rewards[0] or (), strict=True):
            advantages[: end + 1] += 0.5 * scale * (reward / len(response.step_ends) - centre) / 2
        expected.append(advantages)
    yield token_advantages(list(params), params, 0.5, compute.device, compute.kernels).cpu(), torch.cat(expected)


def _compare_attention(heads: int, kv_heads: int, width: int, compute: Compute) -> Pairs:
    """Compare packed attention and its gradients with a dense, masked softmax in fp32."""
    batch = pack(synthetic_groups(_TEMPLATE, _LENGTHS))
    length = len(batch.tokens)
    *inputs, upstream = _random_tensors(compute, *((length, n, width) for n in (heads, kv_heads, kv_heads, heads)))
    visible = torch.zeros(length, length, dtype=torch.bool, device=compute.device)
    for segment in batch.segments:
        for rows in segment.context:
            visible[segment.rows.start : segment.rows.stop, rows.start : rows.stop] = True
    q, k, v = (x.float().repeat_interleave(heads // x.shape[1], dim=1).transpose(0, 1) for x in inputs)
    expected = ((q @ k.mT * width**-0.5).masked_fill(~visible.tril(), -torch.inf).softmax(-1) @ v).transpose(0, 1)
    actual = packed_attention(batch.segments, compute)(0, inputs[0], inputs[1], inputs[2], width**-0.5, None)
    yield actual, expected
    gradients = (torch.autograd.grad(out, inputs, upstream.to(out.dtype)) for out in (actual, expected))
    yield from zip(*gradients, strict=True)


def _compare_decoder(info: ModelInfo, compute: Compute) -> Pairs:
    """Compare the log-probs and gradients of a packed miniature of the model with those from transformers."""
    config = miniature_config(info)
    if info.expert_weights:  # In bf16 a token could be routed differently, so every token goes to all experts.
        config.num_experts_per_tok = round(config.num_experts_per_tok / ModelInfo(config).routed_share)
    actual, expected = run_packed_and_stock(stock_model(config), synthetic_groups(_TEMPLATE, _LENGTHS), compute)
    mean = expected[LOGPROBS].mean()  # The vocabulary's size alone sets the mean, which would mask errors.
    yield actual.pop(LOGPROBS) - mean, expected.pop(LOGPROBS) - mean
    yield _flatten_all(actual.values()), _flatten_all(expected.values())


def _flatten_all(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def run_packed_and_stock(stock: PreTrainedModel, groups: Sequence[Group], compute: Compute) -> tuple[Outputs, Outputs]:
    """Return the log-probs and gradients of the packed decoder with the fused head, and those of the stock model.

    The stock model runs one complete sequence at a time. It stays on the CPU, because on a GPU transformers would give
    it the very kernels that are being checked.
    """
    device = compute.device
    packed = Decoder(stock.config, compute.dtype, liger=compute.layers == "liger")
    packed.materialise(device)
    packed.load_state_dict(stock.state_dict())
    batch = pack(groups)
    ids = (batch.tokens, batch.positions, batch.targets)
    tokens, positions, targets = (upload(array.astype(np.int64), device) for array in ids)

    def head(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        settings = ModelInfo(stock.config).logit_settings
        return token_logprobs(hidden[-len(targets) :], weight, targets, backend=compute.kernels, **settings)

    attend = packed_attention(batch.segments, compute)
    actual, _ = packed(tokens, positions, attend, head, TreeRecurrence(batch.segments, device))
    sequences = [(group.prompt, response.completion.tokens) for group in groups for response in group.responses]
    expected = torch.cat([stock_logprobs(stock, *sequence) for sequence in sequences])
    upstream = _random_tensors(compute, expected.shape)[0].detach().float()
    return _with_gradients(packed, actual, upstream), _with_gradients(stock, expected, upstream)


def stock_logprobs(stock: PreTrainedModel, prompt: Tokens, response: Tokens) -> Tensor:
    """Return the log-probs that a plain transformers model gives the response's tokens."""
    ids = upload(np.append(prompt, response).astype(np.int64), stock.device)
    logits = stock(ids[None, :-1], use_cache=False).logits[0, -len(response) :]
    return logits.log_softmax(-1).gather(1, ids[-len(response) :, None])[:, 0]


def _with_gradients(model: PreTrainedModel, logprobs: Tensor, upstream: Tensor) -> Outputs:
    """Return the log-probs, and the gradients of `logprobs · upstream` for the parameters that have one, on the CPU."""
    parameters = dict(model.named_parameters())
    upstream = upstream.to(logprobs.device)
    gradients = torch.autograd.grad(logprobs, list(parameters.values()), upstream, allow_unused=True)
    used = {name: gradient.cpu() for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
    return {LOGPROBS: logprobs.detach().cpu()} | used
