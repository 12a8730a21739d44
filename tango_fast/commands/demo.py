"""`tango-fast demo`: trains two tiny models from random weights on a CPU, by SFT and then by Tango."""

import json
from collections.abc import Sequence
from pathlib import Path

from tango_fast.checkpoint.folder import METRICS, RECORD, check_folder, evaluation_folder, make_numbered_folder
from tango_fast.commands.startup.models import TINY_CONFIG, warm_start
from tango_fast.commands.startup.preflight import warm_start_folders
from tango_fast.commands.train import train
from tango_fast.config.load import SHIPPED_CONFIGS, load_config, parse_overrides
from tango_fast.data import letters
from tango_fast.errors import InputError, log
from tango_fast.evaluation.figures import SUMMARY_FILE
from tango_fast.reporting.charts import RunHistory
from tango_fast.reporting.report import report
from tango_fast.runtime.files import write_json

_SCORES = {
    "generator_greedy_accuracy": "letters/pass@1",
    "generator_accuracy": "letters/avg@1",
    "verifier_balanced_accuracy": "letters_steps/balanced_accuracy",
    "verifier_step_f1": "letters_steps/step_f1",
}
_FIXED_KEYS = ("data.train", "verifier.enabled", "eval.benchmarks", "verifier.kind", "eval.samples", "eval.limit")


def demo(out: Path | None, seed: int, overrides: Sequence[str]) -> None:
    """Warm-start and train both models on the last-letter task, and print their scores and an example.

    A demo that was stopped is resumed.
    """
    out = out or _choose_folder(seed)
    user_settings = parse_overrides(overrides)
    settings = {"run.dir": str(out), "run.seed": seed}
    settings |= {f"{role}.model": str(folder) for role, folder in warm_start_folders(out / "start").items()}
    refused = user_settings.keys() & {*settings, *_FIXED_KEYS}
    if refused:
        raise InputError(f"the demo sets {min(refused)} itself: use --out and --seed, or `tango-fast train`")
    config = load_config(SHIPPED_CONFIGS / "demo.toml", settings | user_settings)
    config = config.with_overrides({"eval.greedy": True})
    check_folder(out, "--out", SUMMARY_FILE, *(() if (out / "start").exists() else (METRICS,)))

    if not (out / RECORD).exists():
        log.info("warm-starting two tiny models on a teacher with wrong habits; it takes about a minute")
        warm_start(TINY_CONFIG.with_overrides({"data.train": f"{letters.NAME}_biased"}), {seed: out / "start"})
    train(config)

    scores = RunHistory.read(out).scores
    before = {name: scores[0][key] for name, key in _SCORES.items()}
    after = {name: scores[config.run.steps][key] for name, key in _SCORES.items()}
    write_json(out / SUMMARY_FILE, {"seed": seed, "before": before, "after": after})
    final = evaluation_folder(out, config.run.steps)
    solved = list(map(json.loads, (final / "letters.jsonl").read_text().splitlines()))
    judged = list(map(json.loads, (final / "letters_steps.jsonl").read_text().splitlines()))
    print(f"\n{len(solved):,} held-out problems".ljust(41) + "before   after")
    for name in _SCORES:
        print(f"{name.replace('_', ' '):40}{before[name]:6.2f}{after[name]:8.2f}")
    problem, flawed = next(pair for pair in zip(solved, judged, strict=True) if pair[1]["first_wrong_step"])
    print(f"\nThe last letters of {problem['question']} spell {problem['answer']}.")
    print(f"\nThe noisy teacher's solution:\n{flawed['solution']}")
    print("\nThe trained verifier on it:", *flawed["review"]["verifications"], sep="\n")
    print(f"\nThe trained generator's solution:\n{problem['greedy']['text']}")
    print(f"\nThe run is in {out}, and its report in {report([out], None)}")


def _choose_folder(seed: int) -> Path:
    """Return the folder of an unfinished demo with this seed, or a new folder."""
    started = (path.parents[1] for path in sorted(Path("runs").glob(f"demo-*/start/random-{seed}-generator")))
    return next((folder for folder in started if not (folder / SUMMARY_FILE).exists()), None) or make_numbered_folder(
        "demo"
    )
