"""Finds the question and the gold answer in a row. docs/data.md lists the layouts."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from tango_fast.data.options import LISTS, has_options
from tango_fast.data.rows import Number, fold
from tango_fast.text.parsing import boxes, listed_gold

QUESTIONS = ("question", "problem", "prompt", "messages", "conversations", "query")
ANSWERS = ("answer", "final_answer", "ground_truth", "reward_model", "expected_answer", "gold", "target", "solution")
_KEYS = ("label", "answerkey", "answer_key", "answer_index", "answer_idx", "correct_option")  # golds, beside options
_PAIRS = (("example", "label"), ("code", "output"))  # BoardgameQA and CRUXEval
# Other trainers' requests for a format, which our template replaces.
_CLOSING = re.compile(
    r"\s+(Present the answer in LaTex format: \\boxed\{Your answer\}"
    r"|Let's think step by step and output the final answer (within \\boxed\{\}|after \"####\")\.)\Z"
)
_REQUEST = re.compile(  # DAPO's, before and after the question
    r"\ASolve the following math problem step by step\. The last line of your response should be of the form .{1,120}\n"
    r'|Remember to put your answer on its own line after "Answer:"\.\Z'
)
_BEFORE = ("context", "passage", "story", "body")  # parts of a question
# What data sets and spreadsheets put where there is no gold.
_NO_GOLD = re.compile(r"proof|notfound|#+|#(?:N/A|[A-Z/0_]+[!?])|Err:\d{3}|<NA>|NaN|nan")
_STRUCTURE = re.compile(
    r"""\s*+\[?\s*+\{\s*+(["'])(?:role|content|from|ground_truth|style|question|text|label|index|split)\1"""
)
# (how a rendered prompt ends, what stands before its question)
_RENDERINGS = (("\nAssistant:", "\nUser: "), ("<|im_end|>\n<|im_start|>assistant", "<|im_start|>user\n"))


@dataclass(frozen=True)
class Layout:
    """Each of these is a column, or a dotted path into one."""

    question: str
    answer: str
    joins: bool = False  # other columns that the question needs are added to it

    @classmethod
    def find(cls, columns: Collection[str], question: str = "", answer: str = "", golds: bool = True) -> Self | None:
        """`question` and `answer` are the user's choices, if any. Without `golds`, a question alone will do."""

        def first(chosen: str, usual: tuple[str, ...]) -> str:
            names = [fold(chosen)] if chosen else usual
            return next((name for name in names if name in columns or name.split(".")[0] in columns), "")

        joins = not question
        asked = first(question, QUESTIONS)
        if asked and not answer and has_options(columns):
            answer = cls._choice_gold_column(columns)
        for questions, answers in ((QUESTIONS, ANSWERS), *(((one,), (other,)) for one, other in _PAIRS)):
            found = cls(first(question, questions), first(answer, answers), joins)
            if found.question and found.answer:
                return found
        if golds or answer or not asked:
            return None
        return cls(asked, "", joins)

    @staticmethod
    def _choice_gold_column(columns: Collection[str]) -> str:
        """Empty where the usual column holds the gold. AGIEval leaves that one null, and fills `label`."""
        filled = [name for name in columns if not isinstance(columns, Mapping) or columns[name] not in (None, "")]
        listed = any(name in filled for name in LISTS)
        if any(name in (filled if listed else columns) for name in ANSWERS if name != "solution"):
            return ""
        return next((name for name in _KEYS if name in filled), "")

    def read_question(self, row: dict[str, Any]) -> str:
        question = self._own_question(row)
        if not question:
            return ""
        question = _REQUEST.sub("", question).strip()
        return self._joined(row, question) if self.joins else question

    def _joined(self, row: dict[str, Any], question: str) -> str:
        before = (row[name].strip() for name in _BEFORE if isinstance(row.get(name), str))
        return " ".join([*(part for part in before if part not in question), question])

    def read_context(self, row: dict[str, Any]) -> list[str]:
        """The system message and the turns before the question, if its column is a chat."""
        turns = self._structured(self._at(row, self.question))
        turns = [_turn(each) for each in turns if isinstance(each, dict)] if isinstance(turns, list) else []
        asked = max((n for n, (role, _) in enumerate(turns) if role in ("user", "human")), default=0)
        turns = [("system", row["system"]), *turns[:asked]] if isinstance(row.get("system"), str) else turns[:asked]
        return [text.strip() if role == "system" else f"{role}: {text.strip()}" for role, text in turns if text.strip()]

    def _own_question(self, row: dict[str, Any]) -> str:
        value = self._at(row, self.question)
        if self.question in ("prompt", "messages", "conversations"):
            return _unprompted(self._structured(value), self._at(row, "extra_info.question"))
        if not isinstance(value, str):
            return _unprompted(value, None)
        if self.question == "code" and "input" in row:
            return f"What does f({row['input']}) return?\n\n{value}"
        table = row.get("table")
        if table and self.question == "question":
            return f"{value.strip()}\n\nTable: {table if isinstance(table, str) else json.dumps(table, default=str)}"
        return value.strip()

    def read_answer(self, row: dict[str, Any]) -> str:
        gold = self._gold(self._at(row, self.answer))
        if self._is_placeholder(gold):
            return ""
        marked = re.search(r"(?:\A|\s)####(.*+)", gold[gold.rfind("\n") + 1 :])
        if marked:  # on the last line, as in GSM8K
            return marked[1].strip()
        found = boxes(gold) if self.answer == "solution" else []
        if found:
            return found[-1]
        return "" if self.answer == "solution" and (len(gold) > 100 or "\n" in gold) else gold

    def whole_gold(self, row: dict[str, Any]) -> Any:
        """As it is stored; of verl's `reward_model`, the field that verl passes on."""
        value = self._structured(self._at(row, self.answer)) if self.answer else None
        return value.get("ground_truth", value) if self.answer == "reward_model" and isinstance(value, dict) else value

    def _at(self, row: dict[str, Any], path: str) -> Any:
        if path in row:
            return row[path]
        value: Any = row
        for part in path.split("."):
            value = self._structured(value)
            fields = value.items() if isinstance(value, dict) else ()
            value = next((inner for name, inner in fields if str(name).casefold() == part), None)
        return value

    def _structured(self, value: Any) -> Any:
        return structured(value)

    def _gold(self, value: Any) -> str:
        value = self._structured(value)
        if isinstance(value, dict):
            fields = {str(name).casefold(): inner for name, inner in value.items()}
            names = (*ANSWERS, "value", "text")
            return self._gold(next((fields[name] for name in names if fields.get(name) is not None), None))
        if isinstance(value, list):
            return ", ".join(filter(None, map(self._gold, value)))
        if value is None or value != value:  # NaN is how pandas writes a missing number
            return ""
        return str(value).lower() if isinstance(value, bool) else self._spelled(value)

    def _spelled(self, gold: Any) -> str:
        return format(Decimal(repr(gold)), "f") if isinstance(gold, float) else listed_gold(str(gold).strip())

    def _is_placeholder(self, gold: str) -> bool:
        return bool(_NO_GOLD.fullmatch(gold))


def structured(value: Any) -> Any:
    """A table's cell can hold a struct or a chat only as JSON, or as Python spells it. Neither is run."""
    found = _STRUCTURE.match(value) if isinstance(value, str) else None
    if not found:
        return value
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if found[1] == '"':
            return json.loads(value, parse_int=Number, parse_float=Number)
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # numpy leaves the commas out
    if found[1] == "'":
        raise ValueError("a cell holds Python's spelling of a list or struct, which cannot be read: save it as Parquet")
    return value


def _turn(turn: dict[str, Any]) -> tuple[str, str]:
    text = turn.get("content", turn.get("value"))
    if isinstance(text, list):  # a message in parts
        text = "\n".join(str(part.get("text") or "") for part in text if isinstance(part, dict))
    return str(turn.get("role", turn.get("from"))), text if isinstance(text, str) else ""


def _unprompted(prompt: Any, bare: Any) -> str:
    """The question within chat messages or a rendered template. `bare` is the question, if the row says."""
    if isinstance(prompt, list):
        turns = (_turn(turn) for turn in reversed(prompt) if isinstance(turn, dict))
        prompt = next((text for role, text in turns if role in ("user", "human")), None)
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
