"""Real steps on two ranks, with real engines and graders. One run serves all the tests."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import distance, naive_update, plain_model, record_gradients, tiny_config

from tango_fast.preflight import prepare
from tango_fast.ranks import launch
from tango_fast.records import Group, Response
from tango_fast.rewards import ClassAverages
from tango_fast.schedule import plan_step
from tango_fast.train import assembled

VERIFIER_STEP, GENERATOR_STEP = 1, 2


def take_steps(world, job):
    config, problems, steps = job.config, job.problems[:16], {}
    with assembled(world, job) as (scheduler, policies):
        gradients = {role: record_gradients(policy) for role, policy in policies.items()}

        def step(name, number, config, problems):
            scheduler._config, scheduler._averages = config, ClassAverages()
            plan = plan_step(config, number)
            with scheduler._trace.span(name):
                episodes, stats = scheduler.step(plan, problems)
            episodes.sort(key=lambda episode: episode.index)
            steps[name] = SimpleNamespace(plan=plan, episodes=episodes, stats=stats, grads=gradients[plan.role][-1])

        for mode in ("serial", "overlap"):
            in_mode = replace(config, schedule=replace(config.schedule, mode=mode))
            step(f"{mode} verifier", VERIFIER_STEP, in_mode, problems)
            step(f"{mode} generator", GENERATOR_STEP, in_mode, problems)
        shuffled = replace(config, algorithm=replace(config.algorithm, shuffle_labels=True))
        step("shuffled", VERIFIER_STEP, shuffled, problems)
        hot = replace(config.generator, temperature=2.0)  # equal samples are then rare
        scheduler.voices["generator"] = replace(scheduler.voices["generator"], settings=hot)
        for number, seed in ((2, 0), (3, 0), (2, 1)):
            step(f"same {number} {seed}", number, replace(config, run=replace(config.run, seed=seed)), problems[:1] * 4)
        step("one problem", GENERATOR_STEP, config, problems[:1])
    return steps


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    # The rates leave the weights as they are, so every step starts from the same ones. With four
    # verifications a solution and few sequences at a time, the verifier is sure to finish last.
    still = ["generator.lr=1e-30", "verifier.lr=1e-30", "algorithm.verifications=4", "engine.max_sequences=20"]
    config = tiny_config(folder, f"engine.kind={request.param}", "run.processes=2", "run.trace=true", *still)
    job = prepare(config)
    return SimpleNamespace(job=job, folder=folder, steps=launch(config.run, take_steps, job))


def tokens(step):
    attempts = [attempt for episode in step.episodes for attempt in episode.attempts]
    return [sample.completion.tokens.tolist() for a in attempts for sample in (a.solution, *a.verifications)]


@pytest.mark.parametrize("role", ["generator", "verifier"])
def test_overlap_gives_the_same_update_as_serial(run, role):
    serial, overlap = run.steps[f"serial {role}"], run.steps[f"overlap {role}"]
    assert tokens(serial) == tokens(overlap)
    assert distance(overlap.grads, serial.grads) < 1e-5
    assert overlap.stats.loss == pytest.approx(serial.stats.loss, abs=1e-6)
    assert overlap.stats.advantage_abs > 0.05 and overlap.stats.logprob_gap < 1e-4


def test_the_verifier_decodes_during_backward_only_in_overlap(run):
    def at_once(mode):
        found = 0
        for rank in (0, 1):
            events = [e for e in json.loads((run.folder / f"trace-{rank}.json").read_text()) if e["ph"] == "X"]
            (step,) = (e for e in events if e["name"] == f"{mode} generator")
            events = [e for e in events if step["ts"] <= e["ts"] <= step["ts"] + step["dur"]]
            passes = [e for e in events if e["name"] == "forward and backward"]
            decodes = [e for e in events if e["cat"] == "verifier engine"]
            assert passes and decodes
            found += sum(p["ts"] < d["ts"] + d["dur"] < p["ts"] + p["dur"] for p in passes for d in decodes)
        return found  # verifications that finished while the same rank was in forward or backward

    assert at_once("overlap") > 0 == at_once("serial")


def expected_gradient(run, step, groups):
    config, folder = run.job.config, run.job.sources[step.plan.role].folder
    settings = config.roles[step.plan.role]
    models = plain_model(folder), plain_model(folder)
    return naive_update(*models, groups, settings, config.algorithm, step.plan.alpha)[0][2]


def test_a_generator_step_is_the_papers(run):
    step, groups = run.steps["overlap generator"], []
    for episode, problem in zip(step.episodes, run.job.problems, strict=False):
        responses = []
        for a in episode.attempts:
            right = f"\\boxed{{{problem.answer}}}" in a.solution.text
            judgements = tuple(sample.verdict.judgements for sample in a.verifications)
            assert len(judgements) == 4 * bool(a.solution.step_ends)
            responses.append(Response(a.solution.completion, float(right), 1, a.solution.step_ends, judgements))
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
    assert tokens(run.steps["shuffled"]) == tokens(step)
    assert distance(run.steps["shuffled"].grads, step.grads) > 0.1


def test_fault_7_samples_differ_by_rank_member_step_and_seed(run):
    steps = [step for name, step in run.steps.items() if name.startswith("same")]
    samples = [tuple(a.solution.completion.tokens) for step in steps for e in step.episodes for a in e.attempts]
    assert len(samples) == 60 and len(set(samples)) > 50  # ignoring any one of the four would leave at most 40


def test_fault_10_a_rank_with_no_problem_keeps_in_step(run):
    step = run.steps["one problem"]
    assert (len(step.episodes), step.stats.optimizer_steps) == (1, 1)
