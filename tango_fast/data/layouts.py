"""Extraction of the question and the reference answer from a row. docs/data.md lists the supported layouts."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any, Self

from tango_fast.data.options import OPTION_LIST_KEYS, has_options
from tango_fast.data.rows import Cells, JsonNumber, check_literal_size, normalise_name
from tango_fast.text.parsing import find_boxes, join_answer_list

QUESTION_KEYS = ("question", "problem", "prompt", "messages", "conversations", "query")
_FINAL_ANSWER_KEYS = ("answer", "final_answer", "ground_truth", "reward_model", "expected_answer", "gold", "target")
ANSWER_KEYS = (*_FINAL_ANSWER_KEYS, "solution")
SOLUTION_KEYS = ("response", "solution", "steps", "completion")
# In a row with options, these columns may also hold the reference answer.
_CHOICE_ANSWER_KEYS = ("label", "answerkey", "answer_key", "answer_index", "answer_idx", "correct_option")
# These are the question and answer columns of BoardgameQA and CRUXEval, which count only as pairs.
_COLUMN_PAIRS = ((("example",), ("label",)), (("code",), ("output",)))
_USER_ROLES = ("user", "human")
_SYSTEM_ROLES = ("system", "developer")
# Other trainers append these requests for an answer format. They are removed, because our template has its own.
_FORMAT_REQUEST = re.compile(
    r"\s+(Present the answer in LaTex format: \\boxed\{Your answer\}"
    r"|Let's think step by step and output the final answer (within \\boxed\{\}|after \"####\")\.)\Z"
)
_DAPO_REQUEST = re.compile(  # DAPO puts a request both before and after the question.
    r"\ASolve the following math problem step by step\. The last line of your response should be of the form .{1,120}\n"
    r'|Remember to put your answer on its own line after "Answer:"\.\Z'
)
# The text of these columns is put before the question.
_CONTEXT_KEYS = ("context", "contexts", "passage", "passages", "story", "body")
# Data sets and spreadsheets write these values where there is no reference answer.
_PLACEHOLDER_ANSWER = re.compile(r"proof|notfound|#+|#(?:N/A|[A-Z/0_]+[!?])|Err:\d{3}|<NA>|NaN|nan")
_STRUCT_START = re.compile(
    r"""\s*+\[?\s*+\{\s*+(["'])(?:role|content|from|ground_truth|style|question|text|label|index|split)\1"""
)
# This matches a complete turn in the chat template of Qwen (ChatML), Llama 3, Gemma or DeepSeek, whose bars are U+FF5C.
_RENDERED_TURN = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\uff5c)((?i:user|assistant|model))"
    r"(?:\n|<\|end_header_id\|>|\uff5c>)((?:[^<]++|<(?!\|im_|\|eot_id|\|start_header|\w+_of_turn>|\uff5c))*+)(?=<)"
)
# In a base model's prompt, "Assistant:" is followed by nothing, or by a tag such as <think>. One line of text may
# come before the tag.
_PREFILL = re.compile(r"(?:(?:.*\n)?\s*+<[\w:]+>\s*+(?:</[\w:]+>)?)?")


@dataclass(frozen=True)
class Layout:
    """The location of the question and the reference answer in a row. Each is a column, or a dotted path into one."""

    question: str
    answer: str
    joins_context: bool = False  # If set, columns such as `context` and `table` are added to the question.

    @classmethod
    def find(
        cls, columns: Collection[str], question: str = "", answer: str = "", needs_answer: bool = True
    ) -> Self | None:
        """Return the layout that fits the columns, or None if none does.

        `columns` is a header or a row. `question` and `answer` are the columns that the user named, if any; otherwise
        the usual names are tried in order. Without `needs_answer`, a question alone is enough.
        """

        def find_column(chosen: str, defaults: tuple[str, ...]) -> str:
            names = [normalise_name(chosen)] if chosen else defaults
            return next((name for name in names if has_column(columns, name)), "")

        question_column = find_column(question, QUESTION_KEYS)
        if question_column and not answer and has_options(columns):
            answer = _choice_answer_column(columns)
        for questions, answers in ((QUESTION_KEYS, ANSWER_KEYS), *_COLUMN_PAIRS):
            layout = cls(find_column(question, questions), find_column(answer, answers), joins_context=not question)
            if layout.question and layout.answer:
                return layout
        if needs_answer or answer or not question_column:
            return None
        return cls(question_column, "", joins_context=not question)

    def read_question(self, row: Cells) -> str:
        """Return the row's question without a chat template or format request, or "" if it has none.

        With `joins_context`, passages are put before the question and tables after it, unless it contains them already.
        """
        question = self._read_question_column(row)
        if not question:
            return ""
        question = _DAPO_REQUEST.sub("", question).strip()
        if not self.joins_context:
            return question
        passages = [text for name in _CONTEXT_KEYS if name in row for text in _missing_parts(row[name], question)]
        # `_read_question_column` has already added `table` to a column that is named `question`.
        names = ("tables",) if self.question == "question" else ("table", "tables")
        tables = [text for name in names if name in row for text in _missing_parts(_parse_list(row[name]), question)]
        return "\n\nTable: ".join([" ".join([*passages, question]), *tables])

    def read_context(self, row: Cells) -> tuple[list[str], list[str]]:
        """Return the system messages, and the other chat turns before the question in the form "role: text"."""
        chat = parse_struct(look_up(row, self.question))
        turns = [_role_and_text(turn) for turn in chat if isinstance(turn, dict)] if isinstance(chat, list) else []
        turns = [("user", chat)] if isinstance(chat, str) else turns
        turns = [inner for turn in turns for inner in _parse_rendered_turns(turn[1]) or [turn]]
        last_user_turn = max((index for index, (role, _) in enumerate(turns) if role in _USER_ROLES), default=0)
        system_turn = [("system", row["system"])] if isinstance(row.get("system"), str) else []
        turns = [(role, text.strip()) for role, text in system_turn + turns[:last_user_turn] if text.strip()]
        system_messages = [text for role, text in turns if role in _SYSTEM_ROLES]
        return system_messages, [f"{role}: {text}" for role, text in turns if role not in _SYSTEM_ROLES]

    def _read_question_column(self, row: Cells) -> str:
        """Return the question as its own column gives it, plus the `input` of CRUXEval or the `table` of TableBench."""
        value = look_up(row, self.question)
        if self.question in ("prompt", "messages", "conversations"):
            return _extract_question(parse_struct(value), look_up(row, "extra_info.question"))
        if not isinstance(value, str) or (value.startswith("<") and _parse_rendered_turns(value)):
            return _extract_question(value, None)
        if self.question == "code" and "input" in row:
            return f"What does f({row['input']}) return?\n\n{value}"
        table = row.get("table")
        if table and self.question == "question":
            return f"{value.strip()}\n\nTable: {table if isinstance(table, str) else json.dumps(table, default=str)}"
        return value.strip()

    def read_answer(self, row: Cells) -> str:
        r"""Return the row's reference answer as text, or "" if it has none.

        If the last line has `####`, as in GSM8K, the answer is what follows it. A `solution` column gives its last
        `\boxed{}`, or all of its text if that is one short line.
        """
        answer = _answer_text(look_up(row, self.answer))
        if _PLACEHOLDER_ANSWER.fullmatch(answer):
            return ""
        marked = re.search(r"(?:\A|\s)####(.*+)", answer[answer.rfind("\n") + 1 :])
        if marked:
            return marked[1].strip()
        boxed = find_boxes(answer) if self.answer == "solution" else []
        if boxed:
            return boxed[-1]
        return "" if self.answer == "solution" and (len(answer) > 100 or "\n" in answer) else answer

    def reveals_answer(self, row: Cells, path: str) -> bool:
        """Return whether a column or a dotted path holds the reference answer, or may give it away.

        It may if it, or a field inside it, has one of an answer's usual names, even where another column is the answer.
        """
        names = {*ANSWER_KEYS, *(_CHOICE_ANSWER_KEYS if has_options(row) else ())}
        fields = chain(path.split("."), _field_names(look_up(row, path)))
        return paths_overlap(path, self.answer) or not names.isdisjoint(fields)

    def read_raw_answer(self, row: Cells) -> object:
        """Return the reference answer as it is stored. For verl's `reward_model`, return its `ground_truth` field."""
        value = parse_struct(look_up(row, self.answer)) if self.answer else None
        return value.get("ground_truth", value) if self.answer == "reward_model" and isinstance(value, dict) else value


def paths_overlap(first: str, second: str) -> bool:
    """Return whether two dotted paths are equal, or one leads into the other."""
    return f"{first}.".startswith(f"{second}.") or second.startswith(f"{first}.")


def _field_names(value: object) -> Iterator[str]:
    """Yield the names of all the fields inside a cell, at any depth."""
    value = parse_struct(value)
    if isinstance(value, dict):
        yield from (normalise_name(str(name)) for name in value)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _field_names(item)


def has_column(columns: Collection[str], path: str) -> bool:
    """Return whether the columns include the path itself, or the column that a dotted path starts in."""
    return path in columns or path.split(".")[0] in columns


def _choice_answer_column(columns: Collection[str]) -> str:
    """Return the column, such as `label`, that holds a multiple-choice answer, or "" if a usual answer column does.

    Next to a list of options, an empty answer column does not count, because AGIEval leaves it null and fills `label`.
    """
    filled = [name for name in columns if not isinstance(columns, Mapping) or columns[name] not in (None, "")]
    has_option_list = any(name in filled for name in OPTION_LIST_KEYS)
    if any(name in (filled if has_option_list else columns) for name in _FINAL_ANSWER_KEYS):
        return ""
    return next((name for name in _CHOICE_ANSWER_KEYS if name in filled), "")


def look_up(row: Cells, path: str, default: object = None) -> object:
    """Return the value in a column or at a dotted path, or else `default`. Fields may be in any letter case."""
    if path in row:
        return row[path]
    value: object = row
    for key in path.split("."):
        value = parse_struct(value)
        fields = value.items() if isinstance(value, dict) else ()
        value = next((field for name, field in fields if str(name).casefold() == key), default)
    return value


def _answer_text(value: object) -> str:
    """Convert a stored answer to text. A struct gives its answer field, and a list is joined with commas."""
    value = parse_struct(value)
    if isinstance(value, dict):
        fields = {str(name).casefold(): field for name, field in value.items()}
        names = (*ANSWER_KEYS, "value", "text")
        return _answer_text(next((fields[name] for name in names if fields.get(name) is not None), None))
    if isinstance(value, list):
        return ", ".join(filter(None, map(_answer_text, value)))
    if value is None or value != value:  # pandas writes a missing number as NaN.
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")
    return str(value).lower() if isinstance(value, bool) else join_answer_list(str(value).strip())


def parse_struct(value: Any) -> Any:
    """Parse a string that holds a struct or a chat, without running any code. Return any other value unchanged.

    A CSV cell can hold these only as JSON or as a Python literal. They are recognised by the name of their first field.
    """
    match = _STRUCT_START.match(value) if isinstance(value, str) else None
    if not match:
        return value
    is_python = match[1] == "'"
    check_literal_size(value, is_python)
    with suppress(ValueError, SyntaxError):
        if is_python:
            return ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # numpy prints no commas between items.
        return json.loads(value, parse_int=JsonNumber, parse_float=JsonNumber)
    if is_python:
        raise ValueError("a cell holds a Python list or dict that cannot be parsed: save the data as Parquet")
    return value


def _parse_list(cell: object) -> object:
    """Parse a string that holds a JSON list. Return any other value unchanged."""
    with suppress(ValueError):
        if isinstance(cell, str) and cell.startswith("["):
            return json.loads(cell, parse_int=JsonNumber, parse_float=JsonNumber)
    return cell


def _missing_parts(cell: object, question: str) -> list[str]:
    """Return the texts of a cell that the question does not contain yet. A struct or a grid is returned as JSON."""
    if not isinstance(cell, str | list | dict):
        return []
    parts = cell if isinstance(cell, list) and all(isinstance(item, str) for item in cell) else [cell]
    missing = (part for part in parts if not _is_in_question(part, question))
    return [
        part.strip() if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str) for part in missing
    ]


