"""A PRIME step's updates, ours against a plain form of PRIME's released recipe, both with full recomputation.

The rival repeats every prompt and holds whole logits, but has no padding. It makes the released recipe's passes:
the generator's old log-probs; the reward model and its reference for the rewards; both again for the reward model's
update; then the generator's update.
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
from benchmarks.plain import MicroBatch, micro_batches, only_logprobs, tuned
from benchmarks.update import STILL, drift, gradient_of, our_update
from benchmarks.workload import workload_for
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.config.schema import Config, RunConfig
from tango_fast.records import (
    Attempt,
    Episode,
    Grade,
    Group,
    ParsedSolution,
    Problem,
    Response,
    Solution,
    StepPlan,
)
from tango_fast.runtime.distributed import single_process_world
from tango_fast.scorers.prime import Prime
from tango_fast.trainer.policy import Policy

CONFIG = Config().with_overrides({"verifier.kind": "prime", "algorithm.kl_coef": 0, "algorithm.entropy_coef": 0})


def ours(generator: Policy, reward_model: Policy, groups: Sequence[Group]) -> None:
    episodes = []
    plan = StepPlan(1, "generator", 0, 0, 0.0)
    for group in groups:
        attempts = tuple(
            Attempt(Solution(r.completion, ParsedSolution(""), (), 0), Grade(r.reward)) for r in group.responses
        )
        episodes.append(Episode(group.index, Problem("", ""), group.prompt, attempts))
    scorer = Prime(CONFIG, ClassAverages(), reward_model, prompter=None)  # type: ignore[arg-type]  # no text is read
    our_update(
        generator, scorer.score_batch(plan, episodes).groups, replace(CONFIG.algorithm, problems=len(groups)), 0.0
    )


def plain(generator: Policy, reward_model: Policy, groups: Sequence[Group]) -> None:
    compute = generator.world.compute
    batches = [MicroBatch(samples, compute) for samples in micro_batches(groups, generator.plan.micro_batch_tokens)]

    def logprobs(model: Any, batch: MicroBatch) -> Tensor:
        def head(hidden: Tensor, weight: Tensor) -> Tensor:
            return tuned(only_logprobs, compute.device)(hidden @ weight.T, batch.following)[batch.rows]

        return model(batch.tokens, batch.positions, batch.attend, head)

    def log_ratios(batch: MicroBatch) -> Sequence[Tensor]:
        with torch.no_grad():
            reference = logprobs(reward_model.reference, batch)
        return (logprobs(reward_model.model, batch) - reference).split(list(map(len, batch.responses)))

    with torch.no_grad():
        olds = [logprobs(generator.model, batch) for batch in batches]
        q = {r: each for batch in batches for r, each in zip(batch.responses, log_ratios(batch), strict=True)}
    for batch in batches:
        sums = torch.stack([each.sum() for each in log_ratios(batch)])
        labels = sums.new_tensor([response.reward for response in batch.responses])
        binary_cross_entropy_with_logits(CONFIG.verifier.beta * sums, labels, reduction="sum").backward()
    reward_model.step(len(q))
    advantages = _advantages(groups, q)
    for batch, old in zip(batches, olds, strict=True):
        own = torch.cat([advantages[r] for r in batch.responses])
        ratio = (logprobs(generator.model, batch) - old).exp()
        torch.maximum(-own * ratio, -own * ratio.clamp(0.8, 1.2)).sum().backward()
    generator.step(sum(map(len, q)))


def _advantages(groups: Sequence[Group], q: dict[Response, Tensor]) -> dict[Response, Tensor]:
    def later_sums(rewards: Tensor) -> Tensor:
        return rewards.flip(0).cumsum(0).flip(0)

    largest = torch.stack([later_sums(each).abs().max() for each in q.values()]).max() + 1e-6
    returns = {}
    for group in groups:
        n = len(group.responses)
        outcomes = sum(response.reward for response in group.responses)
        means = sum(q[response].mean() / largest for response in group.responses)
        for r in group.responses:
            returns[r] = (n * r.reward - outcomes + later_sums(n * q[r] / largest - means)) / (n - 1)
    tokens = torch.cat(list(returns.values()))
    return {response: (each - tokens.mean()) / (tokens.var() + 1e-8).sqrt() for response, each in returns.items()}


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = workload_for(world.compute, arguments.quick)
        compute = world.compute
        source = workload.model(Path(folder), compute)
        policies = [Policy(source, STILL, world, with_reference=reference) for reference in (False, True)]
        drift(policies[1].model)
        groups = [replace(group, responses=group.responses[:4]) for group in workload.batch("generator", 0)]

        def run(step: Any, budget: int) -> None:
            for policy in policies:
                policy.plan = replace(policy.plan, micro_batch_tokens=budget)
            step(*policies, groups)

        error = 0.0
        limit = 1e-3 if compute.dtype == torch.float32 else 0.1
        for policy in policies:
            found, expected = (gradient_of(policy, partial(run, step, workload.budgets[0])) for step in (ours, plain))
            error = max(error, harness.require_same("the plain form", found, expected, limit))
        sizes = workload.budgets[:2] if compute.device.type == "cuda" else workload.budgets
        budgets = {}
        for step in (plain, ours):
            tried = {size: harness.seconds(partial(run, step, size), compute.device) for size in sizes}
            budgets[step] = min(tried, key=tried.__getitem__)
        entrants = {step.__name__: partial(run, step, budget) for step, budget in budgets.items()}
        turns = [harness.race(entrants, compute.device, 1) for _ in range(1 if arguments.quick else harness.TURNS)]
    rows = [
        {
            "form": name,
            "micro_batch": budget,
            **harness.median_and_range("seconds", [turn[name] for turn in turns]),
            **harness.median_and_range("time_ratio", [turn["plain"] / turn[name] for turn in turns]),
        }
        for name, budget in zip(entrants, budgets.values(), strict=True)
    ]
    harness.print_table(f"PRIME's two updates: {workload.name}, {workload.problems} problems x 4", rows)
    print(f"\nThe gradients differ by {error:.1e}.")
    figures = {"model": workload.name, "rows": rows, "gradient_error": error}
    harness.finish(arguments, compute, figures | harness.renamed(rows[-1], "time_ratio", "time_ratio"))


if __name__ == "__main__":
    main()
