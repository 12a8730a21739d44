"""The planner's choice of `engine.tensor_parallel`, and the sizes that it refuses."""

import json
import shutil
from dataclasses import replace

import pytest
from support import tiny_config
from transformers import AutoConfig

from tango_fast.cli import main
from tango_fast.commands.plan_compare import _describe_unplayable
from tango_fast.commands.plan_measure import choose_candidates
from tango_fast.commands.startup.preflight import detect_hardware
from tango_fast.config.load import load_config
from tango_fast.errors import InputError
from tango_fast.model.find import dimensions, find_model_info
from tango_fast.model.info import ModelInfo
from tango_fast.planning import advice
from tango_fast.planning.choose import make_plan, rank_plans
from tango_fast.planning.hardware import GIB, H100, PCIE_BANDWIDTH, Hardware
from tango_fast.planning.memory import MemoryEstimate
from tango_fast.planning.role import PlacedRole

DOCKERS_SHM = 64 * 2**20


def on_h100s(gpus, sizes, *overrides, **hardware):
    """Return the arguments of `make_plan` for the paper's recipe, with Qwen2.5 of these sizes in the two roles."""
    config = load_config("paper", overrides)
    infos = {role: find_model_info(f"Qwen/Qwen2.5-{size}") for role, size in zip(config.roles, sizes, strict=True)}
    return config, infos, Hardware(gpus, min(gpus, 8), 80 * GIB, 1024 * GIB, **hardware)


def plan(capfd, *arguments):
    main(["plan", *arguments, "--json"])
    return json.loads(capfd.readouterr().out)


def test_two_32b_models_take_far_fewer_hours_with_the_size_that_is_chosen():
    chosen = make_plan(*on_h100s(32, ("32B", "32B")))
    on_one_gpu = make_plan(*on_h100s(32, ("32B", "32B"), "engine.tensor_parallel=1"))
    assert chosen.fits and on_one_gpu.fits and chosen.plan.tensor_parallel > 1
    assert on_one_gpu.total_seconds > 1.5 * chosen.total_seconds
    assert chosen.plan.sharing == "none"


def test_a_72b_generator_fits_only_with_a_size_that_also_divides_its_7b_verifier():
    ranked = rank_plans(*on_h100s(64, ("72B", "7B")))
    assert {estimate.plan.tensor_parallel for estimate in ranked if estimate.fits} == {4}
    with pytest.raises(InputError, match="would fit with leaving the memory settings to the planner"):
        advice.require_fitting_plan(*on_h100s(64, ("72B", "7B"), "engine.tensor_parallel=1"))


@pytest.mark.parametrize("gpus", [8, 32, 64])
def test_a_size_above_1_is_chosen_only_for_a_gain_over_a_quarter_and_is_otherwise_suggested(gpus):
    ranked = rank_plans(*on_h100s(gpus, ("7B", "7B")))
    one, *several = (make_plan(*on_h100s(gpus, ("7B", "7B"), f"engine.tensor_parallel={n}")) for n in (1, 2, 4))
    gain = one.total_seconds / min(estimate.total_seconds for estimate in several)
    assert (ranked[0].plan.tensor_parallel > 1) == (gain > 1.25)
    assert bool(advice.suggest_tensor_parallel(ranked)) == (1 < gain <= 1.25)


def test_plan_prints_its_suggestion_and_the_suggestion_takes_what_it_says(capfd):
    suggestion = plan(capfd, "paper", "--gpus=32")["suggestion"]
    assert (
        make_plan(*on_h100s(32, ("7B", "7B"), *suggestion["overrides"], liger=True)).gpu_hours
        == suggestion["gpu_hours"]
    )
    main(["plan", "paper", "--gpus=32"])
    assert f"{suggestion['overrides'][0]} is predicted to take {suggestion['gpu_hours']}" in capfd.readouterr().out


def test_a_slow_link_keeps_engines_on_one_gpu():
    arguments = (64, ("7B", "7B"), "memory.network_gbit=3200")
    assert make_plan(*on_h100s(*arguments)).plan.tensor_parallel > 1
    assert make_plan(*on_h100s(*arguments, card=H100._replace(link=PCIE_BANDWIDTH))).plan.tensor_parallel == 1


def test_a_device_holds_its_share_of_the_weights_and_at_least_one_head_of_the_cache():
    config, infos, hardware = on_h100s(8, ("7B", "7B"))
    one, two, eight = (
        PlacedRole(config, "generator", infos["generator"], hardware, tensor_parallel=n) for n in (1, 2, 8)
    )
    assert MemoryEstimate(one).engine_weights == 2 * MemoryEstimate(two).engine_weights == 2 * one.weights
    per_head = 2 * 28 * 128 * 2  # A token has a key and a value of 128 bf16 numbers in each of 28 layers.
    assert [role.cache_bytes_per_token / per_head for role in (one, two, eight)] == [4, 2, 1]


