"""`tango-fast experiment`: trains variants of one config over the same seeds, and compares them in a table and a plot.

Each variant is called an arm, and is defined by its overrides of the shared config.
"""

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
from tango_fast.commands.startup.models import warm_start
from tango_fast.commands.startup.parallel_runs import run_in_parallel
from tango_fast.commands.startup.preflight import check_roles, warm_start_folders
from tango_fast.commands.train import prepare_training, train
from tango_fast.config.load import build_config, parse_overrides
from tango_fast.config.schema import BUILTIN, ROLES, Config, Settings, as_tuple
from tango_fast.config.scorer_kinds import SCORER_KINDS
from tango_fast.config.unused import unused_in_training
from tango_fast.data import letters
from tango_fast.errors import InputError, warn
from tango_fast.records import REFERENCE_ASSISTED
from tango_fast.reporting.charts import VERIFIER_ACCURACY, RunHistory
from tango_fast.reporting.comparison import (
    TRAINING_ACCURACY,
    Score,
    format_seed_table,
    format_table,
    plot_curves,
    read_curves,
)
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import local_rank_count, threads_per_process
from tango_fast.runtime.files import atomic_file, write_text
from tango_fast.runtime.status import activity

_LETTERS_SCORES = {  # The task's name is put before each key.
    "Generator greedy accuracy": Score("generator", "/pass@1"),
    "Generator accuracy": Score("generator", "/avg@1"),
    "Verifier balanced accuracy": Score("verifier", "_steps/balanced_accuracy"),
    "Verifier step F1": Score("verifier", "_steps/step_f1"),
}
_RESULT_FILES = ("results.md", "results.json", "results.png")
_VERIFIER_METRICS = ("f1", "balanced_accuracy", "step_f1")


def builtin_arms(config: Config) -> dict[str, dict[str, object]]:
    """Return the overrides of each built-in arm, or nothing if the config has no generative verifier.

    An arm that trains only one role gives it as many updates as it gets in Tango. A branch keeps the kind of its
    parent's verifier, so it has no ORM and no PRIME.
    """
    if not config.scorer.generative:
        return {}
    first = config.run.branch_step
    generator_steps, verifier_steps = (
        first + version_at(config, role, config.run.steps + 1) - version_at(config, role, first + 1) for role in ROLES
    )
    cycle = config.schedule.generator_steps + config.schedule.verifier_steps
    eval_every = math.ceil(config.eval.every * config.schedule.generator_steps / cycle)
    prime_defaults = {f"verifier.{key}": value for key, value in SCORER_KINDS["prime"].defaults.items()}
    generator_only: dict[str, object] = {"run.steps": generator_steps, "eval.every": eval_every}
    reward_models = {
        "orm": generator_only | {"verifier.kind": "orm"},
        "prime": generator_only | {"verifier.kind": "prime"} | prime_defaults,
    }
    return {
        "tango": {},
        # α = 0 also turns off the step rewards of a user's reward function.
        "grpo": generator_only | {"verifier.enabled": False, "eval.votes": 0, "algorithm.alpha": 0.0},
        **({} if first else reward_models),
        "frozen_verifier": generator_only | {"verifier.frozen": True, "verifier.lora_rank": 0},
        "frozen_generator": {"run.steps": verifier_steps, "generator.frozen": True, "generator.lora_rank": 0},
        "no_class_weights": {"algorithm.class_weights": "none"},
        "constant_alpha": {"algorithm.alpha_schedule": "constant"},
    }


