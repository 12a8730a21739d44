"""Times the two updates of a PRIME step, ours against a plain form of PRIME's released recipe.

Both recompute every layer. The rival repeats every prompt and materializes all the logits, but does not pad. It makes
the released recipe's passes: the generator's old log-probs; the reward model and its reference for the rewards; both
again for the reward model's update; then the generator's update.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks import harness
from benchmarks.plain import MicroBatch, compile_on_gpu, logprobs_from_logits, make_micro_batches
from benchmarks.update import FIXED_WEIGHTS, capture_gradient, our_update, perturb_weights
from benchmarks.workload import choose_workload, set_budget
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.config.schema import Config, RunConfig
from tango_fast.records import Attempt, Episode, Grade, Group, ParsedSolution, Problem, Response, Solution, StepPlan
from tango_fast.runtime.distributed import single_process_world
from tango_fast.scorers.prime import Prime
from tango_fast.trainer.policy import Policy

NO_TEXT = ParsedSolution("")
CONFIG = Config().with_overrides({"verifier.kind": "prime", "algorithm.kl_coef": 0, "algorithm.entropy_coef": 0})


def our_step(generator: Policy, reward_model: Policy, groups: Sequence[Group]) -> None:
    """Update the reward model and the generator with the trainer's own scorer and update."""
    episodes = []
    for group in groups:
        attempts = (Attempt(Solution(r.completion, NO_TEXT, (), 0), Grade(r.reward)) for r in group.responses)
        episodes.append(Episode(group.index, Problem("", ""), group.prompt, tuple(attempts)))
    scorer = Prime(CONFIG, ClassAverages(), reward_model, prompter=None)  # type: ignore[arg-type]  # It reads no text.
    scores = scorer.score_batch(StepPlan(1, "generator", 0, 0, 0.0), episodes)
    our_update(generator, scores.groups, replace(CONFIG.algorithm, problems=len(groups)), 0.0)


def plain_step(generator: Policy, reward_model: Policy, groups: Sequence[Group], fp32_logits: bool = False) -> None:
    """Update the reward model and the generator with the released recipe's passes.

    PRIME's rewards are small differences of log-probs, which rounding the logits to bf16 distorts. Our loss avoids that
    rounding, so the gradients are compared with `fp32_logits`, and only the timed passes round.
    """
    batches = make_micro_batches(groups, generator)
    to_logprobs = compile_on_gpu(logprobs_from_logits, generator.world.compute.device)

    def logprobs(model: Any, batch: MicroBatch) -> Tensor:
        def head(hidden: Tensor, weight: Tensor) -> Tensor:
            logits = hidden.float() @ weight.float().T if fp32_logits else hidden @ weight.T
            return to_logprobs(logits, batch.next_tokens)[batch.rows]

        return model(batch.tokens, batch.positions, batch.attend, head)

    def log_ratios(batch: MicroBatch) -> Sequence[Tensor]:
        """Return each response's log-probs under the reward model, minus those under its reference."""
        with torch.no_grad():
            reference = logprobs(reward_model.reference, batch)
        return (logprobs(reward_model.model, batch) - reference).split(list(map(len, batch.responses)))

    with torch.no_grad():
        old_logprobs = [logprobs(generator.model, batch) for batch in batches]
        token_rewards = dict(pair for batch in batches for pair in zip(batch.responses, log_ratios(batch), strict=True))
    for batch in batches:
        sums = torch.stack([ratios.sum() for ratios in log_ratios(batch)])
        labels = sums.new_tensor([response.reward for response in batch.responses])
        binary_cross_entropy_with_logits(CONFIG.verifier.beta * sums, labels, reduction="sum").backward()
    reward_model.step(len(token_rewards))
    by_response = _compute_advantages(groups, token_rewards)
    for batch, old in zip(batches, old_logprobs, strict=True):
        advantages = torch.cat([by_response[response] for response in batch.responses])
        ratio = (logprobs(generator.model, batch) - old).exp()
        torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).sum().backward()
    generator.step(sum(map(len, token_rewards)))


def _compute_advantages(groups: Sequence[Group], token_rewards: dict[Response, Tensor]) -> dict[Response, Tensor]:
    """Return PRIME's advantages: leave-one-out returns of the outcome and token rewards, whitened over the batch."""

    def returns_to_go(rewards: Tensor) -> Tensor:
        return rewards.flip(0).cumsum(0).flip(0)

    largest = torch.stack([returns_to_go(rewards).abs().max() for rewards in token_rewards.values()]).max() + 1e-6
    returns = {}
    for group in groups:
        n = len(group.responses)
        outcomes = sum(response.reward for response in group.responses)
        means = sum(token_rewards[response].mean() / largest for response in group.responses)
        for r in group.responses:
            returns[r] = (n * r.reward - outcomes + returns_to_go(n * token_rewards[r] / largest - means)) / (n - 1)
    tokens = torch.cat(list(returns.values()))
    return {response: (returns[response] - tokens.mean()) / (tokens.var() + 1e-8).sqrt() for response in returns}


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = choose_workload(world.compute, arguments.quick)
        compute = world.compute
        source = workload.write_model(Path(folder), compute)
        policies = [Policy(source, FIXED_WEIGHTS, world, with_reference=reference) for reference in (False, True)]
        perturb_weights(policies[1].model)
        groups = [replace(group, responses=group.responses[:4]) for group in workload.make_batch("generator", 0)]

        def run(step: Any, budget: int) -> None:
            for policy in policies:
                set_budget(policy, budget)
            step(*policies, groups)

        error = 0.0
        tolerance = 1e-3 if compute.dtype == torch.float32 else 0.1
        for policy in policies:
            actual = capture_gradient(policy, partial(run, our_step, workload.budgets[0]))
            expected = capture_gradient(
                policy, partial(run, partial(plain_step, fp32_logits=True), workload.budgets[0])
            )
            error = max(error, harness.require_same("the plain form", actual, expected, tolerance))
        sizes = workload.budgets[:2] if compute.device.type == "cuda" else workload.budgets
        forms = {"plain": partial(run, plain_step), "ours": partial(run, our_step)}
        budgets = {name: harness.find_fastest_size(form, sizes, compute.device) for name, form in forms.items()}
        entrants = {name: partial(form, budgets[name]) for name, form in forms.items()}
        turns = harness.time_turns(entrants, compute.device, 1 if arguments.quick else harness.TURNS)
    rows = [
        {
            "form": name,
            "micro_batch": budget,
            **harness.summarize("seconds", [turn[name] for turn in turns]),
            **harness.summarize("time_ratio", [turn["plain"] / turn[name] for turn in turns]),
        }
        for name, budget in budgets.items()
    ]
    harness.print_table(f"PRIME's two updates: {workload.name}, {workload.problems} problems x 4", rows)
    print(f"\nThe gradients differ by {error:.1e}.")
    results = {"model": workload.name, "rows": rows, "gradient_error": error}
    harness.print_footer(arguments, compute, results | harness.copy_time_ratio(rows[-1]))


if __name__ == "__main__":
    main()
