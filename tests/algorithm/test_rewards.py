"""Rewards, class weights and the kept groups, on cases small enough to work out by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import completion

from tango_fast.algorithm.advantages import advantage_params, token_advantages, with_custom_advantages
from tango_fast.algorithm.group_filter import kept_candidates, next_candidates
from tango_fast.algorithm.rewards import ClassAverages, generator_group
from tango_fast.config.hooks import Hooks
from tango_fast.config.load import build_config
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.errors import StepFailed
from tango_fast.records import (
    Attempt,
    Episode,
    FinishedEpisodes,
    Grade,
    Group,
    ParsedSolution,
    Problem,
    Response,
    Solution,
    StepPlan,
    Verdict,
    Verification,
)
from tango_fast.scorers.verifier import VerifierScorer


def episode(index, verdicts=(), tokens=3):
    sample = completion([0] * tokens)
    verifications = tuple(Verification(sample, "", verdict) for verdict in verdicts)
    attempt = Attempt(Solution(sample, ParsedSolution(""), (0,), 0.5), Grade(1.0), sample.tokens, verifications)
    return Episode(index, Problem("", ""), sample.tokens, (attempt,))


def advantage_hook(function):
    return replace(Hooks.advantage, name="test:advantage", function=function)


def test_by_default_a_solution_at_the_limit_earns_its_grade_and_its_format():
    config = build_config({"generator.format_weight": 0.4})
    group = generator_group(episode(0, tokens=config.generator.max_response_tokens), config)
    (response,) = group.responses
    assert response.reward == pytest.approx(1.2)
    assert response.step_rewards == (None,)
    assert group.step_weight == 1


def test_the_first_batch_sets_the_class_averages_and_later_ones_move_them():
    first = ClassAverages().after(5, 5, decay=0.8)
    assert first == ClassAverages(5, 5)
    assert first.after(0, 0, decay=0.8) == first
    second = first.after(10, 0, decay=0.8)
    assert (second.right, second.wrong) == pytest.approx((6, 4))


def test_a_verifier_step_waits_for_every_grade_and_weights_the_rarer_class():
    values = {"verifier.format_weight": 0.8, "algorithm.class_decay": 0.5, "algorithm.class_weights": "inverse"}
    scorer = VerifierScorer(build_config(values), ClassAverages(3, 15))
    plan = StepPlan(1, "verifier", solutions=1, verifications=3, alpha=0.0)
    verdicts = [Verdict(None, True, 1.0), Verdict(None, False, 0.5), Verdict(None, None, 1.0)]
    episodes = [episode(index, verdicts) for index in range(5)]
    assert scorer.score(plan, FinishedEpisodes(episodes[:2], None)) == []

    labels = {0: True, 1: False, 2: False, 3: False}  # the fifth's grader failed
    groups = scorer.score(plan, FinishedEpisodes(episodes[2:], labels))
    assert [group.index for group in groups] == [0, 1, 2, 3]
    assert [response.reward for response in groups[0].responses] == pytest.approx([1.8, 0.4, 0])
    assert [response.reward for response in groups[1].responses] == pytest.approx([0.8, 1.4, 0])
    # 3 right and 9 wrong samples move the averages to 3 and 12, so the weights are 4 to 1, with a mean of 1.
    weights = [group.responses[0].weight for group in groups]
    assert weights == pytest.approx([16 / 7, 4 / 7, 4 / 7, 4 / 7], rel=1e-5)

    assert scorer.score(plan, FinishedEpisodes([], labels)) == []
    assert scorer.averages == ClassAverages(3, 15)  # a step that is stopped here leaves them alone
    scorer.score_batch(plan, episodes)
    assert scorer.averages == ClassAverages(3, 12)


def test_candidates_are_sampled_until_the_batch_is_full_or_the_limit_is_reached():
    algorithm = AlgorithmConfig(problems=4, keep_accuracy=(0.2, 0.8), max_batches=3)
    half = dict(enumerate([0.2, 0.0, 0.8, 1.0]))
    assert kept_candidates(algorithm, half) == [0, 2]
    assert next_candidates(algorithm, half, step=1) == range(4, 9)  # 4 more at this rate, and a quarter to spare

    full = half | dict.fromkeys(range(4, 9), 0.5)
    assert kept_candidates(algorithm, full) == [0, 2, 4, 5]
    assert not next_candidates(algorithm, full, step=1)

    assert next_candidates(algorithm, dict.fromkeys(range(4), 0.0), step=1) == range(4, 12)
    with pytest.raises(StepFailed, match=r"kept 2 of the 4 .* 9 were below .* 1 above .* easier"):
        next_candidates(algorithm, half | dict.fromkeys(range(4, 12), 0.0), step=1)


def test_a_step_reward_of_0_is_centred_like_any_other_but_an_unusable_verification_is_left_out():
    def step_advantages(*step_rewards):
        solution = Solution(completion([0]), ParsedSolution(""), (0,), 1.0)
        attempts = tuple(Attempt(solution, Grade(0.0, step_rewards=rewards)) for rewards in step_rewards)
        group = generator_group(Episode(0, Problem("", ""), solution.completion.tokens, attempts), build_config({}))
        params = advantage_params([group], "grpo", by_std=False)
        return token_advantages(group.responses, params, 1.0, torch.device("cpu"), "torch").tolist()

    assert step_advantages((0.0,), (1.0,), (5.0,)) == pytest.approx([-2, -1, 3])
    assert step_advantages((2.0,), (1.0,), (3.0,)) == pytest.approx([0, -1, 1])  # This one is 0 once it is centred.
    assert step_advantages(None, (1.0,), (5.0,)) == pytest.approx([0, -2, 2])


def test_a_users_estimator_gets_a_reward_models_token_rewards():
    given = [1.0, 2.0, 3.0], [4.0]
    responses = tuple(Response(completion([0] * len(row)), token_rewards=np.array(row)) for row in given)
    hook = advantage_hook(lambda token_rewards: -token_rewards)
    group = with_custom_advantages(Group(0, np.zeros(1, np.int32), responses), hook, alpha=0.1)
    assert [response.advantages.tolist() for response in group.responses] == [[-1, -2, -3], [-4]]


@pytest.mark.parametrize(("share", "chance", "weight"), [(1.0, 1.0, 1), (0.5, 1.0, 2), (0.5, 0.25, 8)])
def test_step_rewards_weigh_as_much_more_as_they_are_seldom_given(share, chance, weight):
    scorer = VerifierScorer(build_config({"algorithm.verify_share": share}), ClassAverages())
    plan = StepPlan(1, "generator", solutions=1, verifications=1, alpha=0.1, verify_chance=chance)
    (group,) = scorer.score(plan, FinishedEpisodes([episode(0, [Verdict((False,), False, 1.0)])], None))
    assert group.step_weight == weight
    hook = advantage_hook(lambda token_rewards: token_rewards)
    (response,) = with_custom_advantages(group, hook, alpha=plan.alpha).responses
    assert response.advantages.tolist() == [-weight, 0, 0]
