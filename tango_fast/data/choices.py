"""Resolution of multiple-choice reference answers to the options that they refer to.

A source may write its answers as labels (`B`), as values (`square`), as a mix of those two, or as indices from 0 or 1.
This is the answers' "kind". One row often fits several kinds, so the kind is inferred once from all rows of a source.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import permutations

from tango_fast.config.schema import DataConfig
from tango_fast.data.layouts import Layout
from tango_fast.data.options import Option, has_bare_options, read_options
from tango_fast.data.rows import MAX_BAD_SHARE, BadRows, Cells
from tango_fast.data.sources import read_rows
from tango_fast.errors import InputError, log
from tango_fast.records import Problem

LABELS = "labels"
VALUES = "values"
MIXED = "labels or values"
INDICES = {"indices from 0": 0, "indices from 1": 1}
_RELABEL = "write each answer as its option's label in brackets, such as (B)"
_LATEX_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|boxed)\b|\\?\$|[{}\s]")
_PUNCTUATION = re.compile(r"[\s()\[\].:*]")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2}")


@dataclass
class _AnswerStats:
    """Counts of how well each kind of answer fits a source's multiple-choice rows."""

    rows: int = 0
    worded_rows: int = 0  # These rows have words among their options, and not just numbers or formulas.
    max_options: int = 0
    answers: int = 0
    matches: Counter[str] = field(default_factory=Counter)  # For each kind, this many answers match an option.
    # For each pair of kinds, this describes the first row in which they select different options.
    conflicts: dict[tuple[str, str], str] = field(default_factory=dict)
    first_mismatch: str = ""  # This describes the first answer that matches no option under any kind.

    def add(self, number: int, options: list[Option], answer: str) -> None:
        """Count a multiple-choice row, and the ways of reading under which its answer names an option."""
        self.rows += 1
        self.worded_rows += any(_WORD.search(option.text) for option in options)
        self.max_options = max(self.max_options, len(options))
        if not answer:
            return
        labels = _match_by_kind(options, answer)
        self.answers += 1
        self.matches.update(labels.keys())
        if not labels and not self.first_mismatch:
            self.first_mismatch = f" (in row {number}, {answer[:40]!r} matches none)"
        for kind, other in permutations(labels, 2):
            if labels[kind] != labels[other] and (kind, other) not in self.conflicts:
                conflict = f"in row {number}, {answer!r} would be option {labels[kind]} or {labels[other]}"
                self.conflicts[kind, other] = conflict

    def possible_kinds(self) -> list[str]:
        """Return the kinds that fit all of the answers, or failing that nearly all, with the most likely first."""
        near = [kind for kind, n in self.matches.most_common() if self.answers - n <= MAX_BAD_SHARE * self.answers]
        exact = [kind for kind in near if self.matches[kind] == self.answers]
        # A single mistyped value must not cause all the values to be read as indices.
        if exact and set(exact) <= INDICES.keys() and VALUES in near:
            return [*exact, VALUES]
        kinds = exact or near
        if len(kinds) > 1 and MIXED in kinds:
            kinds.remove(MIXED)
        # Numeric labels also look like indices, and are then taken as labels.
        return [kind for kind in kinds if kind not in INDICES or LABELS not in kinds]


