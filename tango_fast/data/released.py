"""How versions 0.1 and 0.2 read rows, at times wrongly. A run that one of them began keeps the data that it had."""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tango_fast.config import StepStyle
from tango_fast.data.layouts import Layout, structured
from tango_fast.data.rows import Number
from tango_fast.records import Reading
from tango_fast.text import parsing


class _RowByRow(Layout):
    """Version 0.2 judged multiple choice from each row alone."""

    @staticmethod
    def _choice_gold_column(columns: Collection[str]) -> str:
        return ""

    def _joined(self, row: dict[str, Any], question: str) -> str:
        return "\n".join([super()._joined(row, question), *_option_lines(row, question)])

    def read_answer(self, row: dict[str, Any]) -> str:
        label = _label_at(row, self._at(row, self.answer)) if self.joins else ""
        return label or super().read_answer(row)


class _AsWritten(Layout):
    """Version 0.1 took the two columns as they stood."""

    @staticmethod
    def _choice_gold_column(columns: Collection[str]) -> str:
        return ""

    def read_question(self, row: dict[str, Any]) -> str:
        return self._own_question(row)

    def read_context(self, row: dict[str, Any]) -> list[str]:
        return []

    def _structured(self, value: Any) -> Any:
        spelled_by_python = isinstance(value, str) and "{'" in value[:20]
        return value if spelled_by_python else structured(value)

    def _spelled(self, gold: Any) -> str:
        return str(gold).strip()

    def _is_placeholder(self, gold: str) -> bool:
        return False


LAYOUTS = {Reading.TODAY: Layout, Reading.V0_2: _RowByRow, Reading.V0_1: _AsWritten}


def with_steps_as_read(text: str, style: StepStyle, reading: Reading) -> str:
    """Both versions cut a solution's thinking into steps too."""
    if reading is Reading.TODAY:
        return parsing.with_steps(text, style)
    start = parsing.thinking_end(text)
    if parsing.PAPERS_THINKING.match(text) or start < len(text):
        start = 0
    tagged = [step.body for step in parsing.blocks(text, "step", start)]
    paragraphs = [step.body for step in parsing.solution_steps(text, "paragraphs")]
    if tagged if style == "tags" else paragraphs:
        return text
    lines = [line for line in text.splitlines() if line.strip()]
    return parsing.as_solution(tagged or (paragraphs if len(paragraphs) > 1 else lines), style)


def _option_lines(row: dict[str, Any], question: str) -> list[str]:
    options = _options(_listed(row))
    return [] if all(text in question for _, text in options) else [line for line, _ in options]


def _label_at(row: dict[str, Any], place: Any) -> str:
    """Empty unless version 0.2 took this gold for a place."""
    if type(place) not in (int, Number):
        return ""
    listed = _listed(row)
    labels = {str(n): line[0] for n, (line, _) in enumerate(_options(listed)) if line[1:3] == ") "}
    if str(place) not in labels or any(type(each) in (int, Number) for each in listed):
        return ""
    return labels[str(place)]


def _listed(row: dict[str, Any]) -> Any:
    value = structured(row.get("options") or row.get("choices"))
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    return value or ({name.upper(): row[name] for name in "abcde" if row.get(name)} if row.keys() >= set("abc") else [])


def _options(value: Any) -> list[tuple[str, str]]:
    """Each one's line, and its text."""
    if isinstance(value, dict):
        pairs = zip(value["label"], value["text"], strict=False) if value.keys() >= {"label", "text"} else value.items()
        return [(f"{label}) {text}", str(text)) for label, text in pairs if text is not None]
    if not isinstance(value, list):
        return [(str(value), str(value))]
    texts = [str(each.get("text", each) if isinstance(each, dict) else each) for each in value]
    labelled = all(re.match(rf"\(?{chr(65 + n)} ?[).:]", text, re.IGNORECASE) for n, text in enumerate(texts[:26]))
    return [(text if labelled else f"{chr(65 + n)}) {text}", text) for n, text in enumerate(texts)]
