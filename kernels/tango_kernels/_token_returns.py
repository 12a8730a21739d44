"""Per-token returns from dense token rewards, on packed sequences.

At token t of sequence s:

    return = offset[s] + scale[s] · sum over tokens u ≥ t of (reward[u] - centre[s])

The sums run in float64, and start again in each sequence, so a long batch loses no precision.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tango_kernels._backend import Backend, assert_starts, check_vectors, launch, load_range, register, uses_triton

LAUNCH = {"BLOCK": 1024, "num_warps": 4}


def _run_torch(token_starts: Tensor, rewards: Tensor, offset: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    assert_starts("token_starts", token_starts, len(rewards))
    lengths = token_starts.diff()
    padded = pad_sequence(list(rewards.double().split(lengths.tolist())), batch_first=True)
    mask = torch.arange(padded.shape[1], device=rewards.device) < lengths[:, None]
    sums = ((padded - centre[:, None]) * mask).flip(1).cumsum(1).flip(1)
    return (offset[:, None] + scale[:, None] * sums)[mask].to(rewards.dtype)


@triton.jit(do_not_specialize=["total"])
def token_returns_kernel(
    token_starts: tl.tensor,
    rewards: tl.tensor,
    base: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the token returns, one sequence per program."""
    s = tl.program_id(0).to(tl.int64)
    first, end, is_valid = load_range(token_starts, total)
    end = tl.where(is_valid, end, first)
    seq_centre = tl.load(centre + s)
    seq_scale = tl.load(scale + s)
    seq_base = tl.load(base + s)
    later_sum = tl.zeros([], tl.float64)
    while end > first:  # Walk back from the sequence's end, a block at a time.
        t = end - 1 - tl.arange(0, BLOCK)
        values = tl.where(t >= first, tl.load(rewards + t, mask=t >= first, other=0.0).to(tl.float64) - seq_centre, 0.0)
        returns = seq_base + seq_scale * (later_sum + tl.cumsum(values, 0))
        tl.store(out + t, returns.to(out.dtype.element_ty), mask=t >= first)
        later_sum += tl.sum(values, 0)
        end -= BLOCK


def _forward(token_starts: Tensor, rewards: Tensor, base: Tensor, centre: Tensor, scale: Tensor, fused: bool) -> Tensor:
    if len(rewards) and not fused:
        return _run_torch(token_starts, rewards, base, centre, scale)
    out = torch.full_like(rewards, torch.nan)
    if len(rewards):
        launch(token_returns_kernel, (len(base),), token_starts, rewards, base, centre, scale, out, len(out), **LAUNCH)
    return out


_operator = register("token_returns", _forward, lambda starts, rewards, *_: torch.empty_like(rewards))


def token_returns(
    token_starts: Tensor,
    rewards: Tensor,
    *,
    offset: Tensor | None = None,
    centre: Tensor | None = None,
    scale: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Compute each token's return [N] from the rewards [N] of S packed sequences, in their dtype: fp32 or float64.

    token_starts [S + 1]: the running sum of the sequences' lengths, from 0 to N.
    offset, centre, scale [S]: by default 0, 0 and 1, which gives the plain sums.

    The result has no gradient. Starts that do not run from 0 to N give NaN with Triton, and an error with torch.
    """
    if rewards.ndim != 1 or rewards.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"rewards is {rewards.dtype} of shape {tuple(rewards.shape)}: expected [N] in fp32 or float64")
    count = len(token_starts) - 1
    check_vectors((count + 1,), rewards, token_starts=token_starts)
    check_vectors((count,), rewards, offset=offset, centre=centre, scale=scale)
    terms = (
        rewards.new_full((count,), default, dtype=torch.float64) if term is None else term.double().contiguous()
        for term, default in ((offset, 0), (centre, 0), (scale, 1))
    )
    vectors = (vector.detach() for vector in (rewards.contiguous(), *terms))
    return _operator(token_starts.long().contiguous(), *vectors, uses_triton(backend, rewards))
