"""The losses and normalisations that other trainers have, against float64 and against TRL."""

import math
from dataclasses import replace

import pytest
import torch
from support import DEVICE, completion, distance, plain_logprobs, plain_model, random_groups, record_gradients

from benchmarks.update import FIXED_WEIGHTS, MatmulCounter, perturb_weights
from tango_fast.algorithm.rewards import generator_group, overlong_penalty
from tango_fast.algorithm.schedule import lr_at
from tango_fast.config.hooks import Hooks
from tango_fast.config.load import build_config
from tango_fast.config.schema import AlgorithmConfig, Config
from tango_fast.errors import InputError
from tango_fast.model.find import find_model
from tango_fast.model.packing import pack
from tango_fast.records import Attempt, Episode, Grade, Group, ParsedSolution, Problem, Solution
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.losses import gspo, policy_head
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.trials import load_training_hooks, try_training_hooks
from tango_fast.trainer.update import Update
from tango_kernels import policy_loss


def check_hooks(config):
    return try_training_hooks(config, load_training_hooks(config.hooks), Problem("", ""), "")


def test_the_check_at_the_start_offers_every_documented_argument(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "def advantage(rewards, token_rewards, mask, alpha):\n"
        "    return rewards[:, None] + alpha * token_rewards * mask\n"
        "def loss(logprobs, old_logprobs, ref_logprobs, advantages, entropy, lengths):\n"
        "    return (logprobs - old_logprobs + ref_logprobs + entropy) * advantages / sum(lengths)\n"
    )
    algorithm = AlgorithmConfig(advantage=f"{path}:advantage", loss=f"{path}:loss")
    hooks = check_hooks(Config(algorithm=algorithm))
    assert {hook.key for hook in hooks if hook.source} == {"algorithm.advantage", "algorithm.loss"}
    with pytest.raises(InputError, match=r"algorithm\.loss"):
        check_hooks(Config(algorithm=replace(algorithm, kl_coef=0.0)))  # ref_logprobs is then None


