"""Reading of multiple-choice options, which a row holds as a list, as a struct or in one column each."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from itertools import count, takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from tango_fast.data.rows import Cells, check_literal_size

OPTION_LIST_KEYS = ("options", "choices", "answer_choices", "answer_options")
_PREFIXES = ("option_", "option", "choice_", "choice", "opt_")  # A letter or a number follows these.
_LETTER_PREFIXES = ("answer_", "answer", "op", "")  # Only a letter follows these.
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+\d.][-+\d.e]*+""")
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM.pattern})[\s,]*+)*+\]")
_LABELLED_OPTION = re.compile(r"[(\[]?([A-Za-z](?= ?[)\].:])|\d\d?(?=[)\]]|[.:]\s)) ?[)\].:](.*)", re.DOTALL)
_INLINE_LABEL = re.compile(r"(?<!\S)\(?([A-Za-z]) ?[).:]")


class Option(NamedTuple):
    """One option of a multiple-choice question."""

    label: str
    text: str  # This is empty if the row leaves the option unused.
    line: str  # This is how the question shows the option, such as "B) square".


def has_options(columns: Collection[str]) -> bool:
    """Return whether the columns include a list of options, or one column for each option."""
    return any(name in columns for name in OPTION_LIST_KEYS) or bool(_option_columns(tuple(columns)))


def has_bare_options(row: Cells) -> bool:
    """Return whether the row's only candidates for options are "bare" columns, which are named just a, b, c and so on.

    Such columns are ambiguous, because they could also hold a problem's coefficients.
    """
    return not _read_option_list(row) and "a" in _option_columns(tuple(row))


def read_options(row: Cells) -> list[Option]:
    """Return the row's options, or an empty list if it has none.

    Besides a list of texts, the row may hold `{"label": [...], "text": [...]}`, a mapping from label to text, or a list
    of `{"label": ..., "text": ...}`.
    """
    values = _read_option_list(row) or [row[name] for name in _option_columns(tuple(row))]
    if isinstance(values, dict) and isinstance(values.get("text"), list):
        options = _label_options(values["text"], values.get("label") or ())
    elif isinstance(values, dict):
        options = _label_options(values.values(), values)
    elif all(isinstance(item, dict) and "text" in item for item in values):
        labels = [item["label"] for item in values if "label" in item]
        options = _label_options([item["text"] for item in values], labels)
    else:
        options = _label_options(values, ())
    return options if any(option.text for option in options) else []


@lru_cache(maxsize=256)
def _option_columns(columns: tuple[str, ...]) -> list[str]:
    """Return the first series of two or more option columns, such as `option_a`, `option_b` or `choice1`, `choice2`."""
    for prefix in (*_PREFIXES, *_LETTER_PREFIXES):
        for suffixes in (ascii_lowercase, count(0), count(1)) if prefix in _PREFIXES else (ascii_lowercase,):
            names = list(takewhile(columns.__contains__, (f"{prefix}{suffix}" for suffix in suffixes)))
            if len(names) > 1:
                return names
    return []


def _read_option_list(row: Cells) -> Any:
    """Return the list or struct in the row's column of options, or None if there is none."""
    cell = next((row[name] for name in OPTION_LIST_KEYS if row.get(name)), None)
    if isinstance(cell, str):
        return _parse_option_list(cell.strip())
    return cell if isinstance(cell, list | dict) else None


def _parse_option_list(cell: str) -> Any:
    """Parse options that are stored as text, without running any code. Return None for a missing value.

    The text may be JSON, a Python literal, a printed numpy array, labelled text such as `a) 1, b) 2`, or one option
    per line.
    """
    if cell.lower() in ("", "none", "null", "nan", "n/a"):
        return None
    check_literal_size(cell, is_python=True)
    with suppress(ValueError):
        if cell[0] in "[{":
            return json.loads(cell, parse_float=str)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _FLAT_LIST.fullmatch(cell):  # numpy prints no commas, so Python would concatenate the strings.
            return [ast.literal_eval(item) if item[0] in "'\"" else item for item in _LIST_ITEM.findall(cell)]
        literal = ast.literal_eval(cell.replace("}\n {", "}, {"))
        if isinstance(literal, list | tuple | dict):
            return literal
    starts: list[int] = []  # These are the offsets of the labels a, b, c and so on.
    for match in _INLINE_LABEL.finditer(cell):
        if ascii_lowercase.index(match[1].lower()) == len(starts):
            starts.append(match.start())
    if len(starts) > 1 and starts[0] == 0:
        return [cell[start:end].strip().rstrip(",;") for start, end in zip(starts, [*starts[1:], None], strict=True)]
    if "\n" in cell and cell[0] not in "[{":
        return [line for line in cell.splitlines() if line.strip()]
    raise ValueError(
        f"its options, {cell[:60]!r}, cannot be split into a list: write them as a JSON list, or rename the column if "
        "it does not hold options"
    )


def _label_options(values: Collection[object], labels: Collection[object]) -> list[Option]:
    """Return the values as options with labels.

    If the texts start with consecutive labels, such as `(A)` or `1.`, those are used. Otherwise `labels` is used if it
    has one for each value, and failing that the options are lettered from A, or numbered if there are over 26.
    """
    # NaN, which differs from itself, marks a missing cell.
    texts = ["" if value is None or value != value else str(value).strip() for value in values]
    matches = [match for match in map(_LABELLED_OPTION.fullmatch, texts) if match]
    if matches and len(matches) == sum(map(bool, texts)):
        inline_labels = [match[1].upper() for match in matches]
        if inline_labels in (list(ascii_uppercase[: len(matches)]), [str(n + 1) for n in range(len(matches))]):
            return [Option(match[1], match[2].strip(), match[0]) for match in matches]
    if len(labels) != len(texts):
        labels = ascii_uppercase if len(texts) <= len(ascii_uppercase) else range(1, len(texts) + 1)
    return [Option(str(label), text, f"{label}) {text}") for label, text in zip(labels, texts, strict=False)]
