"""The packed, shared, fused, sharded and streamed update against a naive one."""

import math
import random
from dataclasses import replace

import pytest
import torch
from support import (
    CPU,
    ORIGIN,
    completion,
    distance,
    naive_update,
    plain_logprobs,
    plain_model,
    random_groups,
    record_gradients,
)

from tango_fast.checkpoint.models import save_model
from tango_fast.commands.sft import sft_step
from tango_fast.config.schema import AlgorithmConfig, RoleConfig
from tango_fast.model.find import find_model
from tango_fast.model.packing import pack
from tango_fast.records import Group, Response
from tango_fast.runtime.distributed import launch, single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.scorers.reward_model import labelled_response
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

LENGTHS = [[5, 1, 9], [30, 12, 2], [3, 3, 3], [17, 8, 21], [2, 6, 4], [11, 40, 7]]
SETTINGS = RoleConfig(lr=1e-3, temperature=0.8, micro_batch_tokens=16384, recompute_layers=0, grad_clip=0.5)
ALGORITHM = AlgorithmConfig(problems=len(LENGTHS), kl_coef=0.1, entropy_coef=0.05)
ALPHA = 0.3


def nudge(named_parameters):
    """Move a model off its reference, the same way however it is sharded."""
    with torch.no_grad():
        for name, parameter in named_parameters:
            parameter.mul_(1.05 if "mlp" in name else 0.97)


def run_update(world, folder, groups, settings=SETTINGS, algorithm=ALGORITHM, arrival_seed=None):
    policy = Policy(find_model(str(folder)), settings, world, with_reference=algorithm.kl_coef > 0)
    nudge(policy.model.named_parameters())
    gradients, update = record_gradients(policy), Update(policy, algorithm, ALPHA, Trace())
    if arrival_seed is None:
        update.add(groups)
    else:
        for group in random.Random(arrival_seed).sample(groups, len(groups)):
            update.add([group])
            if update.has_work_for(range(world.size)):
                update.backward_on(range(world.size))
    return update.finish(), gradients


def check(outcome, folder, groups, settings=SETTINGS, algorithm=ALGORITHM):
    stats, gradients = outcome
    model = plain_model(folder)
    nudge(model.named_parameters())
    steps = naive_update(model, plain_model(folder), groups, settings, algorithm, ALPHA)
    losses, norms, expected = zip(*steps, strict=True)
    assert stats.optimizer_steps == len(expected) == algorithm.epochs * algorithm.mini_batches
    assert stats.loss == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert stats.grad_norm == pytest.approx(sum(norms) / len(norms), rel=1e-3)
    assert distance(gradients[0], expected[0]) < 1e-5
    assert distance(gradients[-1], expected[-1]) < 2e-3  # Adam magnifies rounding between steps


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("budget", "recompute"), [(1, 0), (64, 1), (4096, -1)])
def test_any_packing_gives_the_same_gradient(world, models, kind, budget, recompute):
    groups, settings = random_groups(LENGTHS), replace(SETTINGS, micro_batch_tokens=budget, recompute_layers=recompute)
    check(run_update(world, models[kind], groups, settings), models[kind], groups)


