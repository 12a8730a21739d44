"""Reads problems from a JSONL or Parquet file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tango_fast import letters
from tango_fast.errors import InputError, first_line
from tango_fast.records import Problem

_QUESTION_KEYS = ("question", "problem", "prompt")
_ANSWER_KEYS = ("answer", "final_answer", "reward_model")
_EURUS_SUFFIX = "\n\nPresent the answer in LaTex format"


def load_problems(source: str) -> list[Problem]:
    if source == letters.NAME:
        return letters.problems("train", 20_000)
    path = Path(source)
    if not path.is_file():
        raise InputError(f"data.train = {source!r} is not a file: give the path of a .jsonl or .parquet file")
    readers = {".jsonl": _jsonl_rows, ".parquet": _parquet_rows}
    if path.suffix.lower() not in readers:
        raise InputError(f"data.train = {source!r}: only .jsonl and .parquet files are read; convert it")
    problems = [_problem(row, f"{path}, row {number}") for number, row in readers[path.suffix.lower()](path)]
    if not problems:
        raise InputError(f"data.train = {source!r} holds no problems: add rows with a question and an answer")
    return problems


def _jsonl_rows(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():  # numbers stay text, so that a gold keeps its spelling
                    yield number, json.loads(line, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, row {number}: {error.msg}; each line must be one JSON object") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: {first_line(error)}; it must be a readable UTF-8 file") from None


def _parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs what it then raises
    try:
        rows = datasets.Dataset.from_parquet(str(path))
    except (OSError, ValueError, datasets.exceptions.DatasetGenerationError) as error:
        raise InputError(f"{path} is not readable Parquet: {first_line(error)}") from None
    yield from enumerate(rows.to_list(), 1)


def _problem(row: Any, where: str) -> Problem:
    if not isinstance(row, dict):
        raise InputError(f"{where} is not an object: each row needs a question and an answer")
    question, answer = _field(row, _QUESTION_KEYS, where), _field(row, _ANSWER_KEYS, where)
    if isinstance(question, list):  # chat messages
        asked = [turn.get("content") for turn in question if isinstance(turn, dict) and turn.get("role") == "user"]
        question = asked[-1].partition(_EURUS_SUFFIX)[0] if asked and isinstance(asked[-1], str) else None
    if isinstance(answer, dict):  # verl's layout
        answer = answer.get("ground_truth")
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    answer = str(answer).rpartition("####")[2].strip() if isinstance(answer, str | int | float) else None
    if not isinstance(question, str) or not question.strip() or not answer:
        raise InputError(f"{where}: the question and the answer must each be non-empty text or a number")
    try:
        (question + answer).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a \\u surrogate pair, which is not text: mend it") from None
    return Problem(question, answer)


def _field(row: dict[str, Any], keys: tuple[str, ...], where: str) -> Any:
    by_name = {name.lower(): value for name, value in row.items()}
    for key in keys:
        if key in by_name:
            return by_name[key]
    raise InputError(f"{where} has the columns {list(row)}: name one of them {' or '.join(keys)}")
