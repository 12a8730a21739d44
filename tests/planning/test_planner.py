"""Tests of the planner against FSDP2's memory tracker, and of `tango-fast plan` as it is used."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import triton.language as tl
from support import CPU, ROOT, KernelFloat, exits_with, prepared, random_groups, tiny_config
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from tango_fast.cli import main
from tango_fast.commands.plan_measure import _track_peak_memory, choose_candidates
from tango_fast.config.load import load_config
from tango_fast.config.schema import Config
from tango_fast.errors import InputError
from tango_fast.model.attention import repeats_keys
from tango_fast.model.decoder import Decoder
from tango_fast.model.find import find_model, find_model_info
from tango_fast.model.info import ModelInfo
from tango_fast.model.lora import add_adapters
from tango_fast.model.packing import pack
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.memory import MemoryEstimate, max_live_requests
from tango_fast.planning.role import PlacedRole
from tango_fast.runtime.devices import choose_compute, trainer_memory_cap
from tango_fast.runtime.distributed import World
from tango_fast.runtime.processes import Worker
from tango_fast.trainer.policy import Policy, _local
from tango_kernels import _gradient, _head, _spans, tuning


def tracked_bytes(role, tokens):
    """Return the resting and the peak bytes of the real Policy on fake tensors, on the code paths that a GPU takes."""
    ranks = role.shard_ranks
    info = role.model_info
    many_keys = info.kv_heads == info.config.num_attention_heads  # The plan allows for the most that a batch may copy.
    template = 3 * tokens // 20 if many_keys else 370
    batch = pack(random_groups([[(tokens - template - 30) // 20] * 5] * 4, template=template))
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        compute = replace(choose_compute(CPU), dtype=torch.bfloat16, attention="varlen")
        world = World(0, ranks, 1, compute, init_device_mesh("cpu", (ranks,)), None)
        source = SimpleNamespace(config=info.config, read=lambda name, rows: torch.zeros(()))
        with FakeTensorMode(allow_non_fake_inputs=True):
            policy = Policy(source, role.settings, world, with_reference=True)
            staged = policy.to_device(batch)
            advantages = torch.ones(len(batch.targets))
            for weight in policy.model.parameters():  # Between micro-batches, the gradients already exist.
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            policy.optimizer.step()
            tracker = FSDPMemTracker(policy.model, policy.optimizer)
            unsharded = [weight for weight in policy.model.parameters() if _local(weight) is weight]
            with tracker:
                tracker.track_inputs(unsharded)  # The tracker finds only FSDP2's parameters by itself.
                resting = tracker.get_tracker_snapshot()[compute.device]["Total"]
                policy.backward(staged, policy.clipped_loss(advantages, vocab_share=role.config.algorithm.vocab_share))
            frozen = policy.reference.parameters() if policy.reference else []
            reference = sum(_local(weight).untyped_storage().nbytes() for weight in frozen)
            return reference + resting, reference + tracker.get_tracker_snapshot("peak")[compute.device]["Total"]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "ranks", "tokens", "recompute", "lora"),
    [
        ("1.5B", 1, 16384, 0, 0),
        ("1.5B", 8, 16384, 28, 0),
        ("1.5B", 32, 8192, 14, 0),
        ("7B", 1, 8192, 28, 0),
        ("7B", 8, 8192, 19, 0),
        ("7B", 32, 32768, 28, 0),
        ("7B", 1, 8192, 20, 32),
        ("sampled 1.5B", 8, 8192, 28, 32),
        ("qwen3_moe", 8, 16384, 0, 0),
        ("qwen3_moe", 8, 8192, 8, 0),
        ("qwen3_5_text", 8, 4096, 0, 0),
        ("qwen3_5_text", 8, 4096, 2, 32),
        ("phi3", 8, 16384, 2, 0),
    ],
)
@pytest.mark.slow
def test_the_memory_estimate_is_within_4_percent_of_the_tracker(monkeypatch, size, ranks, tokens, recompute, lora):
    monkeypatch.setattr("tango_fast.trainer.policy.Decoder", unset_fake_temporarily()(Decoder))
    # On a GPU, these allocate nothing large.
    monkeypatch.setattr(_head, "_multiply_into", lambda total, *_, **__: total)
    monkeypatch.setattr(_head, "compute_statistics", lambda chunk, _: torch.empty(4, chunk.count))
    monkeypatch.setattr(_gradient.LogitGradient, "_iter_slices", lambda *_: ())
    monkeypatch.setattr(_gradient.LogitGradient, "compute_norms", lambda _: torch.empty(info.config.vocab_size))
    config = Config().with_overrides({"generator.recompute_layers": recompute, "generator.lora_rank": lora})
    config = config.with_overrides({"algorithm.vocab_share": 0.5 if size.startswith("sampled") else 1.0})
    hardware = Hardware(ranks, min(ranks, 8), 80 * GIB, 2**40, repeats_keys=repeats_keys("varlen"))
    if size.endswith("B"):
        info = find_model_info(f"Qwen/Qwen2.5-{size.split()[-1]}")
    else:  # The model has its family's default widths.
        depth = {"num_hidden_layers": 2, "full_attention_interval": 2} if "3_5" in size else {"num_hidden_layers": 8}
        info = ModelInfo(AutoConfig.for_model(size, **depth))
    monkeypatch.setattr(_spans, "CPU_CHUNK_ROWS", tuning().rows)
    role = PlacedRole(config, "generator", info, hardware, ranks)
    resting, peak = tracked_bytes(role, tokens)
    memory = MemoryEstimate(role)
    state = memory.state + memory.gradients
    working = memory.micro_batch(tokens, recompute)
    print(f"tracked {peak / GIB:.1f} GiB, predicted {(state + working) / GIB:.1f}")
    assert state == pytest.approx(resting, rel=0.01)
    assert working == pytest.approx(peak - resting, rel=0.1)
    assert state + working == pytest.approx(peak, rel=0.04)


def plan(capfd, name, *arguments):
    main(["plan", str(ROOT / "configs" / name), "--json", *arguments])
    return json.loads(capfd.readouterr().out)


def on_h100s(gpus, *overrides, name="paper", host_gib=1024, **kind):
    """Return the arguments of `make_plan` for Qwen2.5-7B on this many H100s."""
    config = load_config(name, overrides)
    hardware = Hardware(gpus, min(gpus, 8), 80 * GIB, host_gib * GIB, **kind)
    return config, dict.fromkeys(config.roles, find_model_info("Qwen/Qwen2.5-7B")), hardware


def settings(*arguments, **keys):
    return make_plan(*on_h100s(*arguments, **keys)).plan.settings


@pytest.mark.parametrize(
    ("name", "gpus"), [("paper", 8), ("paper_32b", 32), ("paper_fast", 8), ("one_gpu_fast", 1), ("one_gpu_1.5b", 1)]
)
def test_the_shipped_configs_fit_in_80_gib(capfd, name, gpus):
    result = plan(capfd, f"{name}.toml", f"--gpus={gpus}")
    assert result["fits"] and 40 < result["peak_gib"] == max(result["phases_gib"].values()) <= 76
    seconds = 300 * result["step_seconds"]["generator"] + 140 * result["step_seconds"]["verifier"]
    assert 0 < result["checkpoint_hours"] < 0.05 * result["hours"]
    assert result["gpu_hours"] == pytest.approx(gpus * (seconds / 3600 + result["checkpoint_hours"]), rel=0.01)
    assert result["hours"] == pytest.approx(result["gpu_hours"] / gpus, abs=0.06)
    assert result["settings"]["memory.offload"] != "optimizer"
    chosen = [f"{key}={value}" for key, value in result["settings"].items()]  # These must be valid overrides.
    assert plan(capfd, f"{name}.toml", f"--gpus={gpus}", *chosen) == result | {"suggestion": None}


@pytest.mark.slow
def test_it_needs_no_network(tmp_path):
    command = [sys.executable, "-m", "tango_fast", "plan", ROOT / "configs/one_gpu.toml", "--gpus", "1"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    assert "It fits, with" in subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_every_remedy_for_a_run_that_does_not_fit_works(capfd):
    result = plan(capfd, "paper.toml", "--gpus=1")
    lora, gpus, host = result["would_fit_with"]
    assert not result["fits"]
    for remedy in (lora.split(), [f"--gpus={gpus.split()[0]}"], [f"memory.host_gib={host.split()[0]}"]):
        result = plan(capfd, "paper.toml", "--gpus=1", *remedy)
        assert result["fits"]
    assert result["settings"]["memory.offload"] == "optimizer"


def test_desktop_fits_a_desktop_and_is_what_full_training_is_pointed_to(capfd):
    desktop = "--gpus=1", "memory.gpu_gib=23.5", "memory.host_gib=32"
    assert plan(capfd, "desktop.toml", *desktop)["fits"]
    result = plan(capfd, "one_gpu_1.5b.toml", *desktop)
    assert result["would_fit_with"][0] == "generator.lora_rank=32 verifier.lora_rank=32"


@pytest.mark.slow
def test_where_no_one_change_fits_the_nearest_plan_combines_several(capfd):
    asked = "--gpus=1", "memory.gpu_gib=23.5", "memory.host_gib=32", "generator.micro_batch_tokens=32768"
    asked += ("generator.recompute_layers=0",)
    nearest = plan(capfd, "one_gpu_1.5b.toml", *asked)["would_fit_with"][0].split()
    assert {"generator.micro_batch_tokens=0", "generator.lora_rank=32"} <= set(nearest)
    assert plan(capfd, "one_gpu_1.5b.toml", *asked, *nearest)["fits"]


@pytest.mark.slow
def test_a_setting_in_the_config_is_kept_even_if_it_does_not_fit(capfd):
    result = plan(capfd, "paper.toml", "--gpus=8", "generator.recompute_layers=0", "generator.micro_batch_tokens=32768")
    assert not result["fits"] and result["settings"]["generator.recompute_layers"] == 0
    assert result["would_fit_with"][0] == "leaving the memory settings to the planner"


def test_train_takes_the_planners_choices_unless_overridden(models, tmp_path):
    folders = [f"{role}.model={models['llama']}" for role in ("generator", "verifier")]
    generator, verifier = prepared(
        tiny_config(tmp_path, *folders, "verifier.micro_batch_tokens=77")
    ).plan.roles.values()
    assert (generator.micro_batch_tokens, verifier.micro_batch_tokens) == (4096, 77)
    assert generator.recompute_layers == 0 < generator.cache_gib


def test_model_info_comes_from_a_config_alone_and_known_models_have_their_published_sizes(models, tmp_path):
    (tmp_path / "config.json").write_text((models["qwen3"] / "config.json").read_text())
    assert find_model_info(str(tmp_path)).parameters == dict(find_model(str(models["qwen3"])).shapes)
    config = load_config(ROOT / "configs/paper.toml")
    hardware = Hardware(1, 1, GIB, GIB)
    sizes = {"Qwen/Qwen2.5-1.5B": 1.54, "Qwen/Qwen2.5-Math-7B": 7.62, "meta-llama/Llama-3.1-8B-Instruct": 8.03}
    for name, billions in sizes.items():
        assert round(PlacedRole(config, "generator", find_model_info(name), hardware).weights / 1e9, 2) == billions


def test_without_mps_the_paper_recomputes_little_and_with_it_engines_share_the_gpu():
    alone = settings(8)
    assert max(alone[f"{role}.recompute_layers"] for role in ("generator", "verifier")) <= 10
    assert alone["memory.sharing"] == "none" != settings(8, concurrent=True)["memory.sharing"]


def test_nodes_share_a_model_only_over_a_network_that_is_known_to_be_fast():
    assert settings(32)["memory.shard_ranks"] == 8 < settings(32, "memory.network_gbit=3200")["memory.shard_ranks"]


def test_plan_says_what_it_assumes_and_what_approximations_save(capfd):
    main(["plan", "paper", "--gpus=16", "memory.sharing=none"])
    output = capfd.readouterr().out
    assert "memory.network_gbit=400" in output and "Speculative decoding is assumed" in output
    assert "%  schedule.steps_per_wake=4: " in output
    assert "schedule.max_staleness=1: memory.sharing" not in output  # The planner chooses that sharing anyway.


def test_each_approximation_saves_what_plan_predicts_with_it_and_a_refused_one_says_why(capfd):
    arguments = "--gpus=8", "algorithm.estimator=reinforce_pp", "memory.offload=idle_role", "verifier.cache_gib=12"
    exact = plan(capfd, "paper.toml", *arguments)
    trades = {trade["overrides"][0]: trade for trade in exact["trades"]}
    refused = trades.pop("algorithm.verify_share=0.5")
    assert refused["saved_share"] is None and "would bias reinforce_pp" in refused["obstacle"]
    for name in ("schedule.steps_per_wake=4", "engine.fp8=true"):
        traded = plan(capfd, "paper.toml", *arguments, name)
        assert trades[name]["gpu_hours"] == traded["gpu_hours"] < 0.95 * exact["gpu_hours"]
        assert trades[name]["saved_share"] == pytest.approx(1 - traded["gpu_hours"] / exact["gpu_hours"], abs=0.005)
        assert [name] not in [trade["overrides"] for trade in traded["trades"]]


def test_each_of_paper_fasts_approximations_pays():
    fast = make_plan(*on_h100s(8, name="paper_fast")).total_seconds
    for undone in ("schedule.steps_per_wake=1", "algorithm.verify_by_alpha=false"):
        assert make_plan(*on_h100s(8, undone, name="paper_fast")).total_seconds > 1.15 * fast


@pytest.mark.parametrize("gpus", [2, 8, 16, 32])
def test_auto_splits_where_that_predicts_5_percent(gpus):
    lora = ["generator.lora_rank=32", "verifier.lora_rank=32"] if gpus == 2 else []
    overrides = (f"schedule.split={value}" for value in ("auto", "true", "false"))
    auto, split, colocated = (
        make_plan(*on_h100s(gpus, override, "engine.tensor_parallel=1", *lora)) for override in overrides
    )
    assert split.fits
    assert 0 < split.plan.settings["engine.max_sequences"] <= 2 * colocated.plan.settings["engine.max_sequences"]
    assert auto == (split if colocated.total_seconds > 1.05 * split.total_seconds else colocated)
    assert gpus < 16 or auto.plan.settings["schedule.split"] is True


@pytest.mark.parametrize(
    "against",
    [
        "schedule.mode=serial",
        "schedule.mode=async",
        "schedule.steps_per_wake=2",
        "algorithm.estimator=reinforce_pp",
        "algorithm.epochs=2",
        "algorithm.mini_batches=2",
        "algorithm.keep_accuracy=[0.2,0.8]",
        "verifier.enabled=false",
        "verifier.kind=orm",
        "memory.sharing=engines",
        "memory.shard_ranks=16",
    ],
)
def test_auto_does_not_split_against_the_config(against):
    assert settings(16, against)["schedule.split"] is False


def test_auto_does_not_split_on_a_cpu_or_beyond_the_hosts_memory():
    assert settings(16, gpu=False, host_gib=8192)["schedule.split"] is False
    short = "verifier.mean_response_tokens=300", "algorithm.problems=128"
    assert settings(8, *short)["schedule.split"] is True
    # Each half of a split would offload its own copy of the state.
    assert settings(8, *short, "memory.offload=idle_role", host_gib=512)["schedule.split"] is False


@pytest.mark.parametrize(("gpus", "shards", "advice"), [(1, 0, "two ranks"), (8, 8, "halve it")])
def test_a_split_without_two_shard_groups_is_refused(gpus, shards, advice):
    with pytest.raises(InputError, match=advice):
        settings(gpus, "schedule.split=true", f"memory.shard_ranks={shards}")


def test_auto_counts_on_speculation_only_with_vllm_on_a_gpu_and_leaves_the_key_to_the_check():
    keys = (f"engine.speculation={value}" for value in ("auto", "true", "false"))
    auto, on, off = (make_plan(*on_h100s(8, "schedule.split=false", key)) for key in keys)
    assert auto.total_seconds == on.total_seconds < 0.9 * off.total_seconds
    assert "engine.speculation" not in auto.plan.settings
    torch_engine = (on_h100s(8, f"engine.speculation={value}", paged_cache=False) for value in ("auto", "false"))
    assert len({make_plan(*arguments).total_seconds for arguments in torch_engine}) == 1


def test_a_scorer_without_an_engine_has_no_process_on_the_host():
    generative, orm = (
        on_h100s(16, "memory.offload=none", "schedule.split=false", f"verifier.kind={kind}")
        for kind in ("generative", "orm")
    )
    assert make_plan(*generative).host - make_plan(*orm).host == 8 * 4 * GIB


def test_the_first_candidates_to_measure_try_the_split_and_speculation_both_ways():
    def tried(*arguments, **keys):
        chosen = [candidate.settings for candidate in choose_candidates(*on_h100s(*arguments, **keys), count=3)]
        return [(overrides["schedule.split"], overrides["engine.speculation"]) for overrides in chosen]

    assert tried(16, "engine.tensor_parallel=1") == [(True, True), (False, True), (True, False)]
    assert set(tried(16, "schedule.split=true", "engine.speculation=false")) == {(True, False)}
    assert tried(2, "generator.lora_rank=8", "verifier.lora_rank=8", gpu=False)[:2] == [(False, False), (True, False)]


def test_longer_responses_take_longer_and_steps_per_wake_raises_the_live_sequences(capfd):
    keys = "run.seed=0", "generator.mean_response_tokens=1400", "generator.max_response_tokens=8192"
    usual, *longer = (plan(capfd, "grpo.toml", "--gpus=8", key)["step_seconds"]["generator"] for key in keys)
    assert min(longer) > 1.5 * usual
    four = plan(capfd, "grpo.toml", "--gpus=8", "schedule.steps_per_wake=4")
    assert four["settings"]["engine.max_sequences"] == 4 * 32 * 5 and four["step_seconds"]["generator"] < 0.8 * usual


@pytest.mark.parametrize(("name", "twice"), [("sft", "run.steps=1600"), ("distill", "--rows=226000")])
def test_another_commands_time_follows_its_work(capfd, name, twice):
    usual, doubled = (plan(capfd, f"{name}.toml", "--gpus=8", *more) for more in ([], [twice]))
    assert usual["fits"] and len(usual["models"]) == 1
    assert doubled["gpu_hours"] == pytest.approx(2 * usual["gpu_hours"], rel=0.1)


def test_a_frozen_prm_costs_less_than_an_orm_that_learns(capfd):
    plain, frozen, learning = (plan(capfd, f"{name}.toml", "--gpus=8")["gpu_hours"] for name in ("grpo", "prm", "orm"))
    assert plain < frozen < learning


def test_a_card_is_planned_by_its_memory_bandwidth_and_matmul_rate(capfd):
    cards = "h200", "h100", "80,3.35,500", "A100"
    hours = [plan(capfd, "one_gpu.toml", "--gpus=1", f"--card={card}")["hours"] for card in cards]
    assert hours == sorted(set(hours))
    assert plan(capfd, "desktop.toml", "--gpus=1", "--card=4090")["peak_gib"] < 23.5


def test_the_trainers_cap_leaves_the_engines_their_room_and_a_margin():
    assert trainer_memory_cap(free=50 * GIB, reserved=20 * GIB, withheld=4 * GIB, engines=25 * GIB) == 40 * GIB


def test_the_measured_peak_counts_a_child_process_and_outlasts_it():
    size = 2**28

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)

    # The child starts first, because until it has called exec it shows this process's memory as its own.
    code = f"import sys; input(); held = b'x' * {size}; sys.stdin.read()"
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, bufsize=0)
    with _track_peak_memory(torch.device("cpu")) as peak:
        wait_until(lambda: peak[0])
        before = peak[0]
        with child:
            child.stdin.write(b"\n")
            wait_until(lambda: peak[0] - before > size)
        time.sleep(0.2)  # This allows a few more polls, after the child has gone.
    assert peak[0] - before == pytest.approx(size, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [[], ["--gpus=8"]], ids=["here", "one rank of eight"])
def test_measuring_survives_a_candidate_that_is_killed_for_its_memory(capfd, monkeypatch, ranks):
    started = []

    def worker(*arguments, **named):
        started.append(Worker(*arguments, **named))
        if len(started) == 1:
            started[0].process.kill()  # The kernel's OOM killer does the same.
        return started[-1]

    monkeypatch.setattr("tango_fast.runtime.calls.Worker", worker)
    result = plan(capfd, "tiny.toml", "--measure", "--candidates=2", "engine.kind=torch", *ranks)
    killed, timed = result["candidates"]
    assert killed["measured_seconds"] is None and "signal 9" in killed["error"]
    assert timed["error"] is None and timed["measured_seconds"] > 0.01 and timed["measured_peak_gib"] > 0
    assert result["settings"] == timed["settings"] != killed["settings"]
    assert bool(result["left_out"]) == bool(ranks)  # One played rank cannot time a split.
    assert load_config("tiny", result["overrides"]).memory.shard_ranks == (8 if ranks else 1)


@pytest.mark.slow
@pytest.mark.long
def test_measuring_on_two_ranks_times_the_split_too(capfd):
    result = plan(capfd, "tiny.toml", "--measure", "--candidates=2", "engine.kind=torch", "run.processes=2")
    assert [row["settings"]["schedule.split"] for row in result["candidates"]] == [False, True]
    assert all(row["measured_seconds"] for row in result["candidates"])


@pytest.mark.parametrize(
    "arguments",
    [
        "--mps",
        "--measure --candidates=0",
        "--measure --gpus=64 schedule.split=true",
        "--gpus=0",
        "--gpus=8 --card=h10",
        "--gpus=8 --card=80,0,nan",
        "--gpus=12",
        "--gpus=8 generator.model= verifier.model=",
        "--gpus=8 --jsno",
    ],
)
def test_bad_arguments_get_one_line(capfd, arguments):
    with exits_with(2):
        main(["plan", str(ROOT / "configs/paper.toml"), *arguments.split()])
    assert len(capfd.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("overrides", "warned"),
    [
        ([], []),
        (["generator.max_response_tokens=4000"], ["about 3656 tokens is too long for the verifier"]),
        (["generator.max_response_tokens=4000", "verifier.kind=prime"], []),
        (["generator.model=Qwen/Qwen2.5-Math-7B", "generator.max_prompt_tokens=3000"], ["has 4096 positions"]),
    ],
    ids=str,
)
def test_lengths_that_the_verifier_or_the_model_cannot_hold_get_a_warning(capfd, overrides, warned):
    warnings = plan(capfd, "paper.toml", "--gpus=8", "generator.model=Qwen/Qwen2.5-7B", *overrides)["warnings"]
    assert all(part in warning for part, warning in zip(warned, warnings, strict=True))


@pytest.mark.parametrize("name", ["grpo", "orm"])
def test_sharing_with_a_verifier_engine_that_the_run_lacks_is_refused(capfd, name):
    with exits_with(2):
        main(["plan", name, "--gpus=8", "memory.sharing=verifier"])
    assert "is for a verifier's engine, and this run has none" in capfd.readouterr().err


QWEN_3_5 = {  # These are the GPUs, their GiB and the widths, for the 27B and the 2B model.
    "paper": (
        8,
        80,
        {
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_hidden_layers": 64,
            "num_attention_heads": 24,
            "linear_num_value_heads": 48,
        },
    ),
    "desktop": (
        1,
        23.5,
        {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
        },
    ),
}


@pytest.mark.parametrize("name", QWEN_3_5)
def test_an_engine_is_given_no_more_live_requests_than_its_cache_has_recurrent_states_for(name):
    gpus, gib, sizes = QWEN_3_5[name]
    info = ModelInfo(AutoConfig.for_model("qwen3_5_text", **sizes))
    config = load_config(name)
    hardware = Hardware(gpus, gpus, gib * GIB, 2048 * GIB)
    config = config.with_overrides(make_plan(config, dict.fromkeys(config.roles, info), hardware).plan.settings)
    for role, settings in config.roles.items():
        live = max_live_requests(PlacedRole(config, role, info, hardware), settings.cache_gib * GIB)
        # vLLM pads a page to one layer's state, and a block has a page for each attention layer.
        block = 4 * info.state_values / len(info.recurrent_layers) * len(info.attention_layers)
        assert 1 <= live <= config.engine.max_sequences <= settings.cache_gib * GIB // block


def test_vllms_table_of_token_counts_is_planned_for():
    info = find_model_info("Qwen/Qwen2.5-7B")
    config = Config().with_overrides({"engine.speculation": False})
    paged, dense = (
        MemoryEstimate(PlacedRole(config, "generator", info, Hardware(1, 1, 0, 0, paged_cache=paged_cache)))
        for paged_cache in (True, False)
    )
    assert paged.decoding_buffers(1024) - dense.decoding_buffers(1024) == 4 * 1024 * 152064


def test_desktop_is_planned_for_its_own_card(capsys):
    main(["plan", "desktop", "--gpus", "1"])
    assert "GPUs: 1 of 23.5 GiB" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it runs Liger's kernels in the interpreter")
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_estimate_falls_by_what_ligers_layers_save_less(models, monkeypatch, lora_rank):
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))  # libdevice is not interpreted.
    monkeypatch.setattr("liger_kernel.ops.swiglu.float", KernelFloat, raising=False)
    info = find_model_info(str(models["qwen2"]))
    config = Config().with_overrides({"generator.lora_rank": lora_rank})

    def saved_by_the_last_layer(liger):
        model = Decoder(info.config, torch.bfloat16, liger=liger)
        if lora_rank:
            add_adapters(model, lora_rank, 1)
        model.to(torch.bfloat16).materialise(torch.device("cpu"))
        sizes = {}

        def count(tensor):
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        totals = []
        for layer in model.layers:
            layer.register_forward_hook(lambda *_: totals.append(sum(sizes.values())))
        tokens = torch.arange(8)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            model(tokens, tokens, lambda layer, q, k, v, *_: (q + (k + v).sum()).contiguous(), lambda *_: None)
        return (totals[-1] - totals[-2]) / len(tokens)

    def estimated(liger):
        role = PlacedRole(config, "generator", info, Hardware(1, 1, 80 * GIB, 2**40, liger=liger))
        return MemoryEstimate(role).micro_batch(2**20, recompute=0) / 2**20 / role.layers

    saved_less = saved_by_the_last_layer(False) - saved_by_the_last_layer(True)
    assert estimated(False) - estimated(True) == pytest.approx(saved_less, rel=0.02)
