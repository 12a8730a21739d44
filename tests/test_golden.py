"""Values computed by the paper's released code, checked through the functions that the trainer calls."""

import os
from itertools import groupby
from pathlib import Path

import pytest
import torch
from support import DEVICE, completion, read_jsonl, signs

from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.algorithm.schedule import alpha_at
from tango_fast.records import Group, Response
from tango_fast.scorers.prime import prime_advantages, reward_model_losses
from tango_fast.text.parsing import parse_solution, read_verdict, solution_format
from tango_kernels import policy_loss, token_logprobs

GOLDEN = Path(os.environ.get("TANGO_GOLDEN") or Path(__file__).parent / "golden")


def cases(name):
    rows = read_jsonl(GOLDEN / f"{name}.jsonl")
    assert rows
    return pytest.mark.parametrize("case", rows)


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.cpu().double(), torch.tensor(expected).double(), rtol=tolerance, atol=tolerance)


@cases("advantages")
def test_advantages(case, backend):
    samples = sorted(case["samples"], key=lambda sample: sample["group"])
    groups = []
    for index, members in groupby(samples, lambda sample: sample["group"]):
        responses = (
            Response(
                completion([0] * s["length"]),
                s["outcome"],
                1.0,
                tuple(s["step_ends"]),
                tuple(map(signs, s["judgements"])),
            )
            for s in members
        )
        groups.append(Group(index, completion([0]).tokens, tuple(responses)))
    responses = [response for group in groups for response in group.responses]
    found = token_advantages(responses, advantage_params(groups, case["estimator"]), case["alpha"], DEVICE, backend)
    close(found, [value for sample in samples for value in sample["advantages"]])


@cases("policy_loss")
def test_policy_loss(case, backend):
    given = {key: torch.tensor(value, device=DEVICE) for key, value in case.items() if isinstance(value, list)}
    head = given["hidden"].requires_grad_(), given["weight"].requires_grad_(), given["tokens"]
    result = policy_loss(
        *head,
        given["advantages"],
        policy_weights=given["class_weights"],
        old_logprobs=given["old_logprobs"],
        ref_logprobs=given["ref_logprobs"],
        backend=backend,
        **{key: case[key] for key in ("temperature", "clip", "kl_kind", "kl_coef", "entropy_coef")},
    )
    mean, expected = result.loss / len(case["tokens"]), case["expected"]
    mean.backward()
    close(mean, expected["loss"])
    close(result.clipped.mean(), expected["clip_fraction"])
    close(given["hidden"].grad, expected["grad_hidden"])
    close(given["weight"].grad, expected["grad_weight"])
    alone = token_logprobs(*head, temperature=case["temperature"], backend=backend)
    for logprobs, entropy in (alone, (result.logprobs, result.entropy)):
        close(logprobs, expected["logprobs"])
        close(entropy, expected["entropy"])


@cases("prime")
def test_prime(case, backend):
    samples = sorted(case["samples"], key=lambda sample: sample["group"])
    logprobs, reference, gradient, advantages = (
        torch.tensor([value for sample in samples for value in sample[key]], dtype=torch.float64, device=DEVICE)
        for key in ("logprobs", "ref_logprobs", "loss_gradient", "advantages")
    )
    q, lengths = logprobs.requires_grad_() - reference, [len(sample["logprobs"]) for sample in samples]
    loss = reward_model_losses(q, lengths, q.new_tensor([s["outcome"] for s in samples]), case["beta"]).mean()
    close(loss, case["loss"], 1e-6)
    close(torch.autograd.grad(loss, logprobs)[0], gradient.tolist(), 1e-6)
    rewards, groups = iter(q.detach().cpu().split(lengths)), []
    for index, members in groupby(samples, lambda sample: sample["group"]):
        responses = (
            Response(completion(s["logprobs"]), s["outcome"], token_rewards=next(rewards).numpy()) for s in members
        )
        groups.append(Group(index, completion([0]).tokens, tuple(responses)))
    close(torch.cat(list(map(torch.tensor, prime_advantages(groups, DEVICE, backend)))), advantages.tolist(), 1e-6)


@cases("alpha")
def test_alpha(case):
    found = alpha_at(case["schedule"], case["start"], case["floor"], case["step"], case["total_steps"])
    assert found == pytest.approx(case["alpha"], rel=1e-7)


@cases("class_weights")
def test_class_weights(case):
    averages = ClassAverages()
    for batch in case["batches"]:
        averages = averages.after(batch["right"], batch["wrong"], case["decay"])
        weights = averages.weights(batch["right"], batch["wrong"], case["method"])
        for label, key in ((True, "weight_right"), (False, "weight_wrong")):
            if batch[key] is not None:
                assert weights[label] == pytest.approx(batch[key], rel=1e-5)


@cases("solutions")
def test_solutions(case):
    solution = parse_solution(case["text"], "tags")
    assert len(solution.steps) == case["expected"]["steps"]
    assert solution_format(solution, "tags") == pytest.approx(case["expected"]["format_reward"])


@cases("verifications")
def test_verifications(case):
    verdict, expected = read_verdict(case["text"], case["solution_steps"], case["solution_format"]), case["expected"]
    assert verdict.final is expected["final"]
    assert (verdict.judgements and list(verdict.judgements)) == expected["judgements"]
    assert verdict.format_score == pytest.approx(expected["format_reward"])
