"""The options of a multiple-choice question, however a row holds them."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from itertools import count, takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from tango_fast.data.rows import Cells, check_literal

LISTS = ("options", "choices", "answer_choices", "answer_options")
_PREFIXES = ("option_", "option", "choice_", "choice", "opt_")  # of a letter or a number
_LETTERED = ("answer_", "answer", "op", "")  # of a letter alone
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+\d.][-+\d.e]*+""")
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[\s,]*+)*+\]")
_LABELLED = re.compile(r"[(\[]?([A-Za-z](?= ?[)\].:])|\d\d?(?=[)\]]|[.:]\s)) ?[)\].:](.*)", re.DOTALL)
_INLINE_LABEL = re.compile(r"(?<!\S)\(?([A-Za-z]) ?[).:]")


class Option(NamedTuple):
    label: str
    text: str  # empty where a row leaves this place unused
    line: str  # as the question shows it


def has_options(columns: Collection[str]) -> bool:
    return any(name in columns for name in LISTS) or bool(_option_columns(tuple(columns)))


def in_bare_columns(row: Cells) -> bool:
    """Columns named only a, b, c may as well hold a problem's coefficients."""
    return not _listed(row) and "a" in _option_columns(tuple(row))


def read_options(row: Cells) -> list[Option]:
    held = _listed(row) or [row[name] for name in _option_columns(tuple(row))]
    if isinstance(held, dict):
        in_two_lists = isinstance(held.get("text"), list)
        options = _options(held["text"], held.get("label") or ()) if in_two_lists else _options(held.values(), held)
    elif all(isinstance(each, dict) and "text" in each for each in held):
        options = _options([each["text"] for each in held], [each["label"] for each in held if "label" in each])
    else:
        options = _options(held, ())
    return options if any(option.text for option in options) else []


@lru_cache(maxsize=256)
def _option_columns(columns: tuple[str, ...]) -> list[str]:
    for prefix in (*_PREFIXES, *_LETTERED):
        for marks in (ascii_lowercase, count(0), count(1)) if prefix in _PREFIXES else (ascii_lowercase,):
            names = list(takewhile(columns.__contains__, (f"{prefix}{mark}" for mark in marks)))
            if len(names) > 1:
                return names
    return []


def _listed(row: Cells) -> Any:
    held = next((row[name] for name in LISTS if row.get(name)), None)
    if isinstance(held, str):
        return _parsed(held.strip())
    return held if isinstance(held, list | dict) else None


def _parsed(cell: str) -> Any:
    """A table's cell spells its list as JSON, Python or numpy does, or as labelled text. Nothing is run."""
    if cell.lower() in ("", "none", "null", "nan", "n/a"):
        return None
    check_literal(cell, is_python=True)
    with suppress(ValueError):
        if cell[0] in "[{":
            return json.loads(cell, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _FLAT_LIST.fullmatch(cell):  # numpy leaves the commas out, so Python would join its texts into one
            return [ast.literal_eval(item) if item[0] in "'\"" else item for item in _ITEM.findall(cell)]
        held = ast.literal_eval(cell.replace("}\n {", "}, {"))
        if isinstance(held, list | tuple | dict):
            return held
    starts: list[int] = []
    for found in _INLINE_LABEL.finditer(cell):
        if ascii_lowercase.index(found[1].lower()) == len(starts):
            starts.append(found.start())
    if len(starts) > 1 and starts[0] == 0:
        return [cell[start:end].strip().rstrip(",;") for start, end in zip(starts, [*starts[1:], None], strict=True)]
    if "\n" in cell and cell[0] not in "[{":
        return [line for line in cell.splitlines() if line.strip()]
    raise ValueError(
        f"its options, {cell[:60]!r}, cannot be told apart: write them as a JSON list, or rename the column if they "
        "are no options"
    )


def _options(held: Collection[object], labels: Collection[object]) -> list[Option]:
    texts = ["" if each is None or each != each else str(each).strip() for each in held]  # NaN is a missing cell
    own = [found for found in map(_LABELLED.fullmatch, texts) if found]
    if own and len(own) == sum(map(bool, texts)):
        marks = [found[1].upper() for found in own]
        if marks in (list(ascii_uppercase[: len(own)]), [str(n + 1) for n in range(len(own))]):
            return [Option(found[1], found[2].strip(), found[0]) for found in own]
    if len(labels) != len(texts):
        labels = ascii_uppercase if len(texts) <= len(ascii_uppercase) else range(1, len(texts) + 1)
    return [Option(str(label), text, f"{label}) {text}") for label, text in zip(labels, texts, strict=False)]
