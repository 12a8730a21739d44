"""`tango-fast demo`: a warm start and then Tango, on last-letter concatenation, from nothing, on a CPU."""

import json
from collections.abc import Sequence
from pathlib import Path

from tango_fast.checkpoint.folder import METRICS, RECORD, Row, check_folder, evaluation_folder, new_folder
from tango_fast.commands.startup.models import TINY_CONFIG, warm_start
from tango_fast.commands.startup.preflight import warm_start_folders
from tango_fast.commands.train import train
from tango_fast.config.load import SHIPPED_CONFIGS, load_config, parse_overrides
from tango_fast.data import letters
from tango_fast.errors import InputError, log
from tango_fast.evaluation.figures import SUMMARY_FILE
from tango_fast.reporting.charts import History
from tango_fast.reporting.report import report
from tango_fast.runtime.files import write_json

_SCORES = {
    "generator_greedy_accuracy": "letters/pass@1",
    "generator_accuracy": "letters/avg@1",
    "verifier_balanced_accuracy": "letters_steps/balanced_accuracy",
    "verifier_step_f1": "letters_steps/step_f1",
}
_FIXED = ("data.train", "verifier.enabled", "eval.benchmarks", "verifier.kind", "eval.samples", "eval.limit")


def demo(out: Path | None, seed: int, overrides: Sequence[str]) -> None:
    out = out or _folder(seed)
    asked = parse_overrides(overrides)
    own = {"run.dir": str(out), "run.seed": seed} | {
        f"{r}.model": str(m) for r, m in warm_start_folders(out / "start").items()
    }
    fixed = asked.keys() & {*own, *_FIXED}
    if fixed:
        raise InputError(f"the demo sets {min(fixed)} itself: use --out and --seed, or `tango-fast train`")
    config = load_config(SHIPPED_CONFIGS / "demo.toml", own | asked)
    config = config.with_overrides({"eval.greedy": True})
    check_folder(out, "--out", SUMMARY_FILE, *(() if (out / "start").exists() else (METRICS,)))

    if not (out / RECORD).exists():
        log.info("warm-starting two tiny models on a teacher with wrong habits; it takes about a minute")
        warm_start(
            TINY_CONFIG.with_overrides({"run.seed": seed, "data.train": f"{letters.NAME}_biased"}), out / "start"
        )
    train(config)

    scores = History.read(out).scores
    last = evaluation_folder(out, config.run.steps)
    before = {name: scores[0][key] for name, key in _SCORES.items()}
    after = {name: scores[config.run.steps][key] for name, key in _SCORES.items()}
    write_json(out / SUMMARY_FILE, {"seed": seed, "before": before, "after": after})
    solved = _rows(last / "letters.jsonl")
    judged = _rows(last / "letters_steps.jsonl")
    print(f"\n{len(solved):,} held-out problems".ljust(41) + "before   after")
    for name in _SCORES:
        print(f"{name.replace('_', ' '):40}{before[name]:6.2f}{after[name]:8.2f}")
    n = next(n for n, row in enumerate(judged) if row["first_wrong_step"])
    print(f"\nThe last letters of {solved[n]['question']} spell {solved[n]['answer']}.")
    print(f"\nThe noisy teacher's solution:\n{judged[n]['solution']}")
    print("\nThe trained verifier on it:", *judged[n]["review"]["verifications"], sep="\n")
    print(f"\nThe trained generator's solution:\n{solved[n]['greedy']['text']}")
    print(f"\nThe run is in {out}, and its report in {report([out], None)}")


def _folder(seed: int) -> Path:
    """That of a demo of this seed that was stopped, or a new one."""
    begun = (path.parents[1] for path in sorted(Path("runs").glob(f"demo-*/start/random-{seed}-generator")))
    return next((folder for folder in begun if not (folder / SUMMARY_FILE).exists()), None) or new_folder("demo")


def _rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]