class MultipleChoiceReader:
    """A reader that adds a row's options to its question and resolves its reference answer.

    When a row first needs it, the source is read a second time to infer the kind of its answers. If `data.question` is
    set, options are ignored.
    """

    def __init__(self, source: str, data: DataConfig) -> None:
        self._source = source
        self._data = data

    def with_options(self, problem: Problem, row: Cells, resolve_answer: bool) -> Problem:
        """Return the problem with the row's options in its question, and with an answer that names one of them.

        `Problem.options` maps each label to its text, so that the grader accepts either.
        """
        if self._data.question or (has_bare_options(row) and not self._bare_columns_are_options):
            return problem
        options = read_options(row)
        if not options:
            return problem
        answer = self._resolve_answer(problem.answer, options) if resolve_answer and problem.answer else problem.answer
        used = [option for option in options if option.text]
        texts = json.dumps({option.label: option.text for option in used})
        return Problem(_append_options(problem.question, used), answer, options=texts)

    def report(self) -> None:
        """Log what was inferred about the source, without inferring anything that no row needed."""
        cached = vars(self)
        if "_kind" in cached:
            log.info("%s: its multiple-choice answers are %s", self._source, self._kind)
        if cached.get("_bare_columns_are_options") is False:
            log.info("%s: its answers do not refer to the columns a, b, …, so those are not options", self._source)

    def _resolve_answer(self, answer: str, options: list[Option]) -> str:
        """Return the label of the option that the answer refers to. A value stays, unless it could be a label too."""
        labels = _match_by_kind(options, answer)
        if self._kind not in labels:
            raise ValueError(f"its answer {answer[:40]!r} matches no option: write it like the others, as {self._kind}")
        is_value = self._kind in (VALUES, MIXED) and LABELS not in labels
        return answer if is_value else labels[self._kind]

    @cached_property
    def _stats(self) -> tuple[_AnswerStats, _AnswerStats]:
        """Read the source, and return the counts with and without the rows whose options are in bare columns."""
        with_bare = _AnswerStats()
        without_bare = _AnswerStats()

        def find_layout(columns: Collection[str]) -> Layout | None:
            find = partial(Layout.find, columns, needs_answer=False)
            return find(answer=self._data.answer) or find()

        for number, row in read_rows(self._source, lambda header: bool(find_layout(header)), BadRows(self._source)):
            with suppress(ValueError):  # The main pass over the source reports such a row.
                layout = find_layout(row) if row else None
                options = read_options(row) if row and layout else None
                if row and layout and options:
                    for stats in [with_bare] if has_bare_options(row) else [with_bare, without_bare]:
                        stats.add(number, options, layout.read_answer(row))
        return with_bare, without_bare

    @cached_property
    def _bare_columns_are_options(self) -> bool:
        """Return whether the columns a, b, c hold options rather than coefficients, and raise if that is unclear."""
        stats = self._stats[0]
        kinds = stats.possible_kinds()
        mostly_worded = 2 * stats.worded_rows > stats.rows
        if 2 * stats.matches[LABELS] > stats.answers or (mostly_worded and kinds):
            return True
        if stats.max_options < 3:
            return False
        if mostly_worded or VALUES in kinds or MIXED in kinds:
            return True
        if stats.answers and 2 * max(stats.matches.values(), default=0) <= stats.answers:
            return False
        raise InputError(
            f"{self._source} has the columns a, b and c, and its answers do not show whether those are options: if "
            "they are, rename them option_a, option_b and so on; if not, remove them, or name the question's column in "
            "data.question"
        )

    @cached_property
    def _kind(self) -> str:
        """Return the kind of the source's answers, and raise if no kind fits, or if two fit and disagree on a row."""
        with_bare, without_bare = self._stats
        stats = with_bare if with_bare.rows > without_bare.rows and self._bare_columns_are_options else without_bare
        kinds = stats.possible_kinds()
        if not kinds:
            matches = ", ".join(f"{stats.matches[kind]} as {kind}" for kind in (LABELS, VALUES, *INDICES))
            raise InputError(
                f"{self._source}: too few of its {stats.answers} multiple-choice answers match an option: {matches}"
                f"{stats.first_mismatch}; {_RELABEL}, or rename the columns if they do not hold options"
            )
        for kind in kinds[1:]:
            conflict = stats.conflicts.get((kinds[0], kind))
            if conflict:
                raise InputError(f"{self._source}: its answers may be {kinds[0]} or {kind}, and {conflict}: {_RELABEL}")
        return kinds[0]


def _append_options(question: str, options: list[Option]) -> str:
    """Return the question with one line for each option, unless it is empty or already shows all with their labels."""
    shown = _PUNCTUATION.sub("", question)
    if not question or all(_PUNCTUATION.sub("", option.line) in shown for option in options):
        return question
    return "\n".join([question, *(option.line for option in options)])


def _match_by_kind(options: list[Option], answer: str) -> dict[str, str]:
    """Return a mapping from each kind that the answer could be to the label of the option that it then selects."""
    plain = _strip_markup(answer)
    used = [option for option in options if option.text]
    labels = {LABELS: _match_label(used, answer), VALUES: _match_value(used, answer)}
    for kind, start in INDICES.items():
        at_index = (option for index, option in enumerate(options, start) if str(index) == plain and option.text)
        labels[kind] = next((option.label for option in at_index), "")
    by_label_or_value = {labels[LABELS], labels[VALUES]} - {""}
    labels[MIXED] = by_label_or_value.pop() if len(by_label_or_value) == 1 else ""
    return {kind: label for kind, label in labels.items() if label}


def _match_label(options: list[Option], answer: str) -> str:
    """Return the label that an answer such as `B`, `(b)` or `B) square` gives, or "" if it gives none.

    An answer that lists several labels, such as `A, C`, is returned unchanged.
    """
    match = re.fullmatch(r"[(\[]?(\w++)(?:[)\].:](.*))?", _strip_markup(answer))
    for option in options:
        has_label = match and match[1].casefold() == option.label.casefold()
        if match and has_label and (not match[2] or option in _options_with_text(options, match[2])):
            return option.label
    letters = re.sub(r"[\s,;]", "", answer)
    has_several = letters.isalpha() and len(set(letters)) == len(letters) > 1
    return answer if has_several and set(letters) <= {option.label for option in options} else ""


def _match_value(options: list[Option], answer: str) -> str:
    """Return the label of the option whose text is the answer, or "" if there is none or different texts match.

    If no text matches, an option whose only number is the answer does, so `2` matches `2 cm`.
    """
    plain = _strip_markup(answer)
    matches = _options_with_text(options, plain)
    matches = matches or [option for option in options if _NUMBER.findall(option.text) == [plain]]
    return matches[0].label if len({_strip_markup(option.text) for option in matches}) == 1 else ""


def _options_with_text(options: list[Option], text: str) -> list[Option]:
    """Return the options that have exactly this text without markup, or else those that differ from it only in case."""
    exact = [option for option in options if _strip_markup(option.text) == text]
    return exact or [option for option in options if _strip_markup(option.text).casefold() == text.casefold()]


def _strip_markup(text: str) -> str:
    """Remove LaTeX markup, whitespace, final full stops and a decimal's trailing zeros, so `$0.50$` becomes `0.5`."""
    text = _LATEX_MARKUP.sub("", text).rstrip(".")
    return text.rstrip("0").rstrip(".") if "." in text and _NUMBER.fullmatch(text) else text
