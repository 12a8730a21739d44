"""`tango-fast experiment`: arms of one config, each over the same seeds, in one table and plot."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np

from tango_fast.algorithm.schedule import version_at
from tango_fast.checkpoint.folder import check_folder
from tango_fast.commands.startup.models import run_in_parallel, warm_start
from tango_fast.commands.startup.preflight import check_roles, warm_start_folders
from tango_fast.commands.train import prepare_training, train
from tango_fast.config.load import build_config, parse_overrides
from tango_fast.config.schema import BUILTIN, ROLES, Config, Settings, as_tuple
from tango_fast.config.scorer_kinds import SCORER_KINDS
from tango_fast.config.unused import unused_in_training
from tango_fast.data import letters
from tango_fast.errors import InputError
from tango_fast.reporting.charts import VERIFIER_ACCURACY, History
from tango_fast.reporting.comparison import TRAINING_ACCURACY, Score, curves_of, plot, table
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.files import atomic_file, write_text

_LETTERS_SCORES = {  # each key follows the task's name
    "Generator greedy accuracy": Score("generator", "/pass@1"),
    "Generator accuracy": Score("generator", "/avg@1"),
    "Verifier balanced accuracy": Score("verifier", "_steps/balanced_accuracy"),
    "Verifier step F1": Score("verifier", "_steps/step_f1"),
}
_RESULTS = ("results.md", "results.json", "results.png")
_OF_THE_VERIFIER = ("f1", "balanced_accuracy", "step_f1")


def arms_of(config: Config) -> dict[str, dict[str, object]]:
    """The built-in ones, for a config of Tango. Each gives a role that it trains as many updates as Tango does."""
    if not config.scorer.generative:
        return {}
    generator, verifier = (version_at(config, role, config.run.steps + 1) for role in ROLES)
    cycle = config.schedule.generator_steps + config.schedule.verifier_steps
    every = math.ceil(config.eval.every * config.schedule.generator_steps / cycle)
    prime = SCORER_KINDS["prime"].defaults
    alone = {"run.steps": generator, "eval.every": every}
    return {
        "tango": {},
        "grpo": alone | {"verifier.enabled": False, "eval.votes": 0, "algorithm.alpha": 0.0},  # no step rewards
        "orm": alone | {"verifier.kind": "orm"},
        "prime": alone | {"verifier.kind": "prime"} | {f"verifier.{key}": each for key, each in prime.items()},
        "frozen_verifier": alone | {"verifier.frozen": True, "verifier.lora_rank": 0},
        "frozen_generator": {"run.steps": verifier, "generator.frozen": True, "generator.lora_rank": 0},
        "no_class_weights": {"algorithm.class_weights": "none"},
        "constant_alpha": {"algorithm.alpha_schedule": "constant"},
    }


def experiment(values: Settings, seeds: Sequence[int], names: Sequence[str], defined: Sequence[Sequence[str]]) -> None:
    """`names` are of built-in arms, and each of `defined` is a name with its overrides."""
    config = build_config(values)
    folder = Path(config.run.dir)
    seeds = list(dict.fromkeys(seeds))
    if min(seeds) < 0:
        raise InputError(f"--seeds {min(seeds)}: use seeds from 0 up")
    check_folder(folder, "run.dir", *(() if any(folder.glob("seed-*")) else _RESULTS))
    on_letters = config.data.train in letters.TASKS and config.scorer.generative
    if on_letters:
        check_roles(config, ROLES)
        values = {**values, "eval.benchmarks": config.data.train, "eval.samples": 1, "eval.votes": 0}
    overrides = _overrides(config, names, defined)
    arms = {name: _arm(values, name, own) for name, own in overrides.items()}
    # An arm may turn off what a shared setting is for. `prepare` refuses one that it sets itself, or that no arm uses.
    never_used = set(unused_in_training(config)).intersection(*(unused_in_training(a) for a in arms.values()))
    for name, arm in arms.items():
        shared = unused_in_training(arm).keys() - never_used - overrides[name].keys()
        arms[name] = arm.with_overrides({key: attrgetter(key)(Config()) for key in shared})
    on_cpu = choose_compute(config.run).device.type == "cpu" and config.run.threads
    at_once = max(1, len(os.sched_getaffinity(0)) // config.run.threads) if on_cpu else 1

    runs: dict[str, list[Config]] = {name: [] for name in arms}
    for seed in seeds:
        home = folder / f"seed-{seed}"
        if on_letters:
            warm_start(config.with_overrides({"run.seed": seed}), home, at_once)  # resumes, and refuses other models
        for name, arm in arms.items():
            unchanged = [role for role in ROLES if getattr(arm, role).model == getattr(config, role).model]
            start = {f"{role}.model": str(warm_start_folders(home)[role]) for role in unchanged if on_letters}
            runs[name].append(arm.with_overrides(start | {"run.seed": seed, "run.dir": str(home / name)}))
    for configs in runs.values():
        prepare_training(configs[0])  # so that a mistake in the last arm is told before the first has trained
    run_in_parallel(train, (run for row in zip(*runs.values(), strict=True) for run in row), at_once)
    _write_results(folder, seeds, runs, _letters_scores(config) if on_letters else _scores(runs))


def _overrides(config: Config, names: Sequence[str], defined: Sequence[Sequence[str]]) -> dict[str, Settings]:
    """An arm named as a built-in one, with or without a -suffix, starts from that one."""
    built_in = arms_of(config)
    if not built_in and (names or not defined):
        raise InputError("the built-in arms need a generative verifier: give your own, as --arm NAME key=value")
    unknown = set(names) - built_in.keys()
    if unknown:
        raise InputError(f"--arms {min(unknown)}: choose from {', '.join(built_in)}, or define it with --arm")
    arms: dict[str, Settings] = {name: own for name, own in built_in.items() if name in names or not (names or defined)}
    for name, *words in defined:
        if not re.fullmatch(r"[^\W_][\w.+-]*", name) or name.startswith(("sft-", "random-")):
            raise InputError(
                f"--arm {name}: begin with a plain name for its folder, as in --arm slow generator.lr=1e-7"
            )
        if name in arms:
            raise InputError(f"the arm {name} is named twice: rename one, as {name}-2")
        own = parse_overrides(words)
        fixed = own.keys() & {"run.dir", "run.seed"}
        if fixed:
            raise InputError(f"--arm {name} sets {min(fixed)}, which the experiment does: use run.dir and --seeds")
        arms[name] = built_in.get(name.partition("-")[0], {}) | own
    return arms


def _arm(values: Settings, name: str, overrides: Settings) -> Config:
    if overrides.get("run.steps") == 0:
        raise InputError(f"the arm {name} would have no steps: raise run.steps, and freeze no role")
    try:
        arm = build_config({**values, **overrides})
    except InputError as error:
        raise InputError(f"in the arm {name}, {error}") from None
    if arm.scorer.judges_steps or "processbench" not in str(arm.eval.benchmarks):
        return arm
    words = [word for each in as_tuple(arm.eval.benchmarks) for word in each.split(",")]
    kept = tuple(word for word in words if not word.startswith("processbench"))
    return arm.with_overrides({"eval.benchmarks": kept, "eval.every": arm.eval.every if kept else 0})


def _letters_scores(config: Config) -> dict[str, Score]:
    task = str(config.data.train).removeprefix(BUILTIN)
    return {title: Score(role, task + key) for title, (role, key) in _LETTERS_SCORES.items()}


def _scores(runs: Mapping[str, Sequence[Config]]) -> dict[str, Score]:
    """All that the arms were scored on, the generator's first. An arm with no score has its training accuracy."""
    scores = {}
    for configs in runs.values():
        evaluations = History.read(Path(configs[0].run.dir)).scores.values()
        for key in (key for figures in evaluations for key in figures if "/accuracy_with" not in key):
            scores[key] = Score("verifier" if key.rpartition("/")[2] in _OF_THE_VERIFIER else "generator", key)
        if not any(evaluations):
            scores["Accuracy on the training batch"] = Score("generator", TRAINING_ACCURACY)
    if all(score.role == "generator" for score in scores.values()):
        scores["Verifier balanced accuracy in training"] = Score("verifier", VERIFIER_ACCURACY)
    return dict(sorted(scores.items(), key=lambda item: item[1].role))


def _write_results(
    folder: Path, seeds: Sequence[int], runs: Mapping[str, Sequence[Config]], scores: Mapping[str, Score]
) -> None:
    curves = {name: curves_of(configs, scores) for name, configs in runs.items()}
    scores = {title: score for title, score in scores.items() if any(title in arm for arm in curves.values())}
    text = "\n".join(table(curves, list(scores)))
    text += f" Mean ± standard deviation over seeds {', '.join(map(str, seeds))}.\n"
    as_text, as_json, as_plot = (folder / name for name in _RESULTS)
    write_text(as_text, text)
    write_text(as_json, json.dumps({"seeds": seeds, "arms": curves}, default=np.ndarray.tolist) + "\n")
    with atomic_file(as_plot) as partial:
        plot(curves, scores).savefig(partial, dpi=100, format="png")
    print(f"{text}The table, its curves and the plot are in {folder}/results.md, .json and .png")
