"""The real scheduler on a virtual clock. The cost models assert the rules of sleeping and of collectives."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.simulation.__main__ import simulate
from benchmarks.simulation.clock import Deadlock
from benchmarks.simulation.cluster import Cluster
from benchmarks.simulation.parts import VirtualEngine
from tango_fast.algorithm.schedule import oldest_version, version_at
from tango_fast.config.load import build_config, load_config
from tango_fast.config.schema import ROLES
from tango_fast.engines.spec import ACCEPTANCE
from tango_fast.errors import StepFailed
from tango_fast.model.find import find_model_info
from tango_fast.plan import PHASES
from tango_fast.planning.choose import make_plan, overhead_bytes
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.records import Completion, Grade, Request
from tango_fast.rollout.episodes import Rollout
from tango_fast.rollout.requests import RequestTable
from tango_fast.runtime import signals
from tango_fast.trainer.update import Update

SMALL, LARGE = (find_model_info(f"Qwen/Qwen2.5-{size}") for size in ("1.5B", "7B"))
SPLIT = {"schedule.split": True, "schedule.mode": "overlap", "memory.sharing": "none"}


@pytest.fixture(autouse=True)
def one_core():
    """The ranks' threads take turns, which is slow between cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[os.getpid() % len(cores)]})
    yield
    os.sched_setaffinity(0, cores)


def seeds(quick, total):
    return [pytest.param(seed, marks=[pytest.mark.slow] if seed >= quick else []) for seed in range(total)]


def cluster_for(values, ranks, infos=(SMALL, SMALL), gib=80, mps=False):
    small = {"algorithm.problems": 6, "run.steps": 9, "schedule.verifier_warmup": 1, "schedule.split": False}
    config = build_config(small | {"engine.tensor_parallel": 1} | values)
    infos, hardware = (
        dict(zip(config.roles, infos, strict=False)),
        Hardware(ranks, ranks, gib * GIB, 2**41, concurrent=mps),
    )
    forecast = make_plan(config, infos, hardware)
    return Cluster(config, infos, hardware, scale=0.05, plan=forecast.plan), forecast


def random_values(rng):
    mode, estimator = (
        rng.choice(["serial", "overlap", "overlap", "async", "async"]),
        rng.choice(["grpo", "reinforce_pp"]),
    )
    problems = rng.randint(1, 9)
    values = {
        "run.seed": rng.randrange(1000),
        "run.steps": rng.randint(1, 10),
        "schedule.mode": mode,
        "schedule.max_staleness": rng.randint(0, 3),
        "schedule.generator_warmup": rng.randint(0, 2),
        "schedule.verifier_warmup": rng.randint(0, 3),
        "schedule.generator_steps": rng.randint(1, 3),
        "schedule.verifier_steps": rng.randint(1, 2),
        "algorithm.estimator": estimator,
        "algorithm.problems": problems,
        "algorithm.group_size": rng.randint(2, 3),
        "algorithm.verifications": rng.randint(1, 2),
        "algorithm.mini_batches": rng.randint(1, min(2, problems)),
        "algorithm.verify_share": rng.choice([1, 0.5]) if estimator == "grpo" else 1,
        "verifier.max_prompt_tokens": rng.choice([4096, 4096, 70, 1]),  # some solutions are too long, or all
        "generator.micro_batch_tokens": rng.choice([64, 4096]),
        "engine.max_sequences": rng.choice([1, 4, 256]),
        "memory.sharing": rng.choice(list(PHASES)) if mode == "overlap" else "auto",
        "memory.offload": rng.choice(["none", "idle_role"]),
        "schedule.steps_per_wake": 1 if mode == "async" else rng.choice([1, 1, 2, 4]),
        "algorithm.verify_by_alpha": rng.random() < 0.3,
    }
    return values | rng.choice(
        [{}] * 5 + [{"verifier.enabled": False}, {"verifier.frozen": True}, {"generator.frozen": True}]
    )


def samples(result, role):
    attempts = [attempt for episode in result.episodes for attempt in episode.attempts]
    found = [a.solution for a in attempts] if role == "generator" else [v for a in attempts for v in a.verifications]
    return [sample.completion for sample in found]


