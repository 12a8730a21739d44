"""Finds the question and the gold answer in a row. docs/data.md lists the layouts."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tango_fast.data.sources import fold
from tango_fast.text.parsing import boxes

QUESTIONS = ("question", "problem", "prompt", "messages", "conversations", "query")
ANSWERS = ("answer", "final_answer", "ground_truth", "reward_model", "expected_answer", "gold", "target", "solution")
_PAIRS = (("example", "label"), ("code", "output"))  # BoardgameQA and CRUXEval
# Other trainers' requests for a format, which our template replaces.
_CLOSING = re.compile(
    r"\s+(Present the answer in LaTex format: \\boxed\{Your answer\}"
    r"|Let's think step by step and output the final answer (within \\boxed\{\}|after \"####\")\.)\Z"
)
# (how a rendered prompt ends, what stands before its question)
_RENDERINGS = (("\nAssistant:", "\nUser: "), ("<|im_end|>\n<|im_start|>assistant", "<|im_start|>user\n"))


@dataclass(frozen=True)
class Layout:
    """Each of these is a column, or a dotted path into one."""

    question: str
    answer: str

    @staticmethod
    def find(columns: Collection[str], question: str = "", answer: str = "", golds: bool = True) -> "Layout | None":
        """`question` and `answer` are the user's choices, if any. Without `golds`, a question alone will do."""

        def first(chosen: str, usual: tuple[str, ...]) -> str:
            names = [fold(chosen)] if chosen else usual
            return next((name for name in names if name in columns or name.split(".")[0] in columns), "")

        for questions, answers in ((QUESTIONS, ANSWERS), *(((asked,), (gold,)) for asked, gold in _PAIRS)):
            found = Layout(first(question, questions), first(answer, answers))
            if found.question and found.answer:
                return found
        return Layout(asked, "") if not golds and not answer and (asked := first(question, QUESTIONS)) else None

    def read_question(self, row: dict[str, Any]) -> str:
        value = _at(row, self.question)
        if self.question in ("prompt", "messages", "conversations"):
            return _unprompted(value, _at(row, "extra_info.question"))
        if not isinstance(value, str):
            return _unprompted(value, None)
        if self.question == "code" and "input" in row:
            return f"What does f({row['input']}) return?\n\n{value}"
        if self.question == "question" and (table := row.get("table")):
            return f"{value.strip()}\n\nTable: {table if isinstance(table, str) else json.dumps(table, default=str)}"
        return value.strip()

    def read_answer(self, row: dict[str, Any]) -> str:
        gold = _gold(_at(row, self.answer))
        if marked := re.search(r"(?:\A|\s)####(.*)\Z", gold):  # on the last line, as in GSM8K
            return marked[1].strip()
        if self.answer == "solution" and (found := boxes(gold)):
            return found[-1]
        return "" if self.answer == "solution" and (len(gold) > 100 or "\n" in gold) else gold


def _at(row: dict[str, Any], path: str) -> Any:
    if path in row:
        return row[path]
    value: Any = row
    for part in path.split("."):
        value = _structured(value)
        value = (
            next((v for name, v in value.items() if name.casefold() == part), None) if isinstance(value, dict) else None
        )
    return value


def _structured(value: Any) -> Any:
    """A table's cell can hold a struct or a chat only as JSON."""
    if isinstance(value, str) and re.match(r'\s*\[?\s*\{\s*"(role|content|from|ground_truth|style|question)"', value):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_int=str, parse_float=str)
    return value


def _unprompted(prompt: Any, bare: Any) -> str:
    """The question within chat messages or a rendered template. `bare` is the question, if the row says."""
    if isinstance(prompt := _structured(prompt), list):
        turns = [
            turn
            for turn in prompt
            if isinstance(turn, dict) and turn.get("role", turn.get("from")) in ("user", "human")
        ]
        prompt = turns[-1].get("content", turns[-1].get("value")) if turns else None
    if isinstance(prompt, list):  # a message in parts
        prompt = "\n".join(str(part.get("text") or "") for part in prompt if isinstance(part, dict))
    if not isinstance(prompt, str):
        return ""
    prompt = prompt.strip()
    for ending, opening in _RENDERINGS:
        if prompt.endswith(ending) and opening in "\n" + prompt:
            if isinstance(bare, str) and bare.strip() and bare.strip() in prompt:
                return bare.strip()
            prompt = ("\n" + prompt).removesuffix(ending).rpartition(opening)[2].strip()
    closing = _CLOSING.search(prompt, max(0, len(prompt) - 120))
    return prompt[: closing.start()].rstrip() if closing else prompt


def _gold(value: Any) -> str:
    if isinstance(value := _structured(value), dict):
        fields = {name.casefold(): inner for name, inner in value.items()}
        return _gold(next((fields[name] for name in (*ANSWERS, "value", "text") if fields.get(name) is not None), None))
    if isinstance(value, list):
        return ", ".join(filter(None, map(_gold, value)))
    if value is None or value != value:  # NaN is how pandas writes a missing number
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
