"""`plan --measure` does the work of a real step, and the GPU check's use of it fits its time limit."""

from dataclasses import replace

import pytest
from support import tiny_config

from benchmarks import gpu_check
from benchmarks.simulation.cluster import Cluster
from tango_fast.cli import main
from tango_fast.commands.plan_measure import (
    _time_first_cycle,
    choose_candidates,
    in_steady_state,
    predicted_seconds,
    timed_steps,
    warm_up_steps,
)
from tango_fast.commands.plan_scripted import LengthScript, RandomSource, scripted_job
from tango_fast.commands.startup.preflight import detect_hardware
from tango_fast.config.load import load_config
from tango_fast.engines.client import Engine
from tango_fast.model.find import find_model_info
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.lengths import expected_lengths
from tango_fast.text.parsing import VERIFICATION_END

H100S = Hardware(8, 8, 79.2 * GIB, 8 * 128 * GIB, concurrent=False)
# Allowances, in seconds. On an H100, a 7B engine started in 65 with a cold cache.
IMPORTS = 30  # the command and its worker, and planning
VLLM_START = 80  # imports, compiling with a cold cache, and capturing CUDA graphs
LOADING = 30  # both roles' random shards, and pinning the host's copies


def planned(config, hardware):
    config = config.with_overrides({"schedule.split": False, "engine.tensor_parallel": 1})  # as for one played rank
    shapes = dict.fromkeys(config.roles, find_model_info(config.verifier.model))
    (plan,) = choose_candidates(config, shapes, hardware, 1)
    return in_steady_state(config).with_overrides(plan.settings), shapes


def simulated(config, shapes, hardware, steps, script=None):
    plan = make_plan(config, shapes, replace(hardware, ranks=config.memory.shard_ranks)).plan  # also of a played rank
    return Cluster(
        config.with_overrides({"run.steps": steps}),
        shapes,
        hardware,
        script=script,
        plan=replace(plan, ranks=hardware.ranks),
    ).run()[0]


def verifications_of(result):
    return [each for episode in result.episodes for attempt in episode.attempts for each in attempt.verifications]


@pytest.mark.parametrize("changes", [[], ["algorithm.verify_share=0.7", "algorithm.verifications=2"]], ids=str)
def test_the_played_rank_makes_the_passes_of_the_clusters_slowest(changes):
    four = replace(H100S, ranks=4, node_ranks=4)
    config, shapes = planned(
        load_config("paper", ["algorithm.problems=16", "engine.speculation=false", *changes]), four
    )
    script = LengthScript(config, played_ranks=4)
    own = config.with_overrides({"algorithm.problems": script.problems})
    one = replace(four, ranks=1)

    slowest = [
        {role: work.passes for role, work in result.work.items()}
        for result in simulated(config, shapes, four, 4).results
    ]
    played = [
        {role: work.passes for role, work in result.work.items()}
        for result in simulated(own, shapes, one, 4, script).results
    ]
    unscripted = [
        {role: work.passes for role, work in result.work.items()} for result in simulated(own, shapes, one, 4).results
    ]
    assert played == slowest
    assert sum(sum(each.values()) for each in unscripted) < 0.9 * sum(sum(each.values()) for each in slowest)


def test_the_played_rank_has_one_longer_response_and_the_others_as_drawn():
    config, shapes = planned(load_config("paper", []), H100S)
    own = config.with_overrides({"algorithm.problems": 32})
    one = replace(H100S, ranks=1)
    lengths = [
        sorted(len(each.completion.tokens) for each in verifications_of(simulated(own, shapes, one, 1, s).results[0]))
        for s in (None, LengthScript(config, played_ranks=8))
    ]
    assert lengths[0][:-1] == lengths[1][:-1] and lengths[0][-1] < lengths[1][-1]


def test_the_gpu_checks_plan_part_fits_its_limit():
    _, arguments = gpu_check.PARTS["plan"]
    assert {"--gpus=8", "--candidates=1"} <= set(arguments)
    config, shapes = planned(load_config(arguments[arguments.index("plan") + 1], []), H100S)
    warm_up, cycle = predicted_seconds(config, shapes, H100S)
    assert IMPORTS + 2 * VLLM_START + LOADING + warm_up + cycle < gpu_check.LIMIT_SECONDS < 590

    script = LengthScript(config, 8, warm_up_steps(config))
    own = config.with_overrides({"algorithm.problems": script.problems})
    rank = simulated(own, shapes, replace(H100S, ranks=1), timed_steps(config)[-1], script)
    assert rank.seconds == pytest.approx(warm_up + cycle, rel=0.1)  # the script is what was predicted


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_timed_verifications_are_watched_for_a_stop_text_and_keep_their_lengths(world, tmp_path, monkeypatch, engine):
    config = in_steady_state(tiny_config(tmp_path, "algorithm.problems=4", "verifier.mean_response_tokens=40"))
    shapes = {role: find_model_info(settings.model) for role, settings in config.roles.items()}
    sources = {role: RandomSource.of(shape, tmp_path / role) for role, shape in shapes.items()}
    plan = require_fitting_plan(config, shapes, detect_hardware(config.with_overrides({"engine.kind": engine}))[1])
    submitted = {}
    submit_all = Engine.submit_all

    def record(self, futures):
        submitted.update(futures)
        submit_all(self, futures)

    monkeypatch.setattr(Engine, "submit_all", record)
    _time_first_cycle(
        world, scripted_job(config, sources, engine, plan), LengthScript(config, warm_up=warm_up_steps(config))
    )

    assert all(len(future.result().tokens) == request.max_tokens for request, future in submitted.items())
    watched = [request for request in submitted if request.stop and request.priority in timed_steps(config)]
    assert len(watched) == 3 * 4 * 5  # the generator steps' verifications
    assert all(request.max_tokens == expected_lengths(config, "verifier").sample(request.seed) for request in watched)
    texts = [sources["verifier"].tokenizer().decode(submitted[request].result().tokens[:-1]) for request in watched]
    assert any(VERIFICATION_END in text for text in texts)  # the real text would have cut these short


@pytest.mark.slow
def test_the_table_shows_what_differs_and_the_fastest_candidate_is_named(capfd):
    main(["plan", "tiny", "--measure", "--candidates", "2", "engine.kind=torch", "algorithm.problems=4"])
    _, _, *rows, _, _, chosen = capfd.readouterr().out.splitlines()
    seconds = {tuple(row.split()[4:]): float(row.split()[0]) for row in rows}
    assert len(seconds) == 2
    (settings,) = (each for each in seconds if set(each) <= set(chosen.split()))
    assert seconds[settings] == min(seconds.values())