def random_split(rng):
    """The values, and the number of ranks."""
    values = random_values(rng) | SPLIT | {"verifier.enabled": True}
    ranks, values["memory.shard_ranks"] = rng.choice([(2, 1), (3, 1), (4, 1), (4, 2), (6, 2), (8, 4)])
    return values, ranks


def random_colocated(rng):
    return random_values(rng), rng.choice([1, 2, 3, 5, 8])


def random_tensor_parallel(rng):
    """Return the values and the number of ranks, with engines that span several ranks and sometimes with a split."""
    ranks, shard_ranks, size = rng.choice([(2, 2, 2), (4, 1, 2), (4, 2, 2), (4, 2, 4), (6, 2, 2), (8, 2, 4), (8, 4, 2)])
    values = random_values(rng) | {"memory.shard_ranks": shard_ranks, "engine.tensor_parallel": size}
    return values | (SPLIT | {"verifier.enabled": True} if ranks > size and rng.random() < 0.5 else {}), ranks


@pytest.mark.parametrize("seed", seeds(25, 60))
@pytest.mark.parametrize("draw", [random_colocated, random_split, random_tensor_parallel])
def test_no_deadlock_and_no_sample_lost_used_twice_or_too_stale(draw, seed):
    rng = random.Random(seed)
    values, count = draw(rng)
    cluster, _ = cluster_for(values, count)  # often more ranks than problems
    cluster.grade = lambda *case: cluster.clock.timer(rng.expovariate(rng.choice([1, 100])), Grade(rng.random() < 0.5))
    config, ranks = cluster.config, cluster.run(limit=2000)
    results = ranks[0].results
    for result in results:
        assert [episode.index for episode in result.episodes] == list(range(config.algorithm.problems))
        assert {len(episode.attempts) for episode in result.episodes} == {result.plan.solutions}
    for role in config.roles:
        sampled = Counter(sample for rank in ranks for sample in rank.engines[role].sampled)
        assert sampled == Counter(sample for result in results for sample in samples(result, role))
        trained = Counter(sample for rank in ranks for sample in rank.policies[role].trained)
        assert trained == Counter(s for result in results if result.plan.role == role for s in samples(result, role))
        for result in results:
            ages = [version_at(config, role, result.plan.step) - sample.version for sample in samples(result, role)]
            assert all(0 <= age <= config.schedule.staleness for age in ages)
            if not config.schedule.async_staleness:  # so it does not depend on the mode, or on who finishes first
                assert {s.version for s in samples(result, role)} <= {oldest_version(config, role, result.plan.step)}
            assert result.staleness[role] == max(ages, default=0)


def test_a_lost_episode_would_show_as_a_deadlock(monkeypatch):
    take = Rollout.take_finished

    def losing(rollout):
        finished = take(rollout)
        return replace(finished, episodes=[episode for episode in finished.episodes if episode.index != 3])

    monkeypatch.setattr(Rollout, "take_finished", losing)
    with pytest.raises(Deadlock):
        cluster_for({}, ranks=2)[0].run(limit=30)


@pytest.mark.parametrize("content", [Request, Completion])
def test_a_lost_remote_request_would_show_as_a_deadlock(monkeypatch, content):
    deliver = RequestTable.deliver

    def losing(table, messages):
        deliver(table, messages[isinstance(messages[0].content, content) :])

    monkeypatch.setattr(RequestTable, "deliver", losing)
    with pytest.raises(Deadlock):
        cluster_for(SPLIT, ranks=2)[0].run(limit=30)


def trained_on(ranks):
    """Each step's problems and the lengths of its samples, which follow from their seeds."""
    steps = []
    for result in ranks[0].results:
        lengths = [len(sample.tokens) for role in ROLES for sample in samples(result, role)]
        steps.append(([episode.problem for episode in result.episodes], lengths, result.stats.tokens, result.staleness))
    return steps