@pytest.mark.parametrize(
    ("gpus", "overrides", "hardware", "message"),
    [
        (8, ["engine.tensor_parallel=8"], {}, "generator's num_attention_heads of 28: set it to 1 or 2 or 4, or"),
        (8, ["engine.tensor_parallel=7"], {}, "the 8 devices of a node: set it to 1 or 2 or 4, or"),
        (16, ["engine.tensor_parallel=16"], {}, "the 8 devices of a node"),
        (7, ["engine.tensor_parallel=7"], {}, "intermediate_size of 18944: set it to 1, or"),
        (4, ["engine.tensor_parallel=4", "schedule.split=true"], {}, "both halves .*: set it to 1 or 2, or"),
        (8, ["engine.tensor_parallel=2"], {"paged_cache": False}, "needs vLLM.*: set it to 1, or"),
        (8, ["engine.tensor_parallel=2"], {"shm_bytes": DOCKERS_SHM}, "1033 MiB in /dev/shm, which has 64 free"),
    ],
    ids=str,
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(gpus, overrides, hardware, message):
    with pytest.raises(InputError, match=message):
        make_plan(*on_h100s(gpus, ("7B", "7B"), *overrides, **hardware))


@pytest.mark.parametrize(("kv_heads", "sizes"), [(1, {1, 2, 3, 6}), (2, {1, 2, 6}), (4, {1, 2}), (6, {1, 2, 3, 6})])
def test_key_value_heads_must_be_divided_or_copied_evenly(kv_heads, sizes):
    config, _, hardware = on_h100s(6, ("7B", "7B"))
    info = ModelInfo(AutoConfig.for_model("llama", **dimensions(2, 768, 1536, 12, kv_heads, 384)))
    ranked = rank_plans(config, dict.fromkeys(config.roles, info), hardware)
    assert {estimate.plan.tensor_parallel for estimate in ranked} == sizes


def test_a_small_dev_shm_keeps_engines_on_one_gpu_and_says_what_that_costs():
    config, infos, hardware = on_h100s(32, ("32B", "32B"), shm_bytes=DOCKERS_SHM)
    estimate = advice.require_fitting_plan(config, infos, hardware)
    assert estimate.plan.tensor_parallel == 1
    assert "--ipc=host" in advice.describe_loss_to_shm(config, infos, estimate)
    config, infos, hardware = on_h100s(8, ("7B", "7B"), shm_bytes=DOCKERS_SHM)
    assert not advice.describe_loss_to_shm(config, infos, make_plan(config, infos, hardware))
    with pytest.raises(InputError, match="1033 MiB free in /dev/shm"):
        advice.require_fitting_plan(*on_h100s(64, ("72B", "7B"), shm_bytes=DOCKERS_SHM))


def test_the_free_space_in_dev_shm_is_read_from_the_machine(tmp_path):
    assert detect_hardware(tiny_config(tmp_path))[1].shm_bytes == pytest.approx(
        shutil.disk_usage("/dev/shm").free, rel=0.1
    )


def test_measuring_tries_another_size_early_and_only_sizes_that_can_work():
    config, infos, hardware = on_h100s(8, ("7B", "7B"))
    sizes = [
        candidate.settings["engine.tensor_parallel"] for candidate in choose_candidates(config, infos, hardware, 20)
    ]
    assert sizes[:3] == [1, 1, 2] and set(sizes) == {1, 2, 4}
    on_four = replace(hardware, ranks=4, node_ranks=4)
    whole_node = config.with_overrides({"engine.tensor_parallel": 4})
    assert not any(
        candidate.settings["schedule.split"] for candidate in choose_candidates(whole_node, infos, on_four, 20)
    )


@pytest.mark.parametrize(("gpus", "size", "splits"), [(3, 1, {False, True}), (6, 2, {False}), (8, 2, {False, True})])
def test_measuring_tries_a_split_exactly_where_the_engines_fit_in_its_halves(gpus, size, splits):
    config, infos, hardware = on_h100s(gpus, ("1.5B", "1.5B"), f"engine.tensor_parallel={size}", "algorithm.problems=4")
    candidates = choose_candidates(config, infos, replace(hardware, gpu=False, device_bytes=2**40, host_bytes=2**50), 2)
    assert {candidate.settings["schedule.split"] for candidate in candidates} == splits


def test_playing_one_rank_leaves_tensor_parallelism_out_and_is_refused_if_the_run_needs_it():
    assert "tensor_parallel above 1 cannot be timed" in _describe_unplayable(*on_h100s(8, ("7B", "7B")))
    for arguments in ((8, ("7B", "7B"), "engine.tensor_parallel=2"), (64, ("72B", "7B"))):
        with pytest.raises(InputError, match="leave out --gpus"):
            _describe_unplayable(*on_h100s(*arguments))


def test_sft_has_no_engines_and_so_ignores_the_size(capfd):
    assert plan(capfd, "sft", "--gpus=8", "engine.tensor_parallel=8")["settings"]["engine.tensor_parallel"] == 1