def _is_in_question(part: object, question: str) -> bool:
    """Return whether the question contains every value in `part`, apart from missing ones (None and NaN)."""
    if isinstance(part, dict | list):
        return all(_is_in_question(item, question) for item in (part.values() if isinstance(part, dict) else part))
    return part is None or part != part or str(part).strip() in question


def _role_and_text(turn: Cells) -> tuple[str, str]:
    """Return the role and the text of a chat message in the OpenAI or the ShareGPT format."""
    text = turn.get("content", turn.get("value"))
    if isinstance(text, list):  # The message consists of several content parts.
        text = "\n".join(str(part.get("text") or "") for part in text if isinstance(part, dict))
    return str(turn.get("role", turn.get("from"))), text if isinstance(text, str) else ""


def _parse_rendered_turns(prompt: str) -> list[tuple[str, str]]:
    """Return the role and the text of each complete user or assistant turn in a rendered chat template."""
    return [(role.lower(), text) for role, text in _RENDERED_TURN.findall(prompt)]


def _extract_question(prompt: object, raw_question: object) -> str:
    """Return the last user turn of a list of messages or a rendered prompt, without a trailing format request.

    `raw_question` is the question by itself, if the row also stores that. It is preferred if a rendered prompt
    contains it.
    """
    if isinstance(prompt, list):
        turns = (_role_and_text(turn) for turn in reversed(prompt) if isinstance(turn, dict))
        prompt = next((text for role, text in turns if role in _USER_ROLES), None)
    if not isinstance(prompt, str):
        return ""
    prompt = prompt.strip()
    user_turns = [text for role, text in _parse_rendered_turns(prompt) if role == "user"]
    dialogue, _, prefill = f"\n{prompt}".rpartition("\nAssistant:")
    if not user_turns and _PREFILL.fullmatch(prefill):
        user_turns = dialogue.split("\nUser:")[1:]
    if user_turns:
        if isinstance(raw_question, str) and raw_question.strip() and raw_question.strip() in prompt:
            return raw_question.strip()
        prompt = user_turns[-1].strip()
    request = _FORMAT_REQUEST.search(prompt, max(0, len(prompt) - 120))
    return prompt[: request.start()].rstrip() if request else prompt
