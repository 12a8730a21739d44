"""The sampling approximations are unbiased: over all outcomes of their coins, the mean gradient is the exact one."""

import itertools
import math
from dataclasses import replace

import pytest
from support import distance, random_groups, record_gradients

from benchmarks.simulation.cluster import Cluster
from benchmarks.update import FIXED_WEIGHTS, our_update, perturb_weights
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.algorithm.schedule import kl_coef_at, seeded_chance
from tango_fast.config.load import build_config
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.model.find import find_model, find_model_info
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.records import FinishedEpisodes
from tango_fast.scorers.verifier import VerifierScorer
from tango_fast.trainer.policy import Policy

SHARE = 0.3


@pytest.fixture
def gradient(world, models):
    policy = Policy(find_model(str(models["qwen2"])), FIXED_WEIGHTS, world, with_reference=True)
    perturb_weights(policy.model)
    seen = record_gradients(policy)

    def of(groups, algorithm):
        our_update(policy, groups, algorithm, 0.4)
        return seen[-1]

    return of


def assert_unbiased(gradient_given, coins, exact):
    mean = dict.fromkeys(exact, 0.0)
    for outcome in itertools.product([True, False], repeat=coins):
        found, probability = gradient_given(outcome), math.prod(SHARE if heads else 1 - SHARE for heads in outcome)
        assert distance(found, exact) > 0.01
        mean = {name: total + probability * found[name] for name, total in mean.items()}
    assert distance(mean, exact) < 1e-5


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
def test_verifying_a_share_of_groups(gradient, monkeypatch, estimator):
    def groups(share):
        """Through the real rollout and pool."""
        values = {"algorithm.problems": 3, "algorithm.verify_share": share, "verifier.frozen": True, "run.steps": 1}
        config, hardware = build_config(values), Hardware(2, 2, 80 * GIB, 2**40)
        infos = dict.fromkeys(config.roles, find_model_info("builtin:letters"))
        config = config.with_overrides(make_plan(config, infos, hardware).plan.settings)
        (result,) = Cluster(config, infos, hardware, scale=0.02).run()[0].results
        return VerifierScorer(config, ClassAverages()).score(result.plan, FinishedEpisodes(result.episodes, None))

    def given(outcome):
        monkeypatch.setattr("tango_fast.rollout.episodes.is_verified", lambda config, plan, index: outcome[index])
        return gradient(groups(SHARE), algorithm)

    algorithm = AlgorithmConfig(estimator, problems=3)
    assert_unbiased(given, 3, gradient(groups(1.0), algorithm))


@pytest.mark.parametrize("loss_mean", ["token", "sequence"])
@pytest.mark.parametrize("count", [3, 4])
def test_training_on_a_share_of_zero_advantage_groups(gradient, monkeypatch, loss_mean, count):
    groups = random_groups([[5, 9], [12, 2], [3, 7], [8, 6]])[:count]
    for index in range(count):  # the fourth group's step rewards differ, so it is always kept
        judged = [((1.0,), None), ((1.0 if index < 3 else -1.0,), None)]
        level = (
            replace(r, reward=1.0, step_ends=(1,), step_rewards=j)
            for r, j in zip(groups[index].responses, judged, strict=True)
        )
        groups[index] = replace(groups[index], responses=tuple(level))

    def given(outcome):
        monkeypatch.setattr(
            "tango_fast.trainer.update.seeded_chance", lambda share, seed, index: share == 1 or outcome[index]
        )
        return gradient(groups, replace(algorithm, zero_advantage_share=SHARE))

    algorithm = AlgorithmConfig(problems=count, kl_coef=0.5, entropy_coef=0.5, loss_mean=loss_mean)
    assert_unbiased(given, 3, gradient(groups, algorithm))


@pytest.mark.parametrize("estimator", ["grpo", "reinforce_pp"])
def test_verifying_whole_steps_by_alpha(gradient, monkeypatch, estimator):
    def groups(fades):
        values = {"algorithm.problems": 3, "algorithm.verify_by_alpha": fades, "verifier.frozen": True, "run.steps": 2}
        config = build_config(values | {"algorithm.alpha_min": 0.1 * SHARE**2, "algorithm.alpha": 0.1})
        infos, hardware = (
            dict.fromkeys(config.roles, find_model_info("builtin:letters")),
            Hardware(1, 1, 80 * GIB, 2**40),
        )
        config = config.with_overrides(make_plan(config, infos, hardware).plan.settings)
        result = Cluster(config, infos, hardware, scale=0.02).run()[0].results[1]
        assert result.plan.verify_chance == pytest.approx(SHARE if fades else 1)
        assert bool(result.work["verifier"].passes) == bool(result.plan.verifications)
        return VerifierScorer(config, ClassAverages()).score(result.plan, FinishedEpisodes(result.episodes, None))

    def given(outcome):
        monkeypatch.setattr("tango_fast.algorithm.schedule.seeded_chance", lambda *_: outcome[0])
        return gradient(groups(True), algorithm)

    algorithm = AlgorithmConfig(estimator, problems=3)
    assert_unbiased(given, 1, gradient(groups(False), algorithm))


def test_the_reference_pass_on_a_share_of_steps(gradient, monkeypatch):
    groups = random_groups([[5, 9], [12, 2]])
    config = build_config({"algorithm.problems": 2, "algorithm.kl_coef": 0.5, "algorithm.reference_share": SHARE})
    assert sum(bool(kl_coef_at(config, "generator", step)) for step in range(1, 2001)) == pytest.approx(600, abs=60)
    passes = []
    logprobs = Policy.logprobs
    monkeypatch.setattr(Policy, "logprobs", lambda *given, **named: passes.append(1) or logprobs(*given, **named))

    def given(outcome):
        passes.clear()
        monkeypatch.setattr("tango_fast.algorithm.schedule.seeded_chance", lambda *_: outcome[0])
        found = gradient(groups, replace(config.algorithm, kl_coef=kl_coef_at(config, "generator", 1)))
        assert bool(passes) == outcome[0]
        return found

    assert_unbiased(given, 1, gradient(groups, config.algorithm))


def test_the_coin_has_its_share():
    assert sum(
        seeded_chance(SHARE, 0, "verify", step, index) for step in range(100) for index in range(100)
    ) == pytest.approx(3000, abs=150)
    assert all(seeded_chance(1.0, index) for index in range(1000))


@pytest.mark.vllm
def test_vllm_knows_the_fp8_method_and_every_option_that_is_reserved():
    from vllm import EngineArgs
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    from tango_fast.config.schema import RESERVED_VLLM_OPTIONS, EngineConfig
    from tango_fast.engines.spec import vllm_options

    assert vllm_options(EngineConfig(fp8=True))["quantization"] in QUANTIZATION_METHODS
    assert EngineArgs.__dataclass_fields__.keys() >= RESERVED_VLLM_OPTIONS


@pytest.mark.vllm
def test_vllm_takes_our_speculation_and_drafts_less_as_more_are_live():
    from vllm.config import SpeculativeConfig
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    from tango_fast.config.schema import EngineConfig
    from tango_fast.engines.spec import vllm_options

    options = vllm_options(EngineConfig(speculation=True))["speculative_config"]
    assert SpeculativeConfig.__dataclass_fields__.keys() >= {
        *options,
        "rejection_sample_method",
        "synthetic_acceptance_rates",
    }
    drafts = build_dynamic_sd_schedule_lookup(options["num_speculative_tokens_per_batch_size"], 1024, 15)
    assert [drafts[live] for live in (16, 17, 33, 64, 65, 128, 129, 1024)] == [15, 7, 3, 3, 1, 1, 0, 0]
