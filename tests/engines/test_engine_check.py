"""The statistical check of a sampler rarely fails a correct one, and does fail a biased one."""

import copy
import math

import numpy as np
import pytest
import torch
from gpu_runner import gpu_runner

from tango_fast.checks import engine as engine_check
from tango_fast.checks.engine import (
    EVIDENCE_LIMIT,
    evidence_of_bias,
    predictable_model_and_prompt,
    speculation_checks,
    suffix_drafts,
)
from tango_fast.config.schema import EngineConfig
from tango_fast.engines.spec import vllm_options

TOKENS = engine_check._SAMPLES * engine_check._LENGTH  # One round of the check samples this many tokens.


@pytest.fixture(scope="module")
def steps():
    """Return the check's model's log-probs along a text in fp32 and in bf16, and the draft tokens."""
    model, prompt = predictable_model_and_prompt()
    text = np.random.default_rng(1).choice(prompt, TOKENS)
    ids = torch.from_numpy(np.concatenate([prompt, text])).long()[None]
    with torch.no_grad():
        logits = [net(ids).logits[0, len(prompt) - 1 : -1] for net in (model, copy.deepcopy(model).bfloat16())]
    # The rare tokens count as one, which keeps a round cheap.
    scaled = [values.float() / 0.7 for values in logits]
    merged = [torch.cat([values[:, :4], values[:, 4:].logsumexp(1, True)], 1) for values in scaled]
    return *(values.log_softmax(1) for values in merged), torch.from_numpy(suffix_drafts(prompt, text))


def evidence(rounds, expected, reported, drawn_from, drafts):
    """Simulate a sampler that draws from `drawn_from` but reports `reported`, and return each round's evidence."""
    torch.manual_seed(0)
    draws = torch.multinomial(drawn_from, rounds, replacement=True).T
    rows = torch.arange(len(expected))
    return np.array([evidence_of_bias(expected, tokens, reported[rows, tokens], drafts) for tokens in draws])


@pytest.mark.parametrize("sharpness", [1, 30])  # At 30 nearly every token is certain, so a surprise is rare and large.
def test_a_sound_bf16_sampler_raises_no_alarm(steps, sharpness):
    exact, rounded, drafts = steps
    expected, reported = ((sharpness * logprobs).log_softmax(1) for logprobs in (exact, rounded))
    results = evidence(500, expected, reported, reported.exp(), drafts)
    assert results.max() < EVIDENCE_LIMIT
    # This tests the bound behind the limit, at probabilities that 500 rounds can resolve.
    for chance in (0.3, 0.1, 0.01):
        assert (results > -math.log(chance)).mean() <= chance


def test_rounding_that_always_leans_one_way_raises_no_alarm(steps):
    exact, _, drafts = steps
    reported = (1.15 * exact).log_softmax(1)
    assert evidence(100, exact, reported, reported.exp(), drafts).max() < EVIDENCE_LIMIT


def accepts_a_tenth_of_drafts_unseen(p, is_draft):
    return 0.9 * p + 0.1 * is_draft


def may_redraw_a_rejected_draft(p, is_draft):
    accepted = (p * is_draft).sum(1, keepdim=True)
    return p * is_draft + (1 - accepted) * p


def accepts_half_as_often(p, is_draft):
    return p * (1 - 0.5 * is_draft)


def ignores_the_temperature(p, is_draft):
    return p**0.7


@pytest.mark.parametrize(
    "bias",
    [accepts_a_tenth_of_drafts_unseen, may_redraw_a_rejected_draft, accepts_half_as_often, ignores_the_temperature],
)
def test_a_biased_sampler_that_reports_the_right_log_probs_is_caught(steps, bias):
    exact, rounded, drafts = steps
    drawn_from = bias(rounded.exp(), drafts[:, None] == torch.arange(exact.shape[1]))
    assert (evidence(100, exact, rounded, drawn_from, drafts) > EVIDENCE_LIMIT).mean() > 0.9


def test_a_draft_follows_the_longest_and_then_the_latest_repeat_and_never_sees_its_token():
    prompt = np.array([1, 2, 7, 2, 8, 2, 9, 1])
    assert suffix_drafts(prompt, np.array([2, 5, 2, 0])).tolist()[:2] == [2, 7]
    assert suffix_drafts(prompt, np.array([2, 5, 2, 0]))[3] == 5
    assert {suffix_drafts(prompt, np.array([2, last]))[1] for last in range(10)} == {7}


ACCEPTS_TOO_OFTEN = {
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.8, 0.64, 0.5],
    "num_speculative_tokens": 3,
}


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("planted", "failed"),
    [({}, []), (ACCEPTS_TOO_OFTEN, ["drafts: distribution", "drafts: distribution after a sleep"])],
    ids=["sound", "biased"],
)
def test_vllms_gpu_runner_passes_unless_it_accepts_drafts_too_readily(world, monkeypatch, planted, failed):
    monkeypatch.setattr(engine_check, "_SAMPLES", 4)
    monkeypatch.setattr(engine_check, "_LENGTH", 32)
    user_options = {"speculative_config": planted, "max_num_batched_tokens": 256}
    with gpu_runner():
        checks = list(speculation_checks(world, vllm_options(EngineConfig(speculation=True, vllm=user_options))))
    print(*(f"{check.name}: {check.error:.2g}" for check in checks), sep="\n")
    assert len(checks) == 5
    assert [check.name for check in checks if not check.passed] == failed


def test_an_engine_that_dies_in_its_last_sleep_fails_the_check(world, monkeypatch):
    sleep = engine_check.Engine.sleep
    sleeps = []

    def die_in_the_second(engine):
        sleeps.append(engine)
        if len(sleeps) == 2:
            engine._worker.process.kill()
        sleep(engine)

    monkeypatch.setattr(engine_check.Engine, "sleep", die_in_the_second)
    (check,) = engine_check.engine_checks(world, "torch")
    assert not check.passed and "killed by signal 9" in check.crash