VARIANTS = [
    {"estimator": "rloo", "loss_mean": "sequence"},
    {"estimator": "reinforce_pp", "kl_kind": "mse"},
    {"epochs": 2, "mini_batches": 3},
    {"estimator": "reinforce_pp", "epochs": 2, "mini_batches": 2, "importance_cap": 1.2},
    {"kl_coef": 0.0},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("arrival_seed", [None, 0, 1])
def test_every_variant_in_any_arrival_order(world, models, variant, arrival_seed):
    case = models["qwen2"], random_groups(LENGTHS), replace(SETTINGS, micro_batch_tokens=90)
    case += (replace(ALGORITHM, **variant),)
    outcome = run_update(world, *case, arrival_seed)
    check(outcome, *case)
    assert (outcome[0].clip_fraction > 0) == ("epochs" in variant)


def test_the_trainer_on_the_interpreted_triton_kernels(models):
    groups = random_groups(LENGTHS)
    with single_process_world(replace(CPU, kernels="triton")) as world:
        check(run_update(world, models["llama"], groups), models["llama"], groups)


def run_cases(world, cases):
    return [run_update(world, *case) for case in cases]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.slow
def test_many_ranks_with_uneven_work(models, ranks):
    small = replace(SETTINGS, micro_batch_tokens=64, recompute_layers=1)
    uneven = random_groups([[300, 280], [1, 2]])  # on 3 ranks: one long, one short, one with nothing
    cases = [
        (models["llama"], random_groups(LENGTHS), small, ALGORITHM, 0),
        (models["qwen3"], random_groups(LENGTHS), small, replace(ALGORITHM, **VARIANTS[3]), 1),
        (models["qwen2"], uneven, SETTINGS, replace(ALGORITHM, problems=2), None),
        (models["qwen2"], uneven[:1], SETTINGS, replace(ALGORITHM, problems=1), 0),
    ]
    for case, outcome in zip(cases, launch(replace(CPU, processes=ranks), run_cases, cases), strict=True):
        check(outcome, *case[:4])


def poison_one_rank(world, folder):
    policy = Policy(find_model(str(folder)), SETTINGS, world, with_reference=False)
    before, report = {name: w.clone() for name, w in policy.weights(torch.float32)}, []
    batch = policy.to_device(pack(random_groups([[4, 5]])))
    for poisoned in (True, True, False):
        policy.backward(batch, policy.clipped_loss(torch.ones(9)))
        if poisoned and world.rank == 1:
            next(policy.model.parameters()).grad.to_local()[0] = math.inf
        finite = math.isfinite(policy.step(9))
        report.append((finite, policy.skipped_in_a_row, distance(dict(policy.weights(torch.float32)), before) > 0))
    return world.gather(report)


def test_a_non_finite_gradient_on_one_rank_is_skipped_on_all(models):
    reports = launch(replace(CPU, processes=2), poison_one_rank, models["llama"])
    assert reports == [[(False, 1, False), (False, 2, False), (True, 0, True)]] * 2


def test_steps_of_1e_6_follow_fp32_under_bf16_compute(models):
    groups, moved = random_groups(LENGTHS), {}
    for dtype in ("float32", "bfloat16"):
        with single_process_world(replace(CPU, dtype=dtype)) as world:
            policy = Policy(find_model(str(models["llama"])), replace(SETTINGS, lr=1e-6), world, with_reference=False)
            for _ in range(5):
                update = Update(policy, replace(ALGORITHM, kl_coef=0.0), ALPHA, Trace())
                update.add(groups)
                update.finish()
            moved[dtype] = {name: w - policy.source.read(name) for name, w in policy.weights(torch.float32)}
    assert moved["bfloat16"]["model.layers.0.mlp.up_proj.weight"].abs().median() == pytest.approx(5e-6, rel=0.1)
    assert distance(moved["bfloat16"], moved["float32"]) < 0.25  # bf16 master weights would give 1


def test_the_final_eos_has_a_gradient_when_it_is_also_the_pad(world, models):
    source = find_model(str(models["qwen2"]))
    eos = source.config.eos_token_id
    assert source.config.pad_token_id == eos
    responses = Response(completion([eos]), 1.0), Response(completion([3, 4]), 0.0)
    groups = [Group(0, completion([1, 2]).tokens, responses)]
    algorithm = AlgorithmConfig(problems=1, kl_coef=0.0, entropy_coef=0.0)
    outcome = run_update(world, models["qwen2"], groups, SETTINGS, algorithm)
    check(outcome, models["qwen2"], groups, SETTINGS, algorithm)
    assert outcome[1][0]["lm_head.weight"].norm(dim=1).argmax() == eos


def test_log_probs_follow_an_update_that_came_after_a_no_grad_pass(world, models, tmp_path):
    policy = Policy(find_model(str(models["llama"])), SETTINGS, world, with_reference=False)
    (group,) = random_groups([[12]])
    batch = policy.to_device(pack([group]))
    policy.backward(batch, policy.clipped_loss(torch.ones(12)))
    before = policy.logprobs(batch)
    policy.step(12)
    save_model(policy, tmp_path / "saved", ORIGIN)
    expected, _ = plain_logprobs(plain_model(tmp_path / "saved"), group.prompt, batch.targets.numpy(), 0.8)
    torch.testing.assert_close(policy.logprobs(batch), expected, atol=1e-5, rtol=0)
    assert (expected - before).abs().min() > 1e-3


def test_sft_takes_the_cross_entropy_gradient(world, models):
    examples = [
        Group(0, g.prompt, (labelled_response(g.responses[0].completion.tokens),)) for g in random_groups(LENGTHS)
    ]
    settings = RoleConfig(micro_batch_tokens=40, grad_clip=1e9)
    policy = Policy(find_model(str(models["qwen2"])), settings, world, with_reference=False)
    gradients, model = record_gradients(policy), plain_model(models["qwen2"])
    metrics = sft_step(policy, examples, 1e-6)
    logprobs = [plain_logprobs(model, g.prompt, g.responses[0].completion.tokens)[0] for g in examples]
    (loss := -torch.cat(logprobs).mean()).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert distance(gradients[0], {name: p.grad for name, p in model.named_parameters()}) < 1e-5
