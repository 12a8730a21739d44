"""Per-token advantages on packed sequences, which blend step judgements with the outcome advantage.

Sequence s has K steps and R verifications. A judgement j is +1, -1 or another reward, or 0 where it is
unusable, and its reward is j/K. At token t of the sequence:

    A_step = offset[s] + scale[s]/R · sum over steps with end ≥ t, and usable j, of (j/K - centre[s])
    A      = (1 - α) · outcome[s] + α · A_step

Centre, scale and offset carry the estimator's normalisation. The sums run in float64: a scale can be
in the thousands, and the steps are too few for it to cost anything.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import Backend, assert_starts, check_vectors, launch, load_range, register, uses_triton

LAUNCH = {"BLOCK": 1024, "num_warps": 4}


def _run_torch(
    token_starts: Tensor,
    step_starts: Tensor,
    step_ends: Tensor,
    judgements: Tensor,
    base: Tensor,
    centre: Tensor,
    scale: Tensor,
    tokens: int,
) -> Tensor:
    assert_starts("token_starts", token_starts, tokens)
    assert_starts("step_starts", step_starts, len(step_ends))
    counts = step_starts.diff()
    step_sequence = torch.repeat_interleave(counts, output_size=len(step_ends))  # This maps steps to sequences.
    rewards = judgements.double() / counts[step_sequence, None] - centre[step_sequence, None]
    values = torch.where(judgements != 0, rewards, 0).sum(1)
    prefix_sums = torch.cat([values.new_zeros(1), values.cumsum(0)])  # Element i sums the steps before step i.
    # The advantage is constant over each stretch of tokens between two ends, of steps or of sequences.
    ends = token_starts[step_sequence] + step_ends
    edges = torch.cat([token_starts, ends + 1]).clamp(max=tokens).sort().values
    sequence = torch.searchsorted(token_starts[:-1], edges[:-1], right=True) - 1
    first = torch.searchsorted(ends, edges[:-1])  # This is the first step that ends in or after the stretch.
    advantages = base[sequence] + scale[sequence] * (prefix_sums[step_starts[sequence + 1]] - prefix_sums[first])
    return advantages.float().repeat_interleave(edges.diff(), output_size=tokens)


@triton.jit(do_not_specialize=["total_tokens", "total_steps"])
def step_advantages_kernel(
    token_starts: tl.tensor,
    step_starts: tl.tensor,
    step_ends: tl.tensor,
    judgements: tl.tensor,
    base: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    total_tokens: tl.tensor,
    total_steps: tl.tensor,
    R: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the token advantages, one sequence per program. `base` and `scale` already include α and 1/R."""
    s = tl.program_id(0).to(tl.int64)
    first_token, end_token, has_valid_tokens = load_range(token_starts, total_tokens)
    first_step, end_step, has_valid_steps = load_range(step_starts, total_steps)
    length = tl.where(has_valid_tokens & has_valid_steps, end_token - first_token, 0)
    count = end_step - first_step
    seq_centre = tl.load(centre + s)
    seq_scale = tl.load(scale + s)
    seq_base = tl.load(base + s)
    start = tl.zeros([], tl.int64)
    while start < length:
        t = start + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float64)
        step = first_step
        while step < first_step + count:
            value = tl.zeros([], tl.float64)
            for r in range(R):
                j = tl.load(judgements + step * R + r).to(tl.float64)
                value += tl.where(j != 0, j / count.to(tl.float64) - seq_centre, 0.0)
            total += tl.where(t <= tl.load(step_ends + step), value, 0.0)
            step += 1
        tl.store(out + first_token + t, (seq_base + seq_scale * total).to(tl.float32), mask=t < length)
        start += BLOCK


def _forward(
    token_starts: Tensor,
    step_starts: Tensor,
    step_ends: Tensor,
    judgements: Tensor,
    base: Tensor,
    centre: Tensor,
    scale: Tensor,
    tokens: int,
    fused: bool,
) -> Tensor:
    arguments = token_starts, step_starts, step_ends, judgements, base, centre, scale
    if not fused:
        return _run_torch(*arguments, tokens)
    out = base.new_full((tokens,), torch.nan, dtype=torch.float32)
    if tokens:
        sizes = tokens, len(step_ends)
        launch(step_advantages_kernel, (len(base),), *arguments, out, *sizes, R=judgements.shape[1], **LAUNCH)
    return out


_operator = register("step_advantages", _forward, lambda starts, *rest: starts.new_empty(rest[-2], dtype=torch.float32))


def step_advantages(
    token_starts: Tensor,
    step_starts: Tensor,
    step_ends: Tensor,
    judgements: Tensor,
    *,
    outcome: Tensor,
    centre: Tensor,
    scale: Tensor,
    offset: Tensor,
    alpha: float,
    total_tokens: int,
    backend: Backend | None = None,
) -> Tensor:
    """Return fp32 advantages [total_tokens] for S packed sequences with n steps in all.

    token_starts, step_starts [S + 1]: running sums of the sequences' token and step counts, from 0.
    step_ends [n]: each step's last token, counted within its sequence, in order.
    judgements [n, R]: +1, -1 or another reward; 0 for none.
    outcome, centre, scale, offset [S]. `total_tokens` is token_starts[-1], passed to avoid a host sync.

    The result has no gradient. Starts that do not run from 0 to their total give NaN with Triton, and an error with
    torch.
    """
    if judgements.ndim != 2 or judgements.shape[1] < 1:
        raise ValueError(f"judgements has shape {tuple(judgements.shape)}: expected [steps, R ≥ 1]")
    check_vectors(outcome.shape[:1], judgements, outcome=outcome, centre=centre, scale=scale, offset=offset)
    check_vectors((len(outcome) + 1,), judgements, token_starts=token_starts, step_starts=step_starts)
    check_vectors(judgements.shape[:1], judgements, step_ends=step_ends)
    repeats = judgements.shape[1]
    arguments = (
        *(index.long().contiguous() for index in (token_starts, step_starts, step_ends)),
        judgements.double().contiguous(),
        (1 - alpha) * outcome.double() + alpha * offset.double(),
        centre.double().contiguous(),
        scale.double() * (alpha / repeats),
    )
    return _operator(*(argument.detach() for argument in arguments), total_tokens, uses_triton(backend, outcome))