@pytest.mark.parametrize("seed", seeds(6, 12))
def test_a_split_has_serials_samples_and_each_half_samples_only_for_its_role(seed):
    values, count = random_split(random.Random(seed))
    values |= {"algorithm.keep_accuracy": [0.1, 1.0] if seed % 2 else [0.0, 1.0], "algorithm.max_batches": 100}
    ranks = cluster_for(values, count)[0].run()
    serial = cluster_for(values | {"schedule.mode": "serial", "schedule.split": False}, count)[0].run()
    assert trained_on(ranks) == trained_on(serial)
    solvers = count // values["memory.shard_ranks"] // 2 * values["memory.shard_ranks"]
    assert not any(rank.engines["verifier"].wakes for rank in ranks[:solvers])
    assert not any(rank.engines["generator"].wakes for rank in ranks[solvers:])


@pytest.mark.parametrize("seed", seeds(6, 12))
def test_engines_that_span_ranks_give_the_samples_of_engines_on_one(seed):
    values, count = random_tensor_parallel(random.Random(seed))
    values |= {"schedule.mode": "overlap"} if values["schedule.mode"] == "async" else {}  # Its staleness may vary.
    alone = cluster_for(values | {"engine.tensor_parallel": 1}, count)[0].run()
    assert trained_on(cluster_for(values, count)[0].run()) == trained_on(alone)


def test_in_a_split_the_solvers_do_most_of_the_training_and_a_problem_has_one_verifying_rank():
    values = {"algorithm.problems": 32, "run.steps": 1, "schedule.verifier_warmup": 0, "engine.max_sequences": 8}
    ranks = cluster_for(SPLIT | values | {"algorithm.verifications": 2}, ranks=4)[0].run()
    trained = [len(rank.policies["generator"].trained) for rank in ranks]
    assert sum(trained[:2]) > 2 * sum(trained[2:])
    (result,) = ranks[0].results
    for episode in result.episodes:
        engine = ranks[2 + episode.index % 2].engines["verifier"]
        assert set(samples(replace(result, episodes=[episode]), "verifier")) <= set(engine.sampled)


@pytest.mark.parametrize("seed", seeds(4, 8))
def test_a_stop_at_any_moment_of_a_split_reaches_every_rank_in_the_same_round(monkeypatch, seed):
    rng = random.Random(seed)
    values, count = random_split(rng)
    moment = rng.uniform(0, 0.8) * cluster_for(values, count)[0].run()[0].seconds
    cluster, _ = cluster_for(values, count)
    monkeypatch.setattr(signals, "stop_signal", lambda: cluster.clock.now > moment)
    run_rank = cluster._rank

    def until_stopped(number):
        with pytest.raises(signals.Interrupted):
            run_rank(number)
        return cluster.clock.now

    cluster._rank = until_stopped
    assert len(set(cluster.run())) == 1


def test_staleness_0_is_overlap_and_more_is_used():
    runs = [
        cluster_for(values, ranks=3, mps=True)[0].run()[0]
        for values in ({}, *({"schedule.mode": "async", "schedule.max_staleness": n} for n in (0, 1, 2)))
    ]
    assert runs[0].seconds == runs[1].seconds > runs[2].seconds
    assert [max(max(result.staleness.values()) for result in run.results) for run in runs] == [0, 0, 1, 2]


@pytest.mark.parametrize("mode", [*({"memory.sharing": name} for name in PHASES), {"schedule.mode": "serial"}], ids=str)
@pytest.mark.parametrize(
    ("values", "sampling"),
    [
        ({}, "v.ggv.gg"),
        ({"schedule.verifier_warmup": 5}, "v.....gg"),
        ({"generator.frozen": True}, "v......."),
        ({"schedule.steps_per_wake": 4}, "v...v..."),
    ],
)
def test_steps_that_may_sample_from_the_same_weights_share_a_rollout_phase(mode, values, sampling):
    (rank,) = cluster_for(mode | values | {"run.steps": 8}, ranks=1)[0].run()
    assert rank.engines["generator"].wakes == len(sampling.replace(".", ""))
    if mode.get("memory.sharing") != "all":  # where the engine may go on during the update
        assert "".join(r.plan.role[0] if r.work["generator"].passes else "." for r in rank.results) == sampling
    assert sum(result.work["generator"].passes for result in rank.results) == rank.engines["generator"].work.passes