def experiment(
    values: Settings,
    seeds: Sequence[int],
    names: Sequence[str],
    defined: Sequence[Sequence[str]],
    jobs: int | None = None,
) -> None:
    """Train every arm on every seed, `jobs` runs at a time, and write the comparison into `run.dir`.

    `values` are the settings that the arms share. `names` selects built-in arms, and each item of `defined` is an
    arm's name followed by its overrides. On a last-letter task, each seed first warm-starts both models for the
    arms that do not branch from a checkpoint.
    """
    config = build_config(values)
    jobs = _choose_jobs(config, jobs)
    if jobs > 1:
        values = {**values, "run.threads": threads_per_process(config.run, jobs * local_rank_count(config.run))}
        config = build_config(values)
    folder = Path(config.run.dir)
    seeds = list(dict.fromkeys(seeds))
    if min(seeds) < 0:
        raise InputError(f"--seeds {min(seeds)}: use seeds from 0 up")
    check_folder(folder, "run.dir", *(() if any(folder.glob("seed-*")) else _RESULT_FILES))
    on_letters = config.data.train in letters.TASKS and config.scorer.generative
    if on_letters:
        check_roles(config, ROLES)
        values = {**values, "eval.benchmarks": config.data.train, "eval.samples": 1, "eval.votes": 0}
    overrides = _select_arms(config, names, defined)
    arms = {name: _build_arm(values, name, settings, config.run.branch_step) for name, settings in overrides.items()}
    # An arm may turn off the feature that a shared setting is for, so that setting goes back to its default there.
    # An unused setting that the arm itself sets, or that no arm uses, stays for `prepare_training` to refuse.
    never_used = set(unused_in_training(config)).intersection(*map(unused_in_training, arms.values()))
    for name, arm in arms.items():
        to_reset = unused_in_training(arm).keys() - never_used - overrides[name].keys()
        arms[name] = arm.with_overrides({key: attrgetter(key)(Config()) for key in to_reset})

    warm_started = [name for name, arm in arms.items() if on_letters and not arm.run.branch_from]
    seed_dirs = {seed: folder / f"seed-{seed}" for seed in seeds}
    if warm_started:
        with activity("warm-starting the models"):
            warm_start(config, seed_dirs, jobs)  # This resumes an earlier one, unless it was made from other models.
    runs: dict[str, list[Config]] = {name: [] for name in arms}
    for seed, seed_dir in seed_dirs.items():
        for name, arm in arms.items():
            unchanged = [role for role in ROLES if getattr(arm, role).model == getattr(config, role).model]
            start = {
                f"{role}.model": str(warm_start_folders(seed_dir)[role]) for role in unchanged if name in warm_started
            }
            runs[name].append(arm.with_overrides(start | {"run.seed": seed, "run.dir": str(seed_dir / name)}))
    for name, configs in runs.items():
        with activity(f"the arm {name}"):  # A mistake in any arm is reported before the first one trains.
            _, run_start = prepare_training(configs[0])
        changes = [change.text for change in run_start.changes if change.key != "run.seed"]
        if changes and run_start.is_new_branch:
            warn("the arm %s differs from the run that it branches from: %s", name, "; ".join(changes))
    by_name = {f"seed-{seed}/{name}": runs[name][index] for index, seed in enumerate(seeds) for name in runs}
    run_in_parallel(train, by_name, jobs)
    with activity("comparing the arms"):
        table = _write_results(folder, seeds, runs, _letters_scores(config) if on_letters else _find_scores(runs))
    print(f"{table}\nThe table, its curves and the plot are in {folder}/results.md, .json and .png")


