import random
from collections import Counter
from dataclasses import replace

import pytest
from support import completion, random_groups

from tango_fast.algorithm.schedule import batch_rows, block_of, lr_factor, plan_step, staleness_of, steps_served
from tango_fast.config.load import build_config
from tango_fast.config.schema import ROLES
from tango_fast.errors import RunError
from tango_fast.model.packing import pack
from tango_fast.records import Attempt, Episode, Grade, ParsedSolution, Problem, Solution, Verdict, Verification
from tango_fast.trainer.micro_batches import balance_micro_batches, group_cost


def plans(**values):
    required = {"data.train": "x", "generator.model": "x", "verifier.model": "x"}
    config = build_config(required | {key.replace("__", "."): value for key, value in values.items()})
    return [plan_step(config, step) for step in range(1, config.run.steps + 1)]


def roles(steps):
    return "".join(plan.role[0] for plan in steps)


def test_the_recipe_has_300_generator_and_140_verifier_updates():
    steps = plans()
    assert roles(steps) == "v" * 40 + "gggv" * 100
    alphas = [plan.alpha for plan in steps if plan.role == "generator"]
    assert alphas == pytest.approx([0.1 * 0.01 ** (t / 300) for t in range(300)])
    assert {(p.role, p.solutions, p.verifications) for p in steps} == {("generator", 5, 1), ("verifier", 1, 5)}


def test_alpha_counts_from_the_end_of_the_generators_warm_up():
    steps = plans(
        run__steps=9, schedule__generator_warmup=2, schedule__verifier_warmup=1, schedule__generator_steps=2,
        schedule__verifier_steps=2, algorithm__alpha_schedule="linear", algorithm__alpha_min=0.02,
    )  # fmt: skip
    assert roles(steps) == "ggvggvvgg"
    assert [plan.alpha for plan in steps] == pytest.approx([0, 0, 0, 0.1, 0.08, 0, 0, 0.06, 0.04])
    assert [plan.verifications for plan in steps[:2]] == [0, 0]


@pytest.mark.parametrize(("schedule", "alpha"), [("constant", 0.1), ("exp", 0), ("linear", 0)])
def test_a_constant_alpha_and_one_of_0_stay_where_they_are(schedule, alpha):
    steps = plans(algorithm__alpha_schedule=schedule, algorithm__alpha=alpha)
    assert {plan.alpha for plan in steps if plan.role == "generator"} == {alpha}


def test_the_three_switches():
    assert {(p.role, p.alpha, p.verifications) for p in plans(verifier__enabled=False)} == {("generator", 0, 0)}
    assert {(p.role, p.alpha > 0) for p in plans(verifier__frozen=True)} == {("generator", True)}
    assert roles(plans(generator__frozen=True)) == "v" * 440


def test_each_step_tosses_its_own_coin_for_verifying():
    steps = plans(algorithm__verify_by_alpha=True, algorithm__alpha_min=0.01, verifier__frozen=True)
    verified = [bool(plan.verifications) for plan in steps]
    assert sum(verified) == pytest.approx(sum(plan.verify_chance for plan in steps), abs=30)
    assert verified != sorted(verified, reverse=True)  # one coin for the run would only choose where verifying ends


def test_sfts_learning_rate_rises_and_then_follows_a_cosine():
    shares = [lr_factor("cosine", warmup=2, done=done, total=6) for done in range(6)]
    assert shares == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_every_epoch_uses_each_problem_once_in_a_new_order():
    rows = [row for step in range(1, 8) for row in batch_rows(0, step, 6, 21)]
    assert sorted(rows[:21]) == sorted(rows[21:]) == list(range(21))
    assert rows[:21] != rows[21:] and rows[:6] != batch_rows(1, 1, 6, 21)


@pytest.mark.parametrize("seed", range(20))
def test_balancing_keeps_every_response_and_the_budget(seed):
    rng = random.Random(seed)
    groups = random_groups([[rng.randint(1, 90) for _ in range(4)] for _ in range(rng.randint(1, 30))], seed)
    ranks, budget = rng.randint(1, 5), rng.choice([40, 150, 1000])
    rounds = balance_micro_batches(groups, ranks, budget, 0.01)
    assert all(len(round_) == ranks and round_[0] for round_ in rounds)
    batches = [pack(batch) for round_ in rounds for batch in round_ if batch]
    assert all(len(batch.tokens) <= budget or len(batch.responses) == 1 for batch in batches)
    assert Counter(r for batch in batches for r in batch.responses) == Counter(r for g in groups for r in g.responses)


def test_ranks_get_equal_costs_on_long_tailed_lengths():
    rng = random.Random(0)
    groups = random_groups([[min(2048, int(rng.lognormvariate(6.3, 0.6))) for _ in range(5)] for _ in range(256)])
    costs = [
        [sum(group_cost(g, 7, 3e-5) for g in batch) for batch in round_]
        for round_ in balance_micro_batches(groups, 8, 16384, 3e-5)
    ]
    assert sum(map(max, costs)) < 1.03 * sum(map(sum, costs)) / 8


@pytest.mark.parametrize("role", ["generator", "verifier"])
def test_a_sample_older_than_the_schedule_allows_stops_the_run(role):
    def aged(age, **schedule):
        """Before step 9 each role has had four updates."""
        samples = {name: replace(completion([0]), version=4 - age if name == role else 4) for name in ROLES}
        verification = Verification(samples["verifier"], "", Verdict(None, None, 0))
        attempt = Attempt(Solution(samples["generator"], ParsedSolution(""), (), 0), Grade(0), None, (verification,))
        config = build_config({"schedule": {"verifier_warmup": 0, "generator_steps": 1} | schedule})
        return staleness_of(config, 9, [Episode(0, Problem("", ""), samples["generator"].tokens, (attempt,))])

    assert aged(0) == {"generator": 0, "verifier": 0}
    assert aged(2, mode="async", max_staleness=2)[role] == aged(2, steps_per_wake=3)[role] == 2
    for age, schedule in [(1, {}), (3, {"mode": "async", "max_staleness": 2}), (3, {"steps_per_wake": 3})]:
        with pytest.raises(RunError, match="updates old"):
            aged(age, **schedule)


def test_a_block_of_steps_ends_with_the_run():
    config = build_config({"run.steps": 10, "schedule.steps_per_wake": 4})
    assert [block_of(config, step) for step in range(1, 11)] == [range(1, 5)] * 4 + [range(5, 9)] * 4 + [
        range(9, 11)
    ] * 2


@pytest.mark.parametrize(("block", "ends"), [(1, [64, 128, 151]), (5, [60, 120, 155])])
def test_a_long_rollout_phase_ends_at_the_same_steps_wherever_a_run_resumes(block, ends):
    config = build_config({"run.steps": 200, "schedule.verifier_warmup": 150, "schedule.steps_per_wake": block})
    for first in range(1, ends[-1] + 1):
        assert steps_served(config, "generator", 0, first) == range(first, min(e for e in ends if e >= first) + 1)
