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
from tango_fast.data.rows import Cells, Number, check_literal, fold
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
_CHATML_TURN = re.compile(r"<\|im_start\|>(user|assistant)\n((?:[^<]++|<(?!\|im_))*+)<\|im_end\|>")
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
            return next((name for name in names if has_column(columns, name)), "")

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

    def read_question(self, row: Cells) -> str:
        question = self._own_question(row)
        if not question:
            return ""
        question = _REQUEST.sub("", question).strip()
        before = (row[name].strip() for name in _BEFORE if self.joins and isinstance(row.get(name), str))
        return " ".join([*(part for part in before if part not in question), question])

    def read_context(self, row: Cells) -> tuple[list[str], list[str]]:
        """The system messages, and the turns before the question, if its column is a chat."""
        chat = structured(self._at(row, self.question))
        turns = [_turn(each) for each in chat if isinstance(each, dict)] if isinstance(chat, list) else []
        if isinstance(chat, str):
            turns = _CHATML_TURN.findall(chat)
        asked = max((n for n, (role, _) in enumerate(turns) if role in ("user", "human")), default=0)
        turns = [("system", row["system"]), *turns[:asked]] if isinstance(row.get("system"), str) else turns[:asked]
        said = [(role in ("system", "developer"), role, text.strip()) for role, text in turns if text.strip()]
        return [text for system, _, text in said if system], [
            f"{role}: {text}" for system, role, text in said if not system
        ]

    def _own_question(self, row: Cells) -> str:
        value = self._at(row, self.question)
        if self.question in ("prompt", "messages", "conversations"):
            return _unprompted(structured(value), self._at(row, "extra_info.question"))
        if not isinstance(value, str):
            return _unprompted(value, None)
        if self.question == "code" and "input" in row:
            return f"What does f({row['input']}) return?\n\n{value}"
        table = row.get("table")
        if table and self.question == "question":
            return f"{value.strip()}\n\nTable: {table if isinstance(table, str) else json.dumps(table, default=str)}"
        return value.strip()

    def read_answer(self, row: Cells) -> str:
        gold = self._gold(self._at(row, self.answer))
        if _NO_GOLD.fullmatch(gold):
            return ""
        marked = re.search(r"(?:\A|\s)####(.*+)", gold[gold.rfind("\n") + 1 :])
        if marked:  # on the last line, as in GSM8K
            return marked[1].strip()
        found = boxes(gold) if self.answer == "solution" else []
        if found:
            return found[-1]
        return "" if self.answer == "solution" and (len(gold) > 100 or "\n" in gold) else gold

    def whole_gold(self, row: Cells) -> object:
        """As it is stored; of verl's `reward_model`, the field that verl passes on."""
        value = structured(self._at(row, self.answer)) if self.answer else None
        return value.get("ground_truth", value) if self.answer == "reward_model" and isinstance(value, dict) else value

    def _at(self, row: Cells, path: str) -> object:
        if path in row:
            return row[path]
        value: object = row
        for part in path.split("."):
            value = structured(value)
            fields = value.items() if isinstance(value, dict) else ()
            value = next((inner for name, inner in fields if str(name).casefold() == part), None)
        return value

    def _gold(self, value: object) -> str:
        value = structured(value)
        if isinstance(value, dict):
            fields = {str(name).casefold(): inner for name, inner in value.items()}
            names = (*ANSWERS, "value", "text")
            return self._gold(next((fields[name] for name in names if fields.get(name) is not None), None))
        if isinstance(value, list):
            return ", ".join(filter(None, map(self._gold, value)))
        if value is None or value != value:  # NaN is how pandas writes a missing number
            return ""
        if isinstance(value, float):
            return format(Decimal(repr(value)), "f")
        return str(value).lower() if isinstance(value, bool) else listed_gold(str(value).strip())


def has_column(columns: Collection[str], path: str) -> bool:
    return path in columns or path.split(".")[0] in columns


def structured(value: Any) -> Any:
    """A table's cell can hold a struct or a chat only as JSON, or as Python spells it. Neither is run."""
    found = _STRUCTURE.match(value) if isinstance(value, str) else None
    if not found:
        return value
    check_literal(value, is_python=found[1] == "'")
    with suppress(ValueError, SyntaxError):
        if found[1] == '"':
            return json.loads(value, parse_int=Number, parse_float=Number)
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # numpy leaves the commas out
    if found[1] == "'":
        raise ValueError("a cell holds Python's spelling of a list or struct, which cannot be read: save it as Parquet")
    return value


def _turn(turn: Cells) -> tuple[str, str]:
    text = turn.get("content", turn.get("value"))
    if isinstance(text, list):  # a message in parts
        text = "\n".join(str(part.get("text") or "") for part in text if isinstance(part, dict))
    return str(turn.get("role", turn.get("from"))), text if isinstance(text, str) else ""


def _unprompted(prompt: object, bare: object) -> str:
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
