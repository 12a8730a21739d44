"""Times a generator update of each model family, ours against plain transformers. Neither recomputes activations.

The rival pads complete sequences into batches of the size that is fastest for it. It uses SDPA, materializes all the
logits, and makes a reference pass.
"""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.update import ALPHA, FIXED_WEIGHTS, capture_gradient, perturb_weights, run_update
from benchmarks.workload import Workload, choose_workload
from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.config.schema import AlgorithmConfig, RunConfig
from tango_fast.model.find import find_model
from tango_fast.model.synthetic import write_random_model
from tango_fast.records import Group, Response
from tango_fast.runtime.devices import Compute
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.trainer.policy import Policy

_BATCH_SIZES = (1, 4, 16)


def family_overrides(sizes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, for each model family, the config fields that it adds to the workload's dimensions."""
    heads = sizes["num_attention_heads"]
    recurrent = {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
    recurrent |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), sizes["head_dim"])
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": sizes["intermediate_size"] // 4}
    return {
        "qwen2": {},
        "qwen3_5_text": recurrent | {"full_attention_interval": min(4, sizes["num_hidden_layers"])},
        "qwen3_moe": experts,
        "ministral3": {},
        "granite": {"logits_scaling": 8.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / sizes["head_dim"]},
        "phi3": {},
    }


class PlainTrainer:
    """A policy, its reference and its optimizer, in plain transformers and torch."""

    def __init__(self, folder: Path, compute: Compute) -> None:
        self._compute = compute
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(compute.device)
        self._reference = copy.deepcopy(self.model).to(compute.dtype).requires_grad_(False)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), FIXED_WEIGHTS.lr, fused=True)

    def update(self, groups: Sequence[Group], size: int) -> None:
        """Take one optimizer step, in micro-batches of `size` sequences, and leave the gradient in place."""
        algorithm = AlgorithmConfig()
        device = self._compute.device
        params = advantage_params(groups, algorithm.estimator)
        pairs = sorted(((g, r) for g in groups for r in g.responses), key=lambda p: len(p[0].prompt) + len(p[1]))
        tokens = sum(map(len, params))
        self._optimizer.zero_grad()
        for start in range(0, len(pairs), size):
            batch = pairs[start : start + size]
            advantages = token_advantages([response for _, response in batch], params, ALPHA, device, "torch")
            with torch.no_grad():
                reference, _ = self._logprobs(self._reference, batch)
            logprobs, log_p = self._logprobs(self.model, batch)
            entropy = -(log_p.exp() * log_p).sum(-1)
            kl = ((reference - logprobs).exp() - (reference - logprobs) - 1).clamp(-10, 10)
            losses = -advantages * logprobs + algorithm.kl_coef * kl - algorithm.entropy_coef * entropy
            (losses.sum() / tokens).backward()
        self._optimizer.step()

    def _logprobs(self, model: Any, batch: Sequence[tuple[Group, Response]]) -> tuple[Tensor, Tensor]:
        """Return the log-probs of the responses' tokens, and the full log-softmax at their positions.

        The padding is on the right, so the model needs no attention mask.
        """
        device = self._compute.device
        rows = [torch.from_numpy(np.append(g.prompt, r.completion.tokens)).long() for g, r in batch]
        ids = pad_sequence(rows, batch_first=True).to(device)
        scored = [torch.arange(1, len(row)) >= len(group.prompt) for row, (group, _) in zip(rows, batch, strict=True)]
        mask = pad_sequence(scored, batch_first=True).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=self._compute.dtype == torch.bfloat16):
            logits = model(ids[:, :-1], use_cache=False).logits
        log_p = logits[mask].float().log_softmax(-1)
        return log_p.gather(1, ids[:, 1:][mask][:, None])[:, 0], log_p


def measure_family(world: World, workload: Workload, family: str, folder: Path) -> dict[str, Any]:
    """Check that both sides compute the same gradient for this family, then time them and return the table row."""
    device = world.compute.device
    dimensions = workload.dimensions | family_overrides(workload.dimensions)[family]
    with torch.device(device):
        write_random_model(folder, family, 0, initializer_range=0.02, **dimensions)
    policy = Policy(find_model(str(folder)), replace(FIXED_WEIGHTS, recompute_layers=0), world, with_reference=True)
    plain = PlainTrainer(folder, world.compute)
    perturb_weights(policy.model)
    perturb_weights(plain.model)
    groups = workload.make_batch("generator", 0)
    actual = capture_gradient(policy, partial(run_update, policy, groups[:2], workload.budgets[0]))
    plain.update(groups[:2], 2)
    expected = [parameter.grad for parameter in plain.model.parameters()]
    error = harness.require_same(family, actual, expected, 1e-4 if world.compute.dtype == torch.float32 else 0.2)

    size = harness.find_fastest_size(partial(plain.update, groups), _BATCH_SIZES, device)
    budget = harness.find_fastest_size(partial(run_update, policy, groups), workload.budgets, device)
    ours = partial(run_update, policy, groups, budget)
    rival = partial(plain.update, groups, size)
    ratios = [harness.time_call(rival, device) / harness.time_call(ours, device) for _ in range(harness.TURNS)]
    return {"family": family, **harness.summarize("time_ratio", ratios), "gradient_error": error}


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = choose_workload(world.compute, arguments.quick)
        families = family_overrides(workload.dimensions)
        rows = [measure_family(world, workload, family, Path(folder, family)) for family in families]
    harness.print_table(f"Times as fast as plain transformers, at the sizes of {workload.name}", rows)
    harness.print_footer(arguments, world.compute, {"rows": rows})


if __name__ == "__main__":
    main()
