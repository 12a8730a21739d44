"""`tango-fast distill`: a teacher answers every problem once, in the step format, for `sft`."""

import json
import logging
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tango_fast.checkpoint import run_folder
from tango_fast.checkpoint.identity import identity
from tango_fast.checkpoint.manager import write_record
from tango_fast.checkpoint.released import dated, models_as_released
from tango_fast.config import Config
from tango_fast.data.load import load_problems
from tango_fast.data.store import Problems
from tango_fast.errors import InputError, Stopped
from tango_fast.evaluation.best_of_n import BestOfN, request
from tango_fast.launch.inference import EnginePool, InferenceService
from tango_fast.records import Completion
from tango_fast.runtime import signals
from tango_fast.runtime.files import atomic
from tango_fast.text.parsing import WELL_FORMED, solution_format

log = logging.getLogger(__name__)

ANSWERS, KEPT = "answers.jsonl", "distilled.jsonl"
_AHEAD = 4  # engine-loads of requests in flight, so that one long answer leaves no engine idle


def distill(config: Config) -> None:
    folder = Path(config.run.dir)
    run_folder.check_folder(folder, "run.dir", *(() if (folder / run_folder.RECORD).exists() else (ANSWERS, KEPT)))
    config, released = dated(config), models_as_released(config)  # its answers are in the order of that reading
    problems, notes = load_problems(config.data, golds=False, as_released=released)
    if config.distill.keep == "right" and not any(problem.answer for problem in problems):
        raise InputError("distill.keep = 'right', but no problem has a gold answer: set data.answer, or keep others")
    service = InferenceService(config, ["generator"], released)
    run_folder.check_same_run(
        folder, made_of := identity("distill", config, problems, service.sources, service.prompters, service.reward)
    )
    log.info("%s", "\n".join(notes))
    with run_folder.held(folder):
        write_record(config, service.sources, service.reward, paths=service.paths, identity=made_of)
        if (done := _whole_lines(folder / ANSWERS)) < len(problems):
            with (
                service.started() as (best_of_n, pool),
                signals.listening(*signals.STOPS),
                (folder / ANSWERS).open("a", buffering=1) as file,
            ):
                for row in tqdm(
                    _answers(best_of_n, pool, problems, done), total=len(problems), initial=done, unit="answer"
                ):
                    file.write(json.dumps(row) + "\n")
                    if number := signals.requested():
                        raise Stopped(number, "stopped: run the same command to go on")
        _select(folder, config.distill.keep)


def _whole_lines(path: Path) -> int:
    """How many answers there are. A line that a crash left unfinished is cut off."""
    count = size = 0
    with path.open("ab+") as file:
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line:
                break
            if not (line.startswith(b'{"index": %d, ' % count) and line.endswith(b"}\n")):
                raise InputError(f"{path}, row {count + 1} was edited: restore the file, and edit {KEPT} instead")
            count, size = count + 1, size + len(line)
        file.truncate(size)
    return count


def _answers(best_of_n: BestOfN, pool: EnginePool, problems: Problems, start: int) -> Iterator[dict[str, Any]]:
    """In the problems' order, so that the file's length says where to go on."""
    config, prompter = best_of_n.config, best_of_n.prompters["generator"]
    window = _AHEAD * config.engine.max_sequences * len(pool.engines["generator"])
    flying: deque[Future[Completion] | None] = deque()
    for index in range(start, len(problems)):
        for ahead in range(index + len(flying), min(index + window, len(problems))):
            asked = request(config, "generator", prompter.ask_to_solve(problems[ahead].question), ahead)
            flying.append(pool.submit("generator", asked) if asked else None)
        problem, future = problems[index], flying.popleft()
        text = prompter.read(future.result()) if future else ""
        truncated = future.result().truncated if future else True
        grade = best_of_n.graders.submit(problem.answer, text, problem.question).result() if problem.answer else None
        yield {
            "index": index,
            **asdict(problem),
            "response": text,
            "truncated": truncated,
            "well_formed": not truncated and solution_format(text, config.generator.step_style) >= WELL_FORMED,
            "right": grade and grade.correct and not truncated,
        }


def _select(folder: Path, keep: str) -> None:
    counts = Counter[str]()
    with atomic(folder / KEPT) as partial, (folder / ANSWERS).open() as answers, partial.open("w") as kept:
        for line in answers:
            row = json.loads(line) | {"all": True}
            counts.update(key for key in ("all", "well_formed", "right", "truncated") if row[key])
            if row[keep]:
                kept.write(line)
    tally = ", ".join(f"{counts[key]} {key.replace('_', '-')}" for key in ("well_formed", "right", "truncated"))
    log.info("%d answers: %s; kept %d in %s", counts["all"], tally, counts[keep], folder / KEPT)