@pytest.mark.parametrize(
    "mode", [{}, {"schedule.mode": "serial"}, {"schedule.mode": "async"}, {"schedule.steps_per_wake": 3}], ids=str
)
def test_the_groups_kept_by_accuracy_are_the_same_on_any_ranks_and_only_they_are_verified(mode):
    batches = []
    for count in (1, 4):
        ranks = cluster_for(mode | {"algorithm.keep_accuracy": [0.3, 0.5], "run.steps": 5}, count)[0].run()
        results = ranks[0].results
        batches.append([[episode.problem for episode in result.episodes] for result in results])
        assert {len(batch) for batch in batches[-1]} == {6} and len(set(batches[-1][1])) == 6
        for result in results[1:4]:
            assert {sum(a.grade.correct for a in episode.attempts) for episode in result.episodes} == {2}
        sampled = {role: sum(len(rank.engines[role].sampled) for rank in ranks) for role in ("generator", "verifier")}
        assert sampled["verifier"] == 5 * 6 * 5
        assert sampled["generator"] == 2 * 6 + 3 * 6 * 5 + 5 * sum(len(result.dropped) for result in results) > 200
    assert batches[0] == batches[1]


def test_a_failed_grading_is_no_verifiers_label():
    cluster, _ = cluster_for({"run.steps": 1, "algorithm.problems": 12}, ranks=1)
    cluster.grade = lambda problem, solution: cluster.clock.timer(
        0.1, Grade(0.0, ("graded", "timeout", "error")[len(solution.text) % 3])
    )
    (rank,) = cluster.run()
    known = [episode for episode in rank.results[0].episodes if episode.attempts[0].grade.status == "graded"]
    assert set(rank.policies["verifier"].trained) == set(samples(replace(rank.results[0], episodes=known), "verifier"))
    assert 0 < len(known) < 12


@pytest.mark.parametrize(("seconds", "early"), [(0.05, False), (5.0, True)])
def test_the_update_begins_without_the_last_grade_only_if_that_is_slow(monkeypatch, seconds, early):
    values = {"verifier.enabled": False, "memory.sharing": "none", "run.steps": 1, "algorithm.problems": 12}
    cluster, _ = cluster_for(values, ranks=2)
    delays = iter([0.0] * 59 + [seconds])
    cluster.grade = lambda *case: cluster.clock.timer(next(delays), Grade(1.0))
    rounds = []
    backward_on = Update.backward_on
    monkeypatch.setattr(Update, "backward_on", lambda *arguments: rounds.append(backward_on(*arguments)))
    cluster.run()
    assert bool(rounds) == early


def test_data_that_cannot_fill_a_batch_stops_with_advice():
    cluster, _ = cluster_for({"algorithm.keep_accuracy": [0.2, 0.8], "algorithm.max_batches": 3}, ranks=2)
    cluster.grade = lambda *case: cluster.clock.timer(0.1, Grade(1.0))
    with pytest.raises(StepFailed, match=r"step 2 kept 0 of the 6 groups .* from 18 problems.* 18 above .* harder"):
        cluster.run()


def test_a_problems_requests_all_go_to_one_rank():
    ranks = cluster_for({"run.steps": 2}, ranks=4)[0].run()
    for result in ranks[0].results:
        for episode in result.episodes:
            for role, engine in ranks[episode.index % 4].engines.items():
                assert set(samples(replace(result, episodes=[episode]), role)) <= set(engine.sampled)


def ledger_peak(cluster):
    return overhead_bytes(cluster.roles) + max(rank.ledger.peak for rank in cluster.run())


@pytest.mark.parametrize("seed", seeds(8, 20))
def test_no_phase_order_exceeds_the_budget(seed):
    rng = random.Random(seed)
    values = random_values(rng) | {"generator.micro_batch_tokens": 0, "engine.max_sequences": 256}
    values["memory.offload"] = rng.choice(["none", "idle_role", "optimizer"])
    if seed % 4 == 3:
        values |= SPLIT | {"verifier.enabled": True}
    infos = rng.choice([(LARGE, LARGE), (LARGE, SMALL), (SMALL, LARGE)])
    cluster, plan = next(pair for gib in range(30, 130, 5) if (pair := cluster_for(values, 8, infos, gib))[1].fits)
    assert ledger_peak(cluster) <= plan.peak * (1 + 1e-9) < plan.hardware.device_bytes


