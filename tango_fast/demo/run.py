"""Warm start, measure, train through the real trainer, and measure again."""

import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tango_fast import letters
from tango_fast.builtin import warm_start
from tango_fast.config import Config, Role
from tango_fast.config_file import build_config, parse_override
from tango_fast.demo.measure import SavedModel, is_right, score
from tango_fast.errors import InputError
from tango_fast.run_folder import METRICS, check_folder
from tango_fast.train import train

log = logging.getLogger(__name__)

_HELD_OUT = 1000
_ROLE = {"template": letters.NAME, "max_prompt_tokens": 128, "max_response_tokens": 64}
_RECIPE = {
    "run.steps": 84,  # it ends while some solutions are still wrong: on right ones alone the verifier drifts
    "run.device": "cpu",
    "data.train": letters.NAME,
    "engine.kind": "torch",
    "algorithm.problems": 24,
    "schedule.verifier_warmup": 44,
    "generator.lr": 1.5e-4,
    "verifier.lr": 3e-4,
    **{f"{role}.{key}": value for role in ("generator", "verifier") for key, value in _ROLE.items()},
}


def _configure(out: Path, seed: int, overrides: Sequence[str], start: dict[Role, Path]) -> Config:
    own = {"run.dir": str(out), "run.seed": seed} | {f"{role}.model": str(path) for role, path in start.items()}
    asked = dict(map(parse_override, overrides))
    if fixed := asked.keys() & {*own, "data.train", "verifier.enabled"}:
        raise InputError(f"the demo sets {min(fixed)} itself: use --out and --seed, or `tango-fast train`")
    return build_config(_RECIPE | own | asked)


def run_demo(out: Path | None, seed: int, overrides: Sequence[str]) -> None:
    out = out or next(path for n in itertools.count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    start: dict[Role, Path] = {"generator": out / "start/generator", "verifier": out / "start/verifier"}
    config = _configure(out, seed, overrides, start)
    check_folder(out, "--out", METRICS, "start")

    log.info("warm-starting two tiny models on a noisy teacher, with no step labels")
    warm_start(start, seed)
    problems = letters.problems("test", _HELD_OUT, seed)
    # The verifier is scored on these both times, so that its task does not change with the generator.
    first = SavedModel(config, "generator", start["generator"]).solve(problems)
    before = score(problems, first, first, SavedModel(config, "verifier", start["verifier"]).verify(problems, first))

    train(config)

    end = {role: start[role] if settings.frozen else out / role for role, settings in config.roles.items()}
    last = SavedModel(config, "generator", end["generator"]).solve(problems)
    verifications = SavedModel(config, "verifier", end["verifier"]).verify(problems, first)
    after = score(problems, last, first, verifications)
    summary = {"seed": seed, "before": asdict(before), "after": asdict(after)}
    (out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    print(f"\n{len(problems):,} held-out problems, temperature 1".ljust(41) + "before   after")
    for name, earlier in asdict(before).items():
        print(f"{name.replace('_', ' '):40}{earlier:6.2f}{getattr(after, name):8.2f}")
    shown = next((i for i, problem in enumerate(problems) if not is_right(problem, first[i])), 0)
    print(f"\nThe last letters of{problems[shown].question} spell {problems[shown].answer}.")
    print(f"\nA solution from before training:\n{first[shown].text}")
    print(f"\nThe trained verifier on it:\n{verifications[shown].text}")
    print(f"\nThe trained generator's solution:\n{last[shown].text}\n\nThe run is in {out}")