@pytest.mark.parametrize("cispo", [False, True])
def test_the_kernels_clips_against_float64(backend, cispo):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 5, device=DEVICE).requires_grad_() for n in (60, 37))
    tokens, (advantages, shift) = torch.randint(37, (60,), device=DEVICE), torch.randn(2, 60, device=DEVICE)
    logp = (hidden.double() @ weight.double().T).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    ratio = (logp - (old := logp.detach() + 0.7 * shift)).exp()
    ppo = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.4))
    dual = torch.where(advantages < 0, ppo.minimum(-1.6 * advantages), ppo)
    expected = (-advantages * ratio.detach().clamp(max=1.4) * logp if cispo else dual).sum()
    terms = {"old_logprobs": old, "clip_high": 0.4, "dual_clip": 1.6, "cispo": cispo, "backend": backend}
    found = policy_loss(hidden, weight, tokens, advantages, **terms).loss
    assert (dual != ppo).any() and found.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, (hidden, weight)) for loss in (found, expected)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"clip_high": 0.28, "dual_clip": 1.5}, {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 1.5}),
        ({"loss": "cispo", "clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
        ({"loss": "gspo", "clip": 0.1}, {"loss_type": "dapo", "epsilon": 0.1, "importance_sampling_level": "sequence"}),
    ],
    ids=["dapo", "cispo", "gspo"],
)
def test_the_gradient_is_trls(world, models, tmp_path, ours, theirs):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (group,), source, model = random_groups([[6] * 8]), find_model(str(models["qwen2"])), plain_model(models["qwen2"])
    torch.manual_seed(0)
    logp = torch.stack([plain_logprobs(model, group.prompt, r.completion.tokens)[0] for r in group.responses]).detach()
    old, advantages = logp + 0.4 * torch.randn(8, 6), torch.randn(8)
    settings = GRPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False, **theirs
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=lambda **_: 0,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": ["x"]}),
        processing_class=source.tokenizer(),
    )
    prompts = torch.from_numpy(group.prompt).long().expand(8, -1)
    responses = torch.stack([torch.from_numpy(r.completion.tokens).long() for r in group.responses])
    inputs = {"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts), "completion_ids": responses}
    inputs |= {"completion_mask": torch.ones_like(responses), "advantages": advantages, "old_per_token_logps": old}
    (expected := trainer._compute_loss(model.eval(), inputs | {"num_items_in_batch": torch.tensor(48)})).backward()

    policy, ones = Policy(source, FIXED_WEIGHTS, world, with_reference=False), torch.ones(48)
    terms = {"policy_weights": ones, "loss_weights": ones, "old_logprobs": old.flatten(), "ref_logprobs": None}
    algorithm, gradients = AlgorithmConfig(kl_coef=0, entropy_coef=0, **ours), record_gradients(policy)
    head = policy_head(
        policy, algorithm, Hooks.loss, advantages.repeat_interleave(6), [6] * 8, **terms, sampler_logprobs=None
    )
    result = policy.backward(policy.to_device(pack([group])), head)
    policy.step(48)
    assert result.loss.item() / 48 == pytest.approx(expected.item(), abs=1e-5) and 0 < result.clipped.mean() < 1
    assert distance(gradients[0], {name: p.grad for name, p in model.named_parameters()}) < 1e-4


def loaded(hook, function):
    return replace(hook, name="test:function", function=function) if function else hook


@pytest.fixture
def learn(world, models):
    policy = Policy(
        find_model(str(models["llama"])), replace(FIXED_WEIGHTS, max_response_tokens=50), world, with_reference=True
    )
    perturb_weights(policy.model)
    gradients = record_gradients(policy)

    def learn(groups, loss=None, advantage=None, alpha=0.3, builtin_loss="ppo", **settings):
        settings["loss"] = builtin_loss
        algorithm = AlgorithmConfig(problems=len(groups), **{"kl_coef": 0.3, "entropy_coef": 0.1} | settings)
        hooks = Hooks(loss=loaded(Hooks.loss, loss), advantage=loaded(Hooks.advantage, advantage))
        update = Update(policy, algorithm, alpha, Trace(), hooks=hooks)
        update.add(groups)
        return update.finish(), gradients[-1]

    return learn


def test_a_users_loss_that_spells_out_ppo_gives_ppos_update(learn):
    def ppo(logprobs, old_logprobs, advantages):
        return -advantages * (logprobs - old_logprobs).exp()

    groups, settings = random_groups([[5, 9, 2], [12, 3, 7]]), {"loss_mean": "sequence", "importance_cap": 1.5}
    (stats, found), (usual, expected) = learn(groups, loss=ppo, **settings), learn(groups, **settings)
    assert distance(found, expected) < 1e-5 and stats.loss == pytest.approx(usual.loss, abs=1e-6)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("tango_kernels._spans.CPU_CHUNK_LOGITS", 0)
    return lambda: monkeypatch.setattr("tango_kernels._spans.CPU_CHUNK_ROWS", 14)


def count_flops(learn, *arguments, **settings):
    with MatmulCounter() as counter:
        stats, gradient = learn(*arguments, **settings)
    return counter.flops, stats, gradient


def test_gspo_takes_as_few_matmuls_as_ppo_and_does_not_depend_on_the_chunks(learn, small_chunks):
    groups = random_groups([[5, 9, 2], [12, 3, 7]])
    settings = {"importance_cap": 1.5, "epochs": 2, "loss_mean": "sequence"}
    ppo_flops, ppo_stats, expected = count_flops(learn, groups, **settings)
    small_chunks()
    flops, stats, found = count_flops(learn, groups, builtin_loss="gspo", **settings)
    assert flops == ppo_flops and distance(found, expected) < 1e-5  # At a ratio of 1 the two losses agree.
    assert (stats.loss, stats.kl, stats.entropy) == pytest.approx(
        (ppo_stats.loss, ppo_stats.kl, ppo_stats.entropy), abs=1e-6
    )


def test_a_users_loss_sees_the_whole_micro_batch_even_if_it_spans_several_chunks(learn, small_chunks):
    def centred(logprobs, advantages, entropy, lengths):
        seen.append((len(logprobs), sorted(lengths), entropy.requires_grad))
        return -advantages * (logprobs - logprobs.mean())

    groups, seen = random_groups([[5, 9, 2], [12, 3, 7]]), []
    _, expected = learn(groups, loss=centred)
    small_chunks()
    assert distance(learn(groups, loss=centred)[1], expected) < 1e-5
    assert seen == [(38, [2, 3, 5, 7, 9, 12], False)] * 2


@pytest.mark.parametrize("loss", ["ppo", "gspo"])
def test_a_sampled_vocabulary_saves_the_flops_that_it_reports_and_keeps_the_metrics(learn, loss):
    groups = random_groups([[5, 9, 2], [12, 3, 7]])
    exact_flops, exact, expected = count_flops(learn, groups, builtin_loss=loss)
    flops, stats, found = count_flops(learn, groups, builtin_loss=loss, vocab_share=0.5)
    assert exact_flops - flops == pytest.approx(exact.flops - stats.flops) and flops < exact_flops
    assert (stats.loss, stats.kl, stats.entropy) == (exact.loss, exact.kl, exact.entropy)
    assert 1e-4 < distance(found, expected) < 0.5
    assert distance(learn(groups, builtin_loss=loss, vocab_share=0.5)[1], found) < 1e-6  # The seed fixes the draw.


def test_dr_grpo_is_rewards_less_their_mean_over_a_constant_length(learn):
    groups, plain = random_groups([[5, 9, 2], [12, 3, 7]], seed=3), {"alpha": 0.0, "kl_coef": 0, "entropy_coef": 0}
    stats, found = learn(groups, divide_by_std=False, loss_mean="constant", **plain)
    _, by_token = learn(groups, advantage=lambda rewards: rewards - rewards.mean(), **plain)
    assert stats.grad_norm > 1e-3 and distance(found, {name: grad * 38 / 300 for name, grad in by_token.items()}) < 1e-5


def test_a_users_advantage_sees_the_step_rewards_on_their_tokens(learn):
    def summed(token_rewards, mask):
        seen.append(token_rewards[mask].tolist())
        return token_rewards.sum(1)

    (group,), seen = random_groups([[3, 2]]), []
    judged = zip(group.responses, [(0, 2), ()], [((1.0, -1.0),), (None,)], strict=True)
    learn(
        [replace(group, responses=tuple(replace(r, step_ends=e, step_rewards=j) for r, e, j in judged))],
        advantage=summed,
    )
    assert seen == [[0.5, 0, -0.5, 0, 0]]


def test_a_truncated_response_is_masked_but_stays_in_its_groups_baseline(learn):
    (group,) = random_groups([[5, 9, 2]])
    *whole, last = (replace(r, reward=reward) for r, reward in zip(group.responses, (1.0, 0.0, 0.0), strict=True))
    cut = replace(last, completion=replace(last.completion, truncated=True))
    stats, found = learn([Group(0, group.prompt, (*whole, cut))], alpha=0.0, mask_truncated=True, divide_by_std=False)
    _, expected = learn([Group(0, group.prompt, tuple(whole))], advantage=lambda rewards: rewards - 1 / 3, alpha=0.0)
    assert stats.tokens == 14 and distance(found, expected) < 1e-5


def test_the_overlong_penalty_is_trls():
    from trl.rewards import get_soft_overlong_punishment

    config, lengths = (
        build_config({"generator.max_response_tokens": 100, "algorithm.overlong_tokens": 20}),
        [1, 80, 85, 100],
    )
    theirs = get_soft_overlong_punishment(100, 20)([[0] * n for n in lengths])
    assert [-overlong_penalty(config, n) for n in lengths] == pytest.approx(theirs) == [0, 0, -0.25, -1]


@pytest.mark.parametrize(
    ("kind", "rates"), [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_the_rate_follows_the_roles_own_updates(kind, rates):
    own = {"lr": 1.0, "lr_warmup": 2, "lr_schedule": kind}
    config = build_config({"generator": own, "run.steps": 7, "schedule.verifier_warmup": 1})  # v g g g v g g
    assert [lr_at(config, "generator", step) for step in (2, 3, 4, 6, 7)] == pytest.approx([0.5, 1, *rates])


@pytest.mark.parametrize(
    ("key", "code", "cause"),
    [
        ("loss", "def f(logprobs): return logprobs.sum()", "one loss for each token"),
        ("loss", "def f(logits): return logits", "takes logits, but may ask only for"),
        ("advantage", "def f(rewards): return rewards[:1]", "returned the shape"),
    ],
)
def test_a_wrong_function_is_refused_before_any_model_loads(tmp_path, key, code, cause):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(InputError, match=cause):
        check_hooks(Config().with_overrides({f"algorithm.{key}": f"{tmp_path}/own.py:f"}))


def test_an_overlong_solution_loses_reward():
    values = {"generator.max_response_tokens": 100, "algorithm.overlong_tokens": 20, "algorithm.overlong_penalty": 2}
    config = build_config(values | {"generator.format_weight": 0.5})
    attempts = [Attempt(Solution(completion([0] * n), ParsedSolution(""), (), 0.2), Grade(1.0)) for n in (80, 85, 100)]
    group = generator_group(Episode(0, Problem("", ""), completion([0]).tokens, tuple(attempts)), config)
    assert [response.reward for response in group.responses] == pytest.approx([1.1, 0.6, -0.9])


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(4, -1, 3, 0), (2, -1, 2, 2), (0.5, -1, 0.8, 0), (4, 1, -1.3, 0), (0.5, 1, -0.5, -0.5)],
)
def test_gspos_three_clips(ratio, advantage, loss, slope):
    logprobs = (math.log(ratio) + torch.tensor([0.5, -0.5])).requires_grad_()
    algorithm = AlgorithmConfig(clip=0.2, clip_high=0.3, dual_clip=3.0)
    losses = gspo(logprobs, torch.zeros(2), torch.full((2,), float(advantage)), [2], algorithm)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([loss] * 2) and logprobs.grad.tolist() == pytest.approx([slope] * 2)
