"""Real steps on two ranks, with real engines and graders. One run serves all the tests."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import distance, naive_update, plain_model, prepared, record_gradients, signs, tiny_config
from variants import run_variant, tokens

from tango_fast.commands.startup.build import build_trainer
from tango_fast.records import Group, Response
from tango_fast.runtime.distributed import launch

pytestmark = pytest.mark.slow

MODES = {
    "serial": {"schedule.mode": "serial", "memory.sharing": "none"},
    "overlap": {"memory.sharing": "engines"},
    "staleness 0": {"schedule.mode": "async", "schedule.max_staleness": 0, "memory.sharing": "verifier"},
    "async": {"schedule.mode": "async", "memory.sharing": "all"},
    "weighted async": {"schedule.mode": "async", "algorithm.importance_cap": 2.0, "memory.sharing": "all"},
}


def take_steps(world, job):
    steps = {}
    batch = job.problems.select(range(16))
    with build_trainer(world, job) as built:
        gradients = {role: record_gradients(policy) for role, policy in built.policies.items()}

        def take(name, numbers, changes, problems=batch):
            """Take these steps. Step 1 is the verifier's, and the next three are the generator's."""
            sizes = {"run.steps": numbers[-1], "algorithm.problems": len(problems)}
            config = job.config.with_overrides(sizes | changes)
            plan = replace(job.plan, sharing=changes.get("memory.sharing", job.plan.sharing))
            for role, step in run_variant(built, gradients, config, plan, numbers, problems).items():
                steps[f"{name} {role}"] = step

        for mode, changes in MODES.items():
            take(mode, [1, 2], changes)
        take("shuffled", [1], {"algorithm.shuffle_labels": True})
        hot = {"generator.temperature": 2.0}  # Equal samples are then rare.
        for number, seed in ((2, 0), (3, 0), (2, 1)):
            take(f"same {number} {seed}", [number], hot | {"run.seed": seed}, [job.problems[0]] * 4)
        take("one problem", [2], {}, [job.problems[0]])
    return steps


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    # The rates leave the weights as they are, so every step starts from the same ones. With four
    # verifications a solution and few sequences at a time, the verifier is sure to finish last.
    still = ["generator.lr=1e-30", "verifier.lr=1e-30", "algorithm.verifications=4", "engine.max_sequences=20"]
    config = tiny_config(folder, f"engine.kind={request.param}", "run.processes=2", "run.trace=true", *still)
    job = prepared(config)
    return SimpleNamespace(job=job, folder=folder, steps=launch(config.run, take_steps, job))


@pytest.mark.parametrize("role", ["generator", "verifier"])
@pytest.mark.parametrize("mode", list(MODES)[1:])
def test_every_mode_gives_serials_update_while_the_weights_stand_still(run, mode, role):
    serial, other = run.steps[f"serial {role}"], run.steps[f"{mode} {role}"]
    assert tokens(serial) == tokens(other)
    # Importance weights carry the sampler's rounding into the gradient, about 1e-5 of it.
    assert distance(other.grads, serial.grads) < (1e-4 if "algorithm.importance_cap" in MODES[mode] else 1e-5)
    assert other.stats.loss == pytest.approx(serial.stats.loss, abs=1e-6)
    assert other.stats.advantage_abs > 0.05 and other.stats.logprob_gap < 1e-4
    assert other.staleness == {"generator": 0, "verifier": "async" in mode and role == "generator"}


def count_overlaps(step, engine):
    """Count the stretches of the engine's decoding that overlapped a forward and backward pass on the same rank."""
    overlaps = 0
    for events in step.events:
        passes = [e for e in events if e["name"] == "forward and backward"]
        decodes = [e for e in events if e.get("cat") == engine]
        assert passes and decodes
        overlaps += sum(p["ts"] < d["ts"] + d["dur"] and d["ts"] < p["ts"] + p["dur"] for p in passes for d in decodes)
    return overlaps


def test_the_verifier_decodes_during_backward_only_in_overlap(run):
    assert count_overlaps(run.steps["overlap generator"], "verifier engine") > 0
    assert count_overlaps(run.steps["serial generator"], "verifier engine") == 0


def test_async_verifies_the_next_step_during_this_update(run):
    step = run.steps["async verifier"]
    later = [e for events in run.steps["async generator"].events for e in events if e["name"] == "wake verifier"]
    assert count_overlaps(step, "verifier engine") > 0 and not later


def expected_gradient(run, step, groups):
    config, folder = run.job.config, run.job.models.sources[step.plan.role].folder
    settings = config.roles[step.plan.role]
    models = plain_model(folder), plain_model(folder)
    return naive_update(*models, groups, settings, config.algorithm, step.plan.alpha)[0][2]


def test_a_generator_step_is_the_papers(run):
    step, groups = run.steps["overlap generator"], []
    for episode, problem in zip(step.episodes, run.job.problems, strict=False):
        responses = []
        for a in episode.attempts:
            right = f"\\boxed{{{problem.answer}}}" in a.solution.text
            step_rewards = tuple(signs(sample.verdict.judgements) for sample in a.verifications)
            assert len(step_rewards) == 4 * bool(a.solution.step_ends)
            responses.append(Response(a.solution.completion, float(right), 1, a.solution.step_ends, step_rewards))
        groups.append(Group(episode.index, episode.prompt, tuple(responses)))
    assert distance(step.grads, expected_gradient(run, step, groups)) < 1e-4


def test_a_verifier_step_is_the_papers_unless_its_labels_are_shuffled(run):
    step, groups = run.steps["overlap verifier"], []
    attempts = [attempt for episode in step.episodes for attempt in episode.attempts]
    grades = [attempt.grade.correct for attempt in attempts]
    raw = [(5 * grades.count(grade)) ** -0.5 for grade in grades]
    assert len(attempts) == 16 and len(set(raw)) == 2
    for index, attempt in enumerate(attempts):
        responses = []
        for sample in attempt.verifications:
            final, score = sample.verdict.final, sample.verdict.format_score
            reward = 0.0 if final is None else (final == grades[index]) + 0.8 * score
            responses.append(Response(sample.completion, reward, raw[index] * len(raw) / sum(raw)))
        groups.append(Group(index, attempt.verifier_prompt, tuple(responses)))
    assert distance(step.grads, expected_gradient(run, step, groups)) < 1e-4
    assert tokens(run.steps["shuffled verifier"]) == tokens(step)
    assert distance(run.steps["shuffled verifier"].grads, step.grads) > 0.1


def test_samples_differ_by_rank_member_step_and_seed(run):
    steps = [step for name, step in run.steps.items() if name.startswith("same")]
    samples = [tuple(a.solution.completion.tokens) for step in steps for e in step.episodes for a in e.attempts]
    assert len(samples) == 60 and len(set(samples)) > 50  # ignoring any one of the four would leave at most 40


def test_a_rank_with_no_problem_keeps_in_step(run):
    step = run.steps["one problem generator"]
    assert (len(step.episodes), step.stats.optimizer_steps) == (1, 1)
