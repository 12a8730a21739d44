"""The routes of docs/reproduce.md fit their cards, pass their folders on, and take the hours that the page gives."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from support import ROOT, exits_with

from tango_fast.cli import main
from tango_fast.commands.distill_journal import SELECTED_FILE
from tango_fast.config.load import SHIPPED_CONFIGS, load_config
from tango_fast.errors import InputError
from tango_fast.model.find import find_model_info
from tango_fast.planning import pessimistic
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, H100, Hardware, parse_card
from tango_fast.planning.sampling import plan_sampling
from tango_fast.planning.sft_outputs import require_sft_outputs, unwritten_sft_outputs

PAGE = (ROOT / "docs/reproduce.md").read_text()
BUDGETS = {"Eight H100s": (8, "h100"), "One H100": (1, "h100"), "A 24 GB card": (1, "rtx4090")}


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)^##", PAGE, re.M | re.S)[1]


def first_table(heading):
    """Return the rows of a section's first table, as dicts by column."""
    lines = re.search(r"(^\|.*\n)+", section(heading), re.M)[0].replace("*", "").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def cell(*stages):
    """Format the sums of these (predicted, pessimistic) hours as the page does."""
    return "{:.1f} ({:.1f})".format(*map(sum, zip(*stages, strict=True)))


def plan_directly(name, gpus, card, planner):
    """Return the predicted and the pessimistic hours of a config that fits, without the advice that `plan` adds."""
    config = load_config(name)
    models = {role: settings.model for role, settings in config.roles.items()}
    models |= {role: output.base_model for role, output in unwritten_sft_outputs(config, config.roles)}
    infos = {role: find_model_info(model) for role, model in models.items()}
    node = min(gpus, 8)
    hardware = Hardware(gpus, node, card.gib * GIB, node * 128 * GIB, card=card, liger=True, engines=name != "sft")
    estimate = planner(config, infos, hardware)
    assert estimate.fits
    return estimate.hours, pessimistic.predict_pessimistic(config, infos, estimate, planner).hours


@pytest.mark.parametrize("route", BUDGETS)
def test_a_route_fits_its_card_joins_up_and_takes_the_pages_hours(route, capfd):
    gpus, card = BUDGETS[route]
    commands = [line.split()[1:] for line in section(route).splitlines() if line.startswith("tango-fast ")]
    (_, planned, *flags), (_, teacher), (_, sft), (_, rl), (_, scored, *benchmarks) = commands
    assert [command[0] for command in commands] == ["plan", "distill", "sft", "train", "eval"]
    assert planned == rl and benchmarks == ["math", "out_of_domain", "processbench"]
    assert Path(load_config(sft).data.train) == Path(load_config(teacher).run.dir, SELECTED_FILE)
    assert scored == load_config(rl).run.dir

    def plan(name):
        main(["plan", name, *flags, "--json"])
        result = json.loads(capfd.readouterr().out)
        assert result["fits"] and not result["warnings"] and result["card"] == card
        assert result["gpu_hours"] == pytest.approx(gpus * result["hours"], abs=0.5)
        if name not in (teacher, sft):
            assert Path(load_config(name).generator.model) == Path(load_config(sft).run.dir, "generator")
            assert result["models"]["generator"] == load_config(sft).generator.model
        return result["hours"], result["pessimistic_hours"]

    rows = int(re.search(r"Evaluation is planned as ([\d,]+)", PAGE)[1].replace(",", ""))
    hours = {"The teacher's solutions": plan(teacher), "SFT": plan(sft)}
    hours["Evaluation"] = plan_directly(rl, gpus, parse_card(card), partial(plan_sampling, rows=rows))
    tango = plan(rl)
    expected = {stage: cell(pair) for stage, pair in hours.items()}
    expected |= {"Tango": cell(tango), "In all": cell(tango, *hours.values())}
    if f"`{rl}_fast`" in section(route):
        fast = plan(f"{rl}_fast")
        expected["Tango with the fast config"] = cell(fast)
        expected["In all, with the fast config"] = cell(fast, *hours.values())
    assert {row["Stage"]: row[route] for row in first_table("What it costs") if row[route]} == expected


@pytest.mark.long
def test_the_other_rows_take_the_pages_hours():
    rows = first_table("Other rows of the paper's table")
    planned = [cell(plan_directly(row["Config"].strip("`"), int(row["H100s"]), H100, make_plan)) for row in rows]
    assert [row["Hours"] for row in rows] == planned != []


def test_the_page_has_the_planners_estimate_of_the_teachers_tokens(capfd):
    main(["plan", "one_gpu_distill", "--gpus=1"])
    printed = re.findall(r"([\d,]+) (prompt|response) tokens", capfd.readouterr().out)
    millions = [(str(round(int(count.replace(",", "")) / 1e6)), kind) for count, kind in printed]
    assert re.findall(r"(\d+) million (prompt|response) tokens", PAGE) == millions != []


def test_the_pessimistic_hours_are_for_the_chosen_plan():
    config = load_config("paper_fast")
    infos = dict.fromkeys(config.roles, find_model_info("Qwen/Qwen2.5-7B"))
    chosen = make_plan(config, infos, Hardware(8, 8, 80 * GIB, 1024 * GIB))
    slow = pessimistic.predict_pessimistic(config, infos, chosen, make_plan)
    differing = {key for key, value in chosen.plan.settings.items() if slow.plan.settings[key] != value}
    assert differing == {"engine.max_sequences"}  # The same cache holds fewer of the longer responses.
    assert slow.total_seconds > 1.5 * chosen.total_seconds


def test_every_config_that_starts_from_an_sft_names_its_command_until_the_folder_exists():
    configs = [load_config(path) for path in SHIPPED_CONFIGS.glob("*.toml")]
    starting_from_sft = [config for config in configs if config.generator.model.startswith("runs/")]
    assert len(starting_from_sft) > 10
    for config in starting_from_sft:
        with pytest.raises(InputError, match="does not exist yet: run `tango-fast sft ") as error:
            require_sft_outputs(config, config.roles)
        sft = load_config(re.search(r"tango-fast sft (\w+)", str(error.value))[1])
        assert config.generator.model == f"{sft.run.dir}/generator"
    Path("runs/sft/generator").mkdir(parents=True)
    require_sft_outputs(load_config("paper"), ["generator"])


@pytest.mark.parametrize("command", [["train", "desktop"], ["solve", "desktop", "--question", "1 + 1?"]])
def test_a_command_that_needs_the_sft_says_so_before_it_downloads_anything(command, capfd):
    with exits_with(2):
        main(command)
    assert "run `tango-fast sft desktop_sft`" in capfd.readouterr().err
