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
SOLUTIONS = ("response", "solution", "steps", "completion")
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
# Columns that hold parts of a question.
_BEFORE = ("context", "contexts", "passage", "passages", "story", "body")
# What data sets and spreadsheets put where there is no gold.
_NO_GOLD = re.compile(r"proof|notfound|#+|#(?:N/A|[A-Z/0_]+[!?])|Err:\d{3}|<NA>|NaN|nan")
_STRUCTURE = re.compile(
    r"""\s*+\[?\s*+\{\s*+(["'])(?:role|content|from|ground_truth|style|question|text|label|index|split)\1"""
)
# A complete turn in the chat template of Qwen (ChatML), Llama 3, Gemma or DeepSeek, whose bars are U+FF5C.
_RENDERED_TURN = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\uff5c)((?i:user|assistant|model))"
    r"(?:\n|<\|end_header_id\|>|\uff5c>)((?:[^<]++|<(?!\|im_|\|eot_id|\|start_header|\w+_of_turn>|\uff5c))*+)(?=<)"
)
# What follows "Assistant:" in a base model's prompt: nothing, or a tag such as <think>, perhaps after a line of text.
_PREFILL = re.compile(r"(?:(?:.*\n)?\s*+<[\w:]+>\s*+(?:</[\w:]+>)?)?")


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
        if not self.joins:
            return question
        before = [text for name in _BEFORE if name in row for text in _missing_parts(row[name], question)]
        names = ("tables",) if self.question == "question" else ("table", "tables")  # `_own_question` adds the other.
        tables = [text for name in names if name in row for text in _missing_parts(_listed(row[name]), question)]
        return "\n\nTable: ".join([" ".join([*before, question]), *tables])

    def read_context(self, row: Cells) -> tuple[list[str], list[str]]:
        """The system messages, and the turns before the question, if its column is a chat."""
        chat = structured(self._at(row, self.question))
        turns = [_turn(each) for each in chat if isinstance(each, dict)] if isinstance(chat, list) else []
        turns = [("user", chat)] if isinstance(chat, str) else turns
        turns = [inner for turn in turns for inner in _rendered_turns(turn[1]) or [turn]]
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
        if not isinstance(value, str) or (value.startswith("<") and _rendered_turns(value)):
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


def _listed(cell: object) -> object:
    """Return the list that a table's cell spells as JSON, or else the cell."""
    with suppress(ValueError):
        if isinstance(cell, str) and cell.startswith("["):
            return json.loads(cell, parse_int=Number, parse_float=Number)
    return cell


def _missing_parts(cell: object, question: str) -> list[str]:
    """Return the texts of a cell that the question does not show yet. A struct or a grid is given as its JSON."""
    if not isinstance(cell, str | list | dict):
        return []
    is_grid = isinstance(cell, list) and not all(isinstance(item, str) for item in cell)
    parts = cell if isinstance(cell, list) and not is_grid else [cell]
    missing = (part for part in parts if not _is_shown(part, question))
    return [
        part.strip() if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str) for part in missing
    ]


def _is_shown(part: object, question: str) -> bool:
    if isinstance(part, dict | list):
        return all(_is_shown(inner, question) for inner in (part.values() if isinstance(part, dict) else part))
    return part is None or part != part or str(part).strip() in question  # NaN is a missing cell.


def _turn(turn: Cells) -> tuple[str, str]:
    text = turn.get("content", turn.get("value"))
    if isinstance(text, list):  # a message in parts
        text = "\n".join(str(part.get("text") or "") for part in text if isinstance(part, dict))
    return str(turn.get("role", turn.get("from"))), text if isinstance(text, str) else ""


def _rendered_turns(text: str) -> list[tuple[str, str]]:
    return [(role.lower(), said) for role, said in _RENDERED_TURN.findall(text)]


def _unprompted(prompt: object, bare: object) -> str:
    """The question within chat messages or a rendered template. `bare` is the question, if the row says."""
    if isinstance(prompt, list):
        turns = (_turn(turn) for turn in reversed(prompt) if isinstance(turn, dict))
        prompt = next((text for role, text in turns if role in ("user", "human")), None)
    if not isinstance(prompt, str):
        return ""
    prompt = prompt.strip()
    asked = [text for role, text in _rendered_turns(prompt) if role == "user"]
    before, _, after = f"\n{prompt}".rpartition("\nAssistant:")
    if not asked and _PREFILL.fullmatch(after):
        asked = before.split("\nUser:")[1:]
    if asked:
        if isinstance(bare, str) and bare.strip() and bare.strip() in prompt:
            return bare.strip()
        prompt = asked[-1].strip()
    closing = _CLOSING.search(prompt, max(0, len(prompt) - 120))
    return prompt[: closing.start()].rstrip() if closing else prompt
