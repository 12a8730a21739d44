"""Decides once for a whole source what its multiple-choice golds are: labels, values or places."""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

from tango_fast.config.schema import DataConfig
from tango_fast.data.layouts import Layout
from tango_fast.data.options import Option, in_bare_columns, read_options
from tango_fast.data.rows import FEW, BadRows, Cells
from tango_fast.data.sources import read_rows
from tango_fast.errors import InputError, log
from tango_fast.records import Problem

LABELS = "labels"
VALUES = "values"
MIXED = "labels or values"
PLACES = {"places from 0": 0, "places from 1": 1}
_RELABEL = "write each gold as its option's label in brackets, such as (B)"
_DRESS = re.compile(r"\\(?:text|textbf|mathrm|boxed)\b|\\?\$|[{}\s]")
_PUNCTUATION = re.compile(r"[\s()\[\].:*]")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2}")


@dataclass
class _Tally:
    """Of the rows that have options."""

    rows: int = 0
    worded: int = 0  # whose options are words, not numbers or formulas
    widest: int = 0
    golds: int = 0
    fits: Counter[str] = field(default_factory=Counter)  # by kind, the golds that name an option
    clashes: dict[tuple[str, str], str] = field(default_factory=dict)  # where two kinds first name different options
    misfit: str = ""

    def add(self, number: int, options: list[Option], gold: str) -> None:
        self.rows += 1
        self.worded += any(_WORD.search(option.text) for option in options)
        self.widest = max(self.widest, len(options))
        if not gold:
            return
        named = _named_labels(options, gold)
        self.golds += 1
        self.fits.update(named.keys())
        if not named and not self.misfit:
            self.misfit = f" (in row {number}, {gold[:40]!r} names none)"
        for one, other in permutations(named, 2):
            if named[one] != named[other] and (one, other) not in self.clashes:
                self.clashes[one, other] = f"in row {number}, {gold!r} would be option {named[one]} or {named[other]}"

    def kinds(self) -> list[str]:
        """Those that the golds can be, the likeliest first."""
        near = [kind for kind, fits in self.fits.most_common() if self.golds - fits <= FEW * self.golds]
        exact = [kind for kind in near if self.fits[kind] == self.golds]
        if exact and set(exact) <= PLACES.keys() and VALUES in near:  # one mistyped value must not make places of all
            return [*exact, VALUES]
        kinds = exact or near
        if len(kinds) > 1 and MIXED in kinds:
            kinds.remove(MIXED)
        return [kind for kind in kinds if kind not in PLACES or LABELS not in kinds]  # labels may be numbers