def _choose_jobs(config: Config, jobs: int | None) -> int:
    """Return how many runs to train at once. By default that is one, or on a CPU as many as `run.threads` allows."""
    on_cpu = choose_compute(config.run).device.type == "cpu"
    if jobs is None:
        return max(1, len(os.sched_getaffinity(0)) // config.run.threads) if on_cpu and config.run.threads else 1
    if jobs < 1:
        raise InputError(f"--jobs {jobs}: use 1 or more")
    if jobs > 1 and not on_cpu:
        raise InputError(
            f"--jobs {jobs}, but each run plans to use all the memory of the GPUs that it sees: start one command for "
            "each set of GPUs, with its own CUDA_VISIBLE_DEVICES and --seeds, and then one with all the seeds"
        )
    return jobs


def _select_arms(config: Config, names: Sequence[str], defined: Sequence[Sequence[str]]) -> dict[str, Settings]:
    """Return the overrides of each arm to run. If no arm is named or defined, all the built-in arms are run.

    A defined arm that has a built-in arm's name, such as `grpo` or `grpo-wide`, starts from that arm's overrides.
    """
    built_in = builtin_arms(config)
    if not built_in and (names or not defined):
        raise InputError("the built-in arms need a generative verifier: give your own, as --arm NAME key=value")
    unknown = set(names) - built_in.keys()
    if unknown:
        raise InputError(f"--arms {min(unknown)}: choose from {', '.join(built_in)}, or define it with --arm")
    arms: dict[str, Settings] = {name: built_in[name] for name in built_in if name in names or not (names or defined)}
    for name, *words in defined:
        if not re.fullmatch(r"[^\W_][\w.+-]*", name) or name.startswith(("sft-", "random-")):
            raise InputError(
                f"--arm {name}: begin with a plain name for its folder, as in --arm slow generator.lr=1e-7"
            )
        if name in arms:
            raise InputError(f"the arm {name} is named twice: rename one, as {name}-2")
        overrides = parse_overrides(words)
        reserved = overrides.keys() & {"run.dir", "run.seed"}
        if reserved:
            raise InputError(f"--arm {name} may not set {min(reserved)}: set run.dir for all arms, and use --seeds")
        arms[name] = built_in.get(name.partition("-")[0], {}) | overrides
    return arms


def _build_arm(values: Settings, name: str, overrides: Settings, branch_step: int = 0) -> Config:
    """Return an arm's config. ProcessBench is dropped from its benchmarks if the arm has nothing that judges steps."""
    if overrides.get("run.steps") == branch_step:
        raise InputError(f"the arm {name} would have no steps: raise run.steps, and freeze no role")
    try:
        arm = build_config({**values, **overrides})
    except InputError as error:
        raise InputError(f"in the arm {name}, {error}") from None
    if arm.scorer.judges_steps or "processbench" not in str(arm.eval.benchmarks):
        return arm
    benchmarks = [benchmark for entry in as_tuple(arm.eval.benchmarks) for benchmark in entry.split(",")]
    kept = tuple(benchmark for benchmark in benchmarks if not benchmark.startswith("processbench"))
    return arm.with_overrides({"eval.benchmarks": kept, "eval.every": arm.eval.every if kept else 0})


def _letters_scores(config: Config) -> dict[str, Score]:
    task = str(config.data.train).removeprefix(BUILTIN)
    return {title: Score(role, task + key) for title, (role, key) in _LETTERS_SCORES.items()}


def _find_scores(runs: Mapping[str, Sequence[Config]]) -> dict[str, Score]:
    """Return the metrics on which the finished arms can be compared, by title, with the generator's first.

    An arm without any benchmark score adds its training accuracy. If no benchmark scores the verifier, its balanced
    accuracy in training is added.
    """
    scores = {}
    for configs in runs.values():
        evaluations = RunHistory.read(Path(configs[0].run.dir)).scores.values()
        for key in (key for metrics in evaluations for key in metrics if "/accuracy_with" not in key):
            scores[key] = Score("verifier" if key.rpartition("/")[2] in _VERIFIER_METRICS else "generator", key)
        if not any(evaluations):
            scores["Accuracy on the training batch"] = Score("generator", TRAINING_ACCURACY)
    if all(score.role == "generator" for score in scores.values()):
        scores["Verifier balanced accuracy in training"] = Score("verifier", VERIFIER_ACCURACY)
    return dict(sorted(scores.items(), key=lambda item: item[1].role))


def _write_results(
    folder: Path, seeds: Sequence[int], runs: Mapping[str, Sequence[Config]], scores: Mapping[str, Score]
) -> str:
    """Write the tables, the curves and the plot into the folder, and return the tables' text."""
    curves = {name: read_curves(configs, scores) for name, configs in runs.items()}
    scores = {title: score for title, score in scores.items() if any(title in arm for arm in curves.values())}
    text = "\n".join(format_table(curves, list(scores)))
    text += f" Mean ± standard deviation over seeds {', '.join(map(str, seeds))}.\n"
    text += "\n" + "\n".join(format_seed_table(curves, next(iter(scores)), seeds)) + "\n" if len(seeds) > 1 else ""
    assisted = [name for name, configs in runs.items() if RunHistory.read(Path(configs[0].run.dir)).reference_assisted]
    text += f"\nIn {', '.join(assisted)}, {REFERENCE_ASSISTED}.\n" if assisted else ""
    table_file, json_file, plot_file = (folder / name for name in _RESULT_FILES)
    write_text(table_file, text)
    write_text(
        json_file,
        json.dumps({"seeds": seeds, "arms": curves, "reference_assisted": assisted}, default=np.ndarray.tolist) + "\n",
    )
    with atomic_file(plot_file) as partial:
        plot_curves(curves, scores).savefig(partial, dpi=100, format="png")
    return text
