"""The ORM and PRIME, packed and sharded, against stock transformers on one sequence at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CPU, ORIGIN, completion, distance, plain_logprobs, plain_model, record_gradients
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoModelForSequenceClassification

from benchmarks.update import perturb_weights
from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.checkpoint.models import save_model
from tango_fast.commands.startup.preflight import find_model_files
from tango_fast.config.load import build_config
from tango_fast.records import Attempt, Episode, FinishedEpisodes, Grade, ParsedSolution, Problem, Solution, StepPlan
from tango_fast.runtime.distributed import launch
from tango_fast.runtime.trace import Trace
from tango_fast.scorers import make_scorer
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

PLAN = StepPlan(1, "generator", 3, 0, 0.5)
TEXTS = {"1 + 1?": ["It is 2.", "It is 3, I think.", "It is 2"], "2 + 5?": ["no", "7", "It may be 8"]}
GRADES = [True, False, True, False, True, False]


def scorer_of(world, kind, folder, grades=None, **values):
    lengths = {"model": str(folder), "max_prompt_tokens": 1000, "max_response_tokens": 30}
    own = {"kind": kind, "micro_batch_tokens": 30, "grad_clip": 1e9, "lr": 1e-2}
    config = build_config({"generator": lengths | {"template": "builtin:letters"}, "verifier": lengths | own} | values)
    sources, prompters = find_model_files(config, config.roles)
    policy = Policy(
        sources["verifier"], config.roles["verifier"], world, with_reference=config.holds_reference("verifier")
    )
    asker, grades, episodes = prompters["generator"], iter(grades or map(Grade, GRADES)), []
    for index, (question, texts) in enumerate(TEXTS.items()):
        solutions = (
            Solution(completion(asker.tokenizer.encode([text])), ParsedSolution(text), (), 0) for text in texts
        )
        attempts = tuple(Attempt(solution, next(grades)) for solution in solutions)
        episodes.append(
            Episode(index, Problem(question, ""), asker.build_solve_prompt(Problem(question, "")), attempts)
        )
    return make_scorer(config, ClassAverages(), {"verifier": policy}, prompters), episodes


def step(scorer, episodes):
    assert scorer.score(PLAN, FinishedEpisodes(episodes[::-1], None)) == []
    return scorer.score_batch(PLAN, episodes)


def rate(scorer, pairs):
    return scorer.rate([(Problem(question, ""), ParsedSolution(text)) for question, text in pairs])


def rewards(groups):
    return [response.token_rewards for group in groups for response in group.responses]


def test_primes_rewards_and_gradient_come_from_one_forward_pass(world, models):
    scorer, episodes = scorer_of(world, "prime", models["qwen2"], **{"generator.temperature": 0.7})
    model, reference, passes = plain_model(models["qwen2"]), plain_model(models["qwen2"]), []
    perturb_weights(scorer.policy.model)
    perturb_weights(model)
    scorer.policy.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    gradients = record_gradients(scorer.policy)
    groups, _, metrics = step(scorer, episodes)
    pairs = [(group.prompt, r.completion.tokens) for group in groups for r in group.responses]
    q = [plain_logprobs(model, *pair)[0] - plain_logprobs(reference, *pair)[0].detach() for pair in pairs]
    loss = binary_cross_entropy_with_logits(0.05 * torch.stack([row.sum() for row in q]), torch.tensor(GRADES).float())
    loss.backward()
    assert np.concatenate(rewards(groups)) == pytest.approx(torch.cat(q).detach().numpy(), abs=1e-5)
    assert metrics["reward_model_loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert distance(gradients[0], {name: p.grad for name, p in model.named_parameters()}) < 1e-4
    assert sum(passes) <= sum(len(prompt) - 1 + len(tokens) for prompt, tokens in pairs)
    cooled = plain_logprobs(reference, *pairs[0], temperature=0.7)[0].detach().numpy()
    assert groups[0].responses[0].ref_logprobs == pytest.approx(cooled, abs=1e-5)
    assert not scorer.config.holds_reference("generator")


@pytest.mark.parametrize("lora", [0, 2])
def test_primes_first_rewards_are_exactly_0_and_it_learns_to_rank(world, models, lora):
    scorer, episodes = scorer_of(world, "prime", models["llama"], **{"verifier.lora_rank": lora})
    first, *_, last = (step(scorer, episodes) for _ in range(7))
    assert not np.concatenate(rewards(first.groups)).any() and first.metrics["reward_model_accuracy"] == 0.5
    assert last.metrics["reward_model_accuracy"] == 1


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_orm_is_transformers_classifier(world, models, tmp_path, kind):
    scorer, episodes = scorer_of(world, "orm", models[kind])
    assert [row[-1] for row in rewards(step(scorer, episodes).groups)] == [0.5] * 6
    save_model(scorer.policy, tmp_path / "orm", ORIGIN)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "orm"),
        scorer.policy.source.tokenizer(),
    )
    pairs = [(question, text) for question, texts in TEXTS.items() for text in texts]
    logits = torch.cat([model(**tokenizer("\n\n".join(pair), return_tensors="pt")).logits[0] for pair in pairs])
    binary_cross_entropy_with_logits(logits, torch.tensor(GRADES).float()).backward()
    gradients = record_gradients(scorer.policy)
    groups = step(scorer, episodes).groups
    expected = logits.detach().sigmoid()
    assert [row.sum() for row in rewards(groups)] == pytest.approx(expected.tolist(), abs=1e-5)
    assert distance(gradients[0], {name: p.grad for name, p in model.named_parameters()}) < 1e-4

    frozen, _ = scorer_of(
        world, "orm", tmp_path / "orm", **{"verifier.frozen": True, "generator.model": str(models[kind])}
    )
    assert rate(frozen, [*pairs, ("q", "x" * 2000)]) == pytest.approx([*expected.tolist(), None], abs=1e-5)
    found = token_advantages(groups[0].responses, advantage_params(groups, "grpo"), 0.25, torch.device("cpu"), "torch")
    outcome, score = ((x - x.mean()) / (x.std() + 1e-6) for x in (torch.tensor(GRADES[:3]).float(), expected[:3]))
    blend = (0.75 * outcome + 0.25 * score).repeat_interleave(torch.tensor(list(map(len, groups[0].responses))))
    torch.testing.assert_close(found, blend, atol=1e-3, rtol=0)


def test_the_generators_kl_under_prime_is_to_the_starting_model(world, models):
    """Not to the reward model, nor to the sampler, from which both have moved."""
    scorer, episodes = scorer_of(world, "prime", models["qwen2"], **{"generator.temperature": 0.7})
    config, start, moved = scorer.config, plain_model(models["qwen2"]), plain_model(models["qwen2"])
    settings = replace(config.generator, micro_batch_tokens=100)
    generator = Policy(scorer.policy.source, settings, world, with_reference=config.holds_reference("generator"))
    for model in (scorer.policy.model, generator.model, moved):
        perturb_weights(model)
    groups = step(scorer, episodes).groups
    update = Update(generator, replace(config.algorithm, problems=2, kl_kind="abs"), 0.0, Trace())
    update.add(groups)
    pairs = [(group.prompt, response.completion.tokens) for group in groups for response in group.responses]
    gaps = torch.cat([plain_logprobs(start, *pair, 0.7)[0] - plain_logprobs(moved, *pair, 0.7)[0] for pair in pairs])
    assert 1e-3 < update.finish().kl == pytest.approx(gaps.abs().mean().item(), rel=1e-3)


@pytest.mark.parametrize(("method", "ratio"), [("sqrt_inverse", 2), ("inverse", 4), ("none", 1)])
def test_the_orm_weights_the_rarer_class_and_learns_nothing_from_a_failed_grader(world, models, method, ratio):
    grades = [Grade(1.0), *[Grade(0.0)] * 4, Grade(0.0, "timeout")]
    scorer, episodes = scorer_of(world, "orm", models["llama"], grades, **{"algorithm.class_weights": method})
    gradients = record_gradients(scorer.policy)
    step(scorer, episodes)
    tokenizer, body = scorer.policy.source.tokenizer(), plain_model(models["llama"]).model
    texts = [f"{question}\n\n{text}" for question, solutions in TEXTS.items() for text in solutions]
    hidden = torch.stack([body(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in texts])
    weights = torch.tensor([ratio, 1, 1, 1, 1, 0]) * 5 / (ratio + 4)
    errors = 0.5 - torch.tensor([1, 0, 0, 0, 0, 0])  # the head starts at 0
    torch.testing.assert_close(gradients[0]["score.weight"][0], (weights * errors) @ hidden / 6, atol=1e-5, rtol=0)
    assert scorer.averages == ClassAverages(1, 4)


def test_a_solution_too_long_for_the_orm_gets_its_groups_mean(world, models):
    scorer, episodes = scorer_of(world, "orm", models["llama"])
    step(scorer, episodes)
    first, *others = episodes[0].attempts
    endless = replace(first, solution=replace(first.solution, parsed=ParsedSolution("x" * 2000)))
    groups = step(scorer, [replace(episodes[0], attempts=(endless, *others))]).groups
    unread, *read = (row[-1] for row in rewards(groups))
    assert unread == pytest.approx(np.mean(read))
    assert unread != pytest.approx(0.5)


def test_prime_rates_a_solution_by_its_summed_log_ratio(world, models):
    scorer, _ = scorer_of(world, "prime", models["qwen2"], **{"verifier.beta": 0.3})
    moved = plain_model(models["qwen2"])
    perturb_weights(moved)
    perturb_weights(scorer.policy.model)
    _, prompters = find_model_files(scorer.config, scorer.config.roles)
    prompt = prompters["generator"].build_solve_prompt(Problem("1 + 1?", ""))
    tokens = np.append(prompters["generator"].tokenizer.encode(["It is 2."]), scorer.policy.source.end_id)
    ratio = plain_logprobs(moved, prompt, tokens)[0] - plain_logprobs(plain_model(models["qwen2"]), prompt, tokens)[0]
    expected = (0.3 * ratio.sum()).sigmoid().item()
    assert abs(expected - 0.5) > 1e-3
    found = rate(scorer, [("1 + 1?", "It is 2."), ("1 + 1?", "x" * 2000)])
    assert found == pytest.approx([expected, None], abs=1e-5)


def test_a_learning_pass_is_counted_as_three_forward_passes(world, models, tmp_path):
    scorer, episodes = scorer_of(world, "orm", models["llama"])
    save_model(scorer.policy, tmp_path / "orm", ORIGIN)
    frozen_settings = {"verifier.frozen": True, "generator.model": str(models["llama"])}
    frozen, _ = scorer_of(world, "orm", tmp_path / "orm", **frozen_settings)
    learning, forward = (step(model, episodes).metrics["reward_model_flops"] for model in (scorer, frozen))
    assert learning == 3 * forward > 0


@pytest.mark.parametrize(("kind", "expected"), [("prime", (0.0, 10.0)), ("orm", (0.01, 1.0))])
def test_only_prime_has_its_own_weight_decay_and_clip(kind, expected):
    verifier = build_config({"verifier.kind": kind}).verifier
    assert (verifier.weight_decay, verifier.grad_clip) == expected


def two_steps(world, folder):
    found = []
    for kind, lora in (("orm", 0), ("orm", 2), ("prime", 0)):
        scorer, episodes = scorer_of(world, kind, folder, **{"verifier.lora_rank": lora, "verifier.lr": 1e-3})
        step(scorer, episodes)
        found.append(np.concatenate(rewards(step(scorer, episodes).groups)))
    return found


@pytest.mark.slow
def test_the_rewards_are_the_same_on_three_ranks(world, models):
    for one, three in zip(
        two_steps(world, models["qwen2"]), launch(replace(CPU, processes=3), two_steps, models["qwen2"]), strict=True
    ):
        assert three == pytest.approx(one, abs=2e-3) and np.ptp(one[one != 0]) > 1e-3