class Choices:
    """Reads the source a second time, if it meets a row with options."""

    def __init__(self, source: str, data: DataConfig) -> None:
        self._source = source
        self._answer = data.answer
        self._active = not data.question

    def with_options(self, problem: Problem, row: Cells, resolve_answer: bool) -> Problem:
        """Return the problem with the row's options in its question, and with an answer that names one of them.

        `Problem.options` maps each label to its text, so that the grader accepts either.
        """
        answer = self.gold(problem.answer, row) if resolve_answer else problem.answer
        texts = {option.label: option.text for option in self._options(row) if option.text}
        return Problem(self.question(problem.question, row), answer, options=json.dumps(texts) if texts else "")

    def question(self, question: str, row: Cells) -> str:
        """With its options, unless it shows each with its label already."""
        options = [option for option in self._options(row) if option.text]
        if not options or not question:
            return question
        shown = _PUNCTUATION.sub("", question)
        if all(_PUNCTUATION.sub("", option.line) in shown for option in options):
            return question
        return "\n".join([question, *(option.line for option in options)])

    def gold(self, gold: str, row: Cells) -> str:
        """The right option's label, or its text."""
        options = self._options(row)
        if not options or not gold:
            return gold
        named = _named_labels(options, gold)
        if self._kind not in named:
            raise ValueError(f"its gold {gold[:40]!r} names no option, where the other golds are {self._kind}: mend it")
        is_text = self._kind in (VALUES, MIXED) and LABELS not in named
        return gold if is_text else named[self._kind]

    def report(self) -> None:
        decided = vars(self)
        if "_kind" in decided:
            log.info("%s: its multiple-choice golds are %s", self._source, self._kind)
        if decided.get("_bare_are_options") is False:
            log.info("%s: its golds do not name the columns a, b, …, so those are not options", self._source)

    def _options(self, row: Cells) -> list[Option]:
        if not self._active or (in_bare_columns(row) and not self._bare_are_options):
            return []
        return read_options(row)

    @cached_property
    def _tallies(self) -> tuple[_Tally, _Tally]:
        """Of all the rows with options, and of those that are not in bare columns."""
        every = _Tally()
        sure = _Tally()

        def find(columns: Collection[str]) -> Layout | None:
            return Layout.find(columns, answer=self._answer, golds=False) or Layout.find(columns, golds=False)

        for number, row in read_rows(self._source, lambda header: bool(find(header)), BadRows(self._source)):
            with suppress(ValueError):  # the first reading names such a row
                layout = find(row) if row else None
                options = read_options(row) if row and layout else None
                if row and layout and options:
                    for tally in [every] if in_bare_columns(row) else [every, sure]:
                        tally.add(number, options, layout.read_answer(row))
        return every, sure

    @cached_property
    def _bare_are_options(self) -> bool:
        tally = self._tallies[0]
        kinds = tally.kinds()
        worded = 2 * tally.worded > tally.rows
        if 2 * tally.fits[LABELS] > tally.golds or (worded and kinds):
            return True
        if tally.widest < 3:
            return False
        if worded or VALUES in kinds or MIXED in kinds:
            return True
        if tally.golds and 2 * max(tally.fits.values(), default=0) <= tally.golds:
            return False
        raise InputError(
            f"{self._source} has the columns a, b and c, and its golds do not tell whether those are options: if they "
            "are, rename them option_a, option_b and so on; if not, remove them, or name the question's column in "
            "data.question"
        )

    @cached_property
    def _kind(self) -> str:
        every, sure = self._tallies
        tally = every if every.rows > sure.rows and self._bare_are_options else sure
        kinds = tally.kinds()
        if not kinds:
            fits = ", ".join(f"{tally.fits[kind]} as {kind}" for kind in (LABELS, VALUES, *PLACES))
            raise InputError(
                f"{self._source}: of {tally.golds} multiple-choice golds, those that name an option are {fits}"
                f"{tally.misfit}: {_RELABEL}, or rename the options' columns if they hold none"
            )
        for other in kinds[1:]:
            clash = tally.clashes.get((kinds[0], other))
            if clash:
                raise InputError(f"{self._source}: its golds may be {kinds[0]} or {other}, and {clash}: {_RELABEL}")
        return kinds[0]


def _named_labels(options: list[Option], gold: str) -> dict[str, str]:
    """The label of the option that a gold names, as each kind of gold that it can be."""
    plain = _plain(gold)
    used = [option for option in options if option.text]
    named = {LABELS: _as_label(used, gold), VALUES: _as_value(used, gold)}
    for kind, first in PLACES.items():
        at_place = (option for place, option in enumerate(options, first) if str(place) == plain and option.text)
        named[kind] = next((option.label for option in at_place), "")
    either = {named[LABELS], named[VALUES]} - {""}
    named[MIXED] = either.pop() if len(either) == 1 else ""
    return {kind: label for kind, label in named.items() if label}


def _as_label(options: list[Option], gold: str) -> str:
    """As in B, (b) or `B) square`; or several letters, as in `A, C`."""
    found = re.fullmatch(r"[(\[]?(\w++)(?:[)\].:](.*))?", _plain(gold))
    for option in options:
        has_label = found and found[1].casefold() == option.label.casefold()
        if found and has_label and (not found[2] or option in _options_spelt(options, found[2])):
            return option.label
    letters = re.sub(r"[\s,;]", "", gold)
    several = letters.isalpha() and len(set(letters)) == len(letters) > 1
    return gold if several and set(letters) <= {option.label for option in options} else ""


def _as_value(options: list[Option], gold: str) -> str:
    """Return the label of the option that has this text, or else this one number, as `2 cm` has 2."""
    plain = _plain(gold)
    same = _options_spelt(options, plain) or [option for option in options if _NUMBER.findall(option.text) == [plain]]
    return same[0].label if len({_plain(option.text) for option in same}) == 1 else ""


def _options_spelt(options: list[Option], plain: str) -> list[Option]:
    """Return the options with exactly this text, or else those that differ from it only in case."""
    exact = [option for option in options if _plain(option.text) == plain]
    return exact or [option for option in options if _plain(option.text).casefold() == plain.casefold()]


def _plain(text: str) -> str:
    text = _DRESS.sub("", text).rstrip(".")
    return text.rstrip("0").rstrip(".") if "." in text and _NUMBER.fullmatch(text) else text
