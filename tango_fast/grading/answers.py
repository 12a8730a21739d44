"""Compares answers by their structure: lists, relations, sets and tuples, down to values with units.

An answer is text, which matches only the same spelling, unless it reads as maths with nothing thrown away.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from tango_fast.grading.beyond_math import plain
from tango_fast.grading.quantities import same_quantity, with_near_values_replaced
from tango_fast.grading.sets import Interval, as_intervals
from tango_fast.grading.spelling import AND, OR, WORD, Tokens, readings, spelling, split
from tango_fast.grading.structure import EQUAL, FLIPPED, cells, inline_systems, is_finite_set, is_name, items, solutions
from tango_fast.grading.text import is_formula, same_word
from tango_fast.grading.values import INTEGRATED_OVER, is_constant, nearly, same_relation, same_value
from tango_fast.text.parsing import answer_boxes, listed_gold

_ORDER = {"<", ">", r"\le", r"\ge"}
_ARBITRARY_CONSTANT = re.compile(  # c_1, a factor of a solution, a numerator, or a term by itself
    r"\b[cC](?= _ \d| e \^)|(?:^|(?<=[+=] ))[cC](?=$| [-+)}x\\])|(?<=\\frac \{ )[cC](?= \})"
)
_IN_Z = (r"\in", r"\mathbb", "{", "Z", "}")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ ,;'-]+[^\W\d_]{2,})*\.?")
_CODE = re.compile(r"-?(?=\w*\d)(?!\d+(?:e\d+|[xyz]+|pi|st|nd|rd|th)?$)[a-zA-Z\d]+")
_CROSS = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z][\s})]*(?:\\times|×)[\s(]*(?:\\\w+\s*\{)?[a-zA-Z](?![a-zA-Z])")
_OPTION = re.compile(r"\(?([A-Ja-j])(?:[).:] *(?!(?<=[.:])\d)|$)(.*)")
_OTHER_OPTION = re.compile(
    r"\b[A-J][).:]|(?:^|\b(?:or|and|not|maybe|perhaps)\b|[,/&]) *[A-J]\b(?! [a-z]{3})|^(?:is )?(?:wrong|incorrect)"
)
_WORDED = re.compile(
    rf"{WORD}|[a-zA-Z]{{2}}[^=]*$|(?!.*[-+/][a-z])[^\d\\=]*$"
)  # It starts with a word, or is no maths.
_LABELS = re.compile(r"[A-J]{2,}")
# A float's 16 or 17 digits, of which the last are an error of rounding, as in 0.30000000000000004.
_FLOAT_NOISE = re.compile(r"(?<![\d.])(?=[0.]*+(?:\.?\d){16,17}(?!\d))\d+\.\d*(?:0{8}|9{8})\d{1,3}(?!\d)")
_ASKS_FOR_ORDER = re.compile(
    r"(?i)\b(?:sort|arrange\b|rank|ascend|descend|chronolog|orden|ordn|ordre|reihenfolge)|[顺排]序|排列|依次"
    r"|(?<!any )(?<!some )\border\b(?! to| does)|(?:est|least|first|left|top) to\b|(?:er|st) first\b|分别|从.到.|порядк"
    r"|\b(?:write|list|give|find|what)(?: \w+){0,3} (?:sequence|permutation)"
)
_IMPLIES_ORDER = re.compile(r"(?i)\brespective|\b(?:first|next) \w+ (?:terms|numbers)")
_ASKS_FOR_ALL = re.compile(r"(?i)\b(?:find|determine) all\b[^.?]*")
_ALLOWS_ANY_ORDER = re.compile(r"(?i)\bany order|multiplicit")
_COUNTED = re.compile(r"(?i)(?:how many|number of) (\w+(?:[ -]\w+[^u\W]s| of \w+)?)\b")
_PLURAL = re.compile(r"(?<=\w{3})(?:(?<=[hsx])es|s)\b")
_NAMES_A_BASE = re.compile(r"(?i)\b(?:base|binary|ternary|octal|hexadecimal)\b|\d_\{?\d")
_ASKS_FOR_BASE = re.compile(r"(?i)(?:\bto|\bas a|express[^.?]{0,80} in) base\W*(\d+)\$?(?: integer| number)?\$?[.?]")
_LONGEST = 5000  # characters; a longer answer matches only itself


def is_correct(gold: str, boxes: list[str], question: str = "", tolerance: float = 0.0) -> bool:
    """Return whether the last box is the reference answer, or all the boxes together are where that is a list."""
    answer = boxes[-1]
    gold = gold.strip()
    if answer == gold:
        return True
    gold = listed_gold(gold)
    if max(len(gold), len(answer)) > _LONGEST:
        return False
    as_text = _same_text(gold, answer)
    if as_text is not None:
        return as_text
    if _CROSS.search(gold):
        gold, answer = (re.sub(r"(?<![\d ]) *(\\times|×)", r"\\cross ", each) for each in (gold, answer))
    golds = {gold, _FLOAT_NOISE.sub(lambda found: f"{float(found[0]):.12g}", gold)}
    answers = {answer}
    if _LABELS.fullmatch(plain(gold)):  # BD is also B, D.
        golds.add(", ".join(plain(gold)))
    elif _LABELS.fullmatch(plain(answer)):
        answers.add(", ".join(plain(answer)))
    if len(boxes) > 1 and sum(map(len, boxes)) < _LONGEST and len(items(readings(gold)[0])) > 1:
        answers |= {", ".join(each) for each in (filter(None, boxes), dict.fromkeys(filter(None, boxes)))}
    pairs = product(*({reading for text in texts for reading in readings(text)} for texts in (golds, answers)))
    return any(found and _answers_question(expected, found, question, tolerance) for expected, found in pairs)


def _answers_question(gold: Tokens, answer: Tokens, question: str, tolerance: float) -> bool:
    """Compare one reading of each, given what the question counts, and whether it names a base or asks for an order."""
    if not all(WORD in "".join(each) for each in (gold, answer)):  # What is counted may be left out.
        plurals = " ".join(_COUNTED.findall(question))
        counted = "|".join(re.findall(r"\w+", f"{plurals} {_PLURAL.sub('', plurals)}"))
        gold, answer = (
            tuple(re.sub(rf"( {WORD}({counted}))+$", "", " ".join(each)).split()) for each in (gold, answer)
        )
    bases = _ASKS_FOR_BASE.findall(question)
    if len(answer) == 1 and re.fullmatch(r"\d+_\{?\d+\}?", "".join(gold)) and _NAMES_A_BASE.search(question):
        gold = gold[:1]
    elif len(gold) == 1 and any(re.fullmatch(rf"\d+_{{?{base}}}?", "".join(answer)) for base in bases):
        answer = answer[:1]
    answer = _with_constant_renamed(gold, answer, question)
    answer = with_near_values_replaced(gold, answer, tolerance) if tolerance else answer
    if len(items(gold)) > 1 and len(items(answer)) > 1 and _asks_for_order(question) and not solutions(gold):
        return same(gold, answer) and _ordered(items(gold), items(answer))
    in_any_order = _ALLOWS_ANY_ORDER.search(question) and all(map(is_constant, items(gold)))
    return same(gold, answer) or bool(in_any_order and _unordered(items(gold), items(answer)))


def _asks_for_order(question: str) -> bool:
    """Return whether a list must keep its order. Outside a request to "find all", "respectively" is only setup."""
    request = " ".join(_ASKS_FOR_ALL.findall(question)) or question
    return bool(_ASKS_FOR_ORDER.search(question) or _IMPLIES_ORDER.search(request))


def _with_constant_renamed(gold: Tokens, answer: Tokens, question: str) -> Tokens:
    """Spell an arbitrary constant, c or C, as the reference answer does, unless the question uses the other letter."""
    ours, theirs = ({"c", "C"} & set(tokens) for tokens in (gold, answer))
    if len(ours) != 1 or len(theirs) != 1 or not INTEGRATED_OVER & set(gold):
        return answer
    if theirs & set(re.split(r"[\W_]", question)):
        return answer
    return tuple(_ARBITRARY_CONSTANT.sub(ours.pop(), " ".join(answer)).split())


def _same_text(gold: str, answer: str) -> bool | None:
    """Of options, words and codes, whose characters keep their order. None leaves it to the maths."""
    expected = plain(gold)
    found = plain(answer)
    option = _OPTION.fullmatch(expected)
    chosen = _OPTION.fullmatch(found)
    if option and chosen and (option[1].isupper() or not (option[2] or chosen[2])):  # either may spell it out
        agrees = is_correct(option[2], [chosen[2]]) if option[2] and chosen[2] else not _OTHER_OPTION.search(chosen[2])
        return option[1].upper() == chosen[1].upper() and agrees
    if re.match(r"-?0[xbo]", expected):
        return expected.lower() == found.lower()
    if "," in expected and (found[:1] == "[" or (expected[0] == "[" and expected.count(",") > 1)):  # a stored list
        return len({re.sub(r"^\[|\]$|[\s\"']", "", each) for each in (expected, found)}) == 1 or None
    if gold[:1] == "$" and expected.isalnum() and not expected.isupper():
        return (expected.isalpha() and sorted(expected) == sorted(found)) or None
    if _CODE.fullmatch(expected) and found.lstrip("-").isalnum():
        return expected == found
    if not (_WORDS.fullmatch(expected) and _WORDS.fullmatch(found)):
        return None
    words, theirs = (re.findall(r"\w+", each) for each in (expected, found))
    if len(words) == len(theirs) and all(map(same_word, words, theirs)):
        return True
    return None if re.search(r"\b(?:and|or)\b|[a-z][A-Z]", expected) or expected.isupper() else False


def accepts_itself(gold: str) -> bool:
    """A gold with a stray brace, say, cannot be put in a box."""
    if not re.search(r"[{}\\<]", gold):
        return True
    found = answer_boxes(f"\\boxed{{{gold}}}")
    return bool(found) and is_correct(gold, found)


def same(gold: Tokens, answer: Tokens) -> bool:
    if spelling(gold) == spelling(answer):
        return True
    if not gold or not answer or any(is_formula(each) and len(items(each)) == 1 for each in (gold, answer)):
        return False
    if len(gold) == len(answer) == 1 and gold[0].isdigit() and answer[0].isdigit():  # most answers are whole numbers
        return gold[0].lstrip("0") == answer[0].lstrip("0")
    if (gold[-5:] == _IN_Z) != (answer[-5:] == _IN_Z):  # that k is any whole number may go without saying
        return same(_unquantified(gold), _unquantified(answer))
    gold = inline_systems(gold)
    answer = inline_systems(answer)
    ours = solutions(gold)
    theirs = ours and solutions(answer)
    if ours and theirs:
        if _unordered(ours, theirs, _same_solution):
            return True
        if len(ours) > 1 or len(items(gold)) != len(items(answer)):  # else its equations may be written otherwise
            return False
    expected = as_intervals(gold)
    found = expected and as_intervals(answer)
    if expected and found:
        names = {each.name for each in (*expected, *found)} - {""}
        if len(names) <= 1 and _unordered(expected, found, _same_interval):
            return True
    if len(items(gold)) > 1 or len(items(answer)) > 1:
        return _same_list(gold, answer)
    (gold,) = items(gold)
    (answer,) = items(answer)
    if split(gold, set(FLIPPED))[1] or split(answer, set(FLIPPED))[1]:
        return _same_relation(gold, answer)
    (kind, expected_cells) = cells(gold)
    (other_kind, found_cells) = cells(answer)
    if kind or other_kind:
        return kind == other_kind and _ordered(expected_cells, found_cells)
    return same_quantity(gold, answer)


def _unquantified(tokens: Tokens) -> Tokens:
    if tokens[-5:] != _IN_Z:
        return tokens
    return tokens[:-7] if tokens[-7:-6] in ((",",), (WORD + "for",), (WORD + "where",)) else ()


def _ordered(golds: Sequence[Tokens], answers: Sequence[Tokens]) -> bool:
    return len(golds) == len(answers) and all(map(same, golds, answers))


def _unordered(golds: Sequence[Any], answers: Sequence[Any], equal: Callable[[Any, Any], bool] = same) -> bool:
    left = list(answers)
    if len(golds) == len(left):
        for gold in golds:
            match = next((n for n, answer in enumerate(left) if equal(gold, answer)), None)
            if match is None:
                return False
            del left[match]
    return not left


def _same_solution(gold: dict[Tokens, Tokens], answer: dict[Tokens, Tokens]) -> bool:
    expected = {spelling(name): value for name, value in gold.items()}
    found = {spelling(name): value for name, value in answer.items()}
    return expected.keys() == found.keys() and all(same(value, found[name]) for name, value in expected.items())


def _same_list(gold: Tokens, answer: Tokens) -> bool:
    expected = items(gold)
    found = items(answer)
    if len(expected) == 1 or len(found) == 1:  # the other may be the same things as a tuple
        listed, single = (gold, answer) if len(found) == 1 else (answer, gold)
        if len(solutions(single)) == 1 and "=" not in listed:  # (x, y) = (1, 2) is 1, 2
            single = _tuples(single)[0]
        return _unordered(_tuples(listed), items(single))
    without_choice = [each for each in (gold, answer) if OR not in each and not is_finite_set(each)]
    if len(without_choice) == 1 and _is_conjunction(without_choice[0], AND in without_choice[0]):
        return False
    if len(solutions(gold)) > 1 or len(solutions(answer)) > 1:
        expected, found = (_tuples(each) if solutions(each) else items(each) for each in (gold, answer))
        return _unordered(expected, found)
    named_on_one_side = len(_left_sides(expected)) > 1 and not _left_sides(found)  # x = 1, y = 2 is not 2, 1
    return (_ordered if named_on_one_side or _is_sequence(gold) else _unordered)(expected, found)


def _is_sequence(tokens: Tokens) -> bool:
    """Return whether a list keeps its order: it repeats an item, or holds truth values or several words.

    Words in a set or joined by "and" or "or" do not, and neither do the labels of options in alphabetical order.
    """
    listed = items(tokens)
    texts = [spelling(item).strip("()") for item in listed]
    if is_finite_set(tokens) or OR in tokens or re.fullmatch("A?B?C?D?E?F?G?H?I?J?", "".join(texts)):
        return False
    if len(set(texts)) < len(texts) or {text.lower() for text in texts} <= {"t", "f", "true", "false", "yes", "no"}:
        return True
    worded = [is_formula(item) or _WORDED.match("".join(item)) for item in listed]
    return AND not in tokens and sum(map(bool, worded)) > 1


def _left_sides(listed: Sequence[Tokens]) -> set[Tokens]:
    """Of those items that are equations."""
    sides = (split(item, {"="})[0] for item in listed)
    return {each[0] for each in sides if len(each) > 1}


def _is_conjunction(tokens: Tokens, worded: bool) -> bool:
    """Whether a list says that all its items hold at once, as `x = 3, y = 4` does and `x_1 = 3, x_2 = 4` does not."""
    if {*_ORDER, r"\ne"} & set(tokens):
        return worded or bool(as_intervals(tokens))
    names = {re.sub(r"_.*\d.*", "", spelling(name)) for name in _left_sides(items(tokens))}
    if (worded and len(names) > 1) or re.fullmatch(r"([A-J(),]|and)+", spelling(tokens)):
        return True
    found = solutions(tokens)  # x = 1, y = 2x may be two lines
    return len(found) == 1 and len(names) > 1 and all(map(names.isdisjoint, found[0].values()))


def _tuples(tokens: Tokens) -> list[Tokens]:
    """A list as the tuples that it may mean. A set, or values to choose from, mean none."""
    rows = [items(tokens)]
    named = solutions(tokens)
    if named:
        names = list(named[0])
        if {spelling(name) for name in names} <= set("abcxyz"):
            names.sort()
        rows = [[each[name] for name in names] for each in named]
    elif is_finite_set(tokens) or {AND, OR, r"\pm", r"\in", "="} & set(tokens):
        return []
    return [("(", *[token for cell in row for token in (",", *cell)][1:], ")") for row in rows]


def _results(sides: Sequence[Tokens], marks: Sequence[str]) -> list[Tokens]:
    """What a chain of equalities gives as the answer. Nothing, if it is false on its face or states a condition."""
    if not set(marks) <= EQUAL:
        return []
    for left, mark, right in zip(sides, marks, sides[1:], strict=False):
        checkable = is_constant(left) and is_constant(right) and not is_name(left)
        if checkable and not (same_value(left, right) if mark == "=" else nearly(left, right)):
            return []
    if len(sides) == 2 and sides[1] == ("0",) and not is_name(sides[0]) and not is_constant(sides[0]):
        return []
    is_rounded = r"\approx" in marks[-1:] and (len(sides) > 2 or is_constant(sides[0]))
    return list(sides[-2:] if is_rounded else sides[-1:])


def _same_relation(gold: Tokens, answer: Tokens) -> bool:
    (sides, marks), (theirs, their_marks) = (split(each, set(FLIPPED)) for each in (gold, answer))
    if {*marks, *their_marks} <= EQUAL and len(marks) == len(their_marks) == 1 and is_name(sides[0]):
        marks = their_marks = ["="]  # k ≈ 0.35 gives k the same value as k = 0.35 does.
    if marks == their_marks == ["="] and re.fullmatch(r"y\w\(x\)|\w\(x\)y", spelling(sides[0] + theirs[0])):
        return same(sides[1], theirs[1])
    if len(sides) != len(theirs):
        if marks and not (is_name(sides[0]) or is_constant(sides[0]) or same_value(sides[0], sides[-1])):
            return False
        if marks and their_marks and spelling(sides[0]) != spelling(theirs[0]):
            return False
        if their_marks and len(sides) > len(theirs) and all(len(side) == 1 for side in sides[:-1]):
            return False  # a = 2 is only half of a = b = 2
        return any(same(*pair) for pair in product(_results(sides, marks), _results(theirs, their_marks)))
    readings_of_it = [(theirs, their_marks), (theirs[::-1], [FLIPPED[mark] for mark in reversed(their_marks)])]
    for found in (found for found, found_marks in readings_of_it if found_marks == marks and any(sides)):
        if "(" in sides[0] and is_name(sides[0]) and spelling(sides[0]) != spelling(found[0]):
            continue  # h(0) is not 0 times h
        if _ordered(sides, found):
            return True
        if len(sides) == 2 and same_relation((sides[0], sides[1]), (found[0], found[1]), marks[0] in _ORDER):
            return True
    return False


def _same_interval(gold: Interval, answer: Interval) -> bool:
    ends = (gold.low, answer.low), (gold.high, answer.high)
    return gold.brackets == answer.brackets and all(same_quantity(*pair) for pair in ends)