@pytest.mark.parametrize(("sizes", "ranks"), [(("32B", "32B"), 32), (("72B", "7B"), 64)], ids=str)
def test_large_models_stay_within_their_plan_with_engines_on_four_gpus(sizes, ranks):
    config = build_config({"run.steps": 2, "schedule.verifier_warmup": 1, "algorithm.problems": 16})
    infos = {role: find_model_info(f"Qwen/Qwen2.5-{size}") for role, size in zip(ROLES, sizes, strict=True)}
    hardware = Hardware(ranks, 8, 80 * GIB, 2**40)
    estimate = make_plan(load_config("paper"), infos, hardware)
    assert estimate.fits and estimate.plan.tensor_parallel == 4
    assert ledger_peak(Cluster(config, infos, hardware, scale=0.05, plan=estimate.plan)) == pytest.approx(estimate.peak)


def test_the_ledger_reaches_the_plan_and_catches_a_broken_rule(monkeypatch):
    def planned():
        return cluster_for({"memory.sharing": "engines", "memory.offload": "idle_role"}, 8, (LARGE, LARGE))

    cluster, plan = planned()
    assert ledger_peak(cluster) == pytest.approx(plan.peak)
    cluster, _ = planned()
    with monkeypatch.context() as patch:
        patch.setitem(PHASES, "engines", PHASES["all"])
        assert ledger_peak(cluster) > plan.hardware.device_bytes
    monkeypatch.setattr(VirtualEngine, "pause", lambda engine: None)
    with pytest.raises(AssertionError, match="may allocate while the generator engine falls asleep"):
        planned()[0].run()


def test_speculation_leaves_the_samples_as_they_are_and_takes_fewer_passes():
    plain, drafted = (cluster_for({"engine.speculation": on, "run.steps": 2}, 2)[0].run() for on in (False, "auto"))
    assert trained_on(plain) == trained_on(drafted)
    passes = [ranks[0].engines["verifier"].work.passes for ranks in (plain, drafted)]
    assert passes[0] / passes[1] == pytest.approx(1 + sum(ACCEPTANCE), rel=0.05)  # few requests, so long drafts
    assert drafted[0].seconds < plain[0].seconds


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (8, {}),
        (4, {"generator.lora_rank": 32, "verifier.lora_rank": 32}),
        pytest.param(16, {"memory.network_gbit": 25}, marks=pytest.mark.slow),
        pytest.param(8, {"verifier.frozen": True}, marks=pytest.mark.slow),
        pytest.param(8, {"algorithm.verify_share": 0.5}, marks=pytest.mark.slow),
        pytest.param(8, {"algorithm.estimator": "reinforce_pp"}, marks=pytest.mark.slow),
        pytest.param(8, {"algorithm.problems": 256}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_default_plan_is_never_slower_than_serial(ranks, changes):
    serial, default = (
        simulate(ranks, mode, 3, changes={"algorithm.problems": 32} | changes) for mode in ("serial", "overlap")
    )
    assert default["simulated_seconds"] <= serial["simulated_seconds"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [16, pytest.param(32, marks=pytest.mark.long)])
def test_the_split_is_the_default_on_several_nodes_and_gains_about_what_was_planned(ranks):
    serial, default = (simulate(ranks, mode, 4) for mode in ("serial", "overlap"))
    assert default["split"] and serial["simulated_seconds"] > 1.15 * default["simulated_seconds"]
    for row in (serial, default):
        assert row["planned_seconds"] == pytest.approx(row["simulated_seconds"], rel=0.12)


@pytest.mark.slow
def test_with_mps_overlap_comes_near_the_critical_path_and_without_it_sharing_wins_nothing():
    assert 1 <= simulate(8, "overlap", 2, mps=True)["over_the_bound"] < 1.15
    serial, shared = simulate(8, "serial", 2), simulate(8, "overlap", 2, sharing="engines")
    assert shared["simulated_seconds"] > 0.93 * serial["simulated_seconds"]
    assert serial["planned_seconds"] == pytest.approx(serial["simulated_seconds"], rel=0.1)


@pytest.mark.slow
def test_four_steps_per_rollout_phase_take_under_two_fifths_of_the_passes_on_the_recipes_lengths():
    one, four = (simulate(8, "serial", 4, per_wake=n)["engine_passes"] for n in (1, 4))
    assert one > 2.5 * four
