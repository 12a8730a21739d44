"""Compares answers by their structure: lists, relations, sets and tuples, down to values with units.

An answer is compared as maths only if all of it can be read as maths. Otherwise it is text, which matches only the same
spelling. Within a comparison, `expected` is the reference answer's side and `actual` is the response's.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from tango_fast.grading.beyond_math import strip_latex
from tango_fast.grading.quantities import same_quantity, snap_to_reference
from tango_fast.grading.sets import Interval, parse_intervals
from tango_fast.grading.spelling import AND, OR, WORD, Tokens, spell, split, tokenize
from tango_fast.grading.structure import (
    EQUAL,
    FLIPPED,
    inline_systems,
    is_finite_set,
    is_name,
    list_items,
    parse_solutions,
    split_cells,
)
from tango_fast.grading.text import is_formula, same_word
from tango_fast.grading.values import INTEGRATION_VARIABLES, are_proportional, is_constant, rounds_to, same_value
from tango_fast.text.parsing import answer_boxes, join_answer_list

_INEQUALITIES = {"<", ">", r"\le", r"\ge"}
# An arbitrary constant has a subscript, as c_1 does, or is a factor of a solution, a numerator or a term by itself.
_ARBITRARY_CONSTANT = re.compile(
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
# An item of a list is text if it starts with a word, or holds no maths.
_TEXT_ITEM = re.compile(rf"{WORD}|[a-zA-Z]{{2}}[^=]*$|(?!.*[-+/][a-z])[^\d\\=]*$")
_LABELS = re.compile(r"[A-J]{2,}")
# This matches a float of 16 or 17 digits whose last digits are a rounding error, as in 0.30000000000000004.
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
_MAX_CHARACTERS = 5000  # A longer answer matches only itself.


def is_correct(reference: str, boxes: list[str], question: str = "", tolerance: float = 0.0) -> bool:
    """Return whether the last box matches the reference answer. If that is a list, all the boxes together may match it.

    The question tells what is counted, which base is meant and whether order matters. `tolerance` is the relative error
    that a number may have.
    """
    answer = boxes[-1]
    reference = reference.strip()
    if answer == reference:
        return True
    reference = join_answer_list(reference)
    if max(len(reference), len(answer)) > _MAX_CHARACTERS:
        return False
    text_result = _same_text(reference, answer)
    if text_result is not None:
        return text_result
    if _CROSS.search(reference):
        reference, answer = (re.sub(r"(?<![\d ]) *(\\times|×)", r"\\cross ", text) for text in (reference, answer))
    references = {reference, _FLOAT_NOISE.sub(lambda match: f"{float(match[0]):.12g}", reference)}
    answers = {answer}
    if _LABELS.fullmatch(strip_latex(reference)):  # BD is also B, D.
        references.add(", ".join(strip_latex(reference)))
    elif _LABELS.fullmatch(strip_latex(answer)):
        answers.add(", ".join(strip_latex(answer)))
    if len(boxes) > 1 and sum(map(len, boxes)) < _MAX_CHARACTERS and len(list_items(tokenize(reference)[0])) > 1:
        answers |= {", ".join(filter(None, parts)) for parts in (boxes, dict.fromkeys(boxes))}
    pairs = product(*({tokens for text in texts for tokens in tokenize(text)} for texts in (references, answers)))
    return any(actual and _same_given_question(expected, actual, question, tolerance) for expected, actual in pairs)


def accepts_itself(reference: str) -> bool:
    """Return whether a response that boxes the reference answer is graded as correct. A stray brace can prevent it."""
    if not re.search(r"[{}\\<]", reference):
        return True
    boxes = answer_boxes(f"\\boxed{{{reference}}}")
    return bool(boxes) and is_correct(reference, boxes)


def _same_given_question(reference: Tokens, answer: Tokens, question: str, tolerance: float) -> bool:
    """Compare two tokenized answers, given what the question counts and whether it names a base or asks for order."""
    pair = reference, answer
    if not all(WORD in "".join(tokens) for tokens in pair):  # One side may leave out the noun that is counted.
        plurals = " ".join(_COUNTED.findall(question))
        nouns = "|".join(re.findall(r"\w+", f"{plurals} {_PLURAL.sub('', plurals)}"))
        reference, answer = (tuple(re.sub(rf"( {WORD}({nouns}))+$", "", " ".join(tokens)).split()) for tokens in pair)
    bases = _ASKS_FOR_BASE.findall(question)
    if len(answer) == 1 and re.fullmatch(r"\d+_\{?\d+\}?", "".join(reference)) and _NAMES_A_BASE.search(question):
        reference = reference[:1]
    elif len(reference) == 1 and any(re.fullmatch(rf"\d+_{{?{base}}}?", "".join(answer)) for base in bases):
        answer = answer[:1]
    answer = _rename_constant(reference, answer, question)
    if tolerance:
        answer = snap_to_reference(reference, answer, tolerance)
    items = list_items(reference)
    if len(items) > 1 and len(list_items(answer)) > 1 and _asks_for_order(question) and not parse_solutions(reference):
        return _same_answer(reference, answer) and _same_ordered(items, list_items(answer))
    allows_any_order = _ALLOWS_ANY_ORDER.search(question) and all(map(is_constant, items))
    return _same_answer(reference, answer) or bool(allows_any_order and _same_unordered(items, list_items(answer)))


def _asks_for_order(question: str) -> bool:
    """Return whether the question requires a list to keep its order.

    If the question asks to "find all" values, a word such as "respectively" counts only in that request.
    """
    request = " ".join(_ASKS_FOR_ALL.findall(question)) or question
    return bool(_ASKS_FOR_ORDER.search(question) or _IMPLIES_ORDER.search(request))


def _rename_constant(reference: Tokens, answer: Tokens, question: str) -> Tokens:
    """Give the answer's arbitrary constant the reference's letter, c or C, unless the question uses the answer's."""
    expected, actual = ({"c", "C"} & set(tokens) for tokens in (reference, answer))
    if len(expected) != 1 or len(actual) != 1 or not INTEGRATION_VARIABLES & set(reference):
        return answer
    if actual & set(re.split(r"[\W_]", question)):
        return answer
    return tuple(_ARBITRARY_CONSTANT.sub(expected.pop(), " ".join(answer)).split())


def _same_text(reference: str, answer: str) -> bool | None:
    """Compare answers that are option labels, words or codes, in which the order of the characters matters.

    Return None if that does not decide, so that the answers are compared as maths.
    """
    expected = strip_latex(reference)
    actual = strip_latex(answer)
    option = _OPTION.fullmatch(expected)
    chosen = _OPTION.fullmatch(actual)
    # Group 1 is the option's label, and group 2 is its text, which either side may leave out.
    if option and chosen and (option[1].isupper() or not (option[2] or chosen[2])):
        agrees = is_correct(option[2], [chosen[2]]) if option[2] and chosen[2] else not _OTHER_OPTION.search(chosen[2])
        return option[1].upper() == chosen[1].upper() and agrees
    if re.match(r"-?0[xbo]", expected):
        return expected.lower() == actual.lower()
    # A list may be written as Python prints it, with brackets and quotes.
    if "," in expected and (actual[:1] == "[" or (expected[0] == "[" and expected.count(",") > 1)):
        return len({re.sub(r"^\[|\]$|[\s\"']", "", text) for text in (expected, actual)}) == 1 or None
    if reference[:1] == "$" and expected.isalnum() and not expected.isupper():
        return (expected.isalpha() and sorted(expected) == sorted(actual)) or None
    if _CODE.fullmatch(expected) and actual.lstrip("-").isalnum():
        return expected == actual
    if not (_WORDS.fullmatch(expected) and _WORDS.fullmatch(actual)):
        return None
    expected_words, actual_words = (re.findall(r"\w+", text) for text in (expected, actual))
    if len(expected_words) == len(actual_words) and all(map(same_word, expected_words, actual_words)):
        return True
    return None if re.search(r"\b(?:and|or)\b|[a-z][A-Z]", expected) or expected.isupper() else False


def _same_answer(reference: Tokens, answer: Tokens) -> bool:
    """Return whether two tokenized answers, or parts of answers, mean the same.

    They are compared by spelling, then as named solutions, then as sets of numbers, and last by their structure.
    """
    if spell(reference) == spell(answer):
        return True
    if any(not tokens or (is_formula(tokens) and len(list_items(tokens)) == 1) for tokens in (reference, answer)):
        return False
    if len(reference) == len(answer) == 1 and reference[0].isdigit() and answer[0].isdigit():
        return reference[0].lstrip("0") == answer[0].lstrip("0")  # This is a fast path, as most answers are integers.
    if (reference[-5:] == _IN_Z) != (answer[-5:] == _IN_Z):  # One side may leave out that k is any integer.
        return _same_answer(_drop_quantifier(reference), _drop_quantifier(answer))
    reference = inline_systems(reference)
    answer = inline_systems(answer)
    expected = parse_solutions(reference)
    actual = expected and parse_solutions(answer)
    if actual:
        if _same_unordered(expected, actual, _same_solution):
            return True
        # A single solution may still match as a list of equations that are written differently.
        if len(expected) > 1 or len(list_items(reference)) != len(list_items(answer)):
            return False
    return _same_real_set(reference, answer) or _same_structure(reference, answer)


def _same_real_set(reference: Tokens, answer: Tokens) -> bool:
    """Return whether both answers are sets of real numbers with the same intervals, in at most one variable."""
    expected = parse_intervals(reference)
    actual = expected and parse_intervals(answer)
    names = {interval.name for interval in expected + actual} - {""}
    return bool(actual) and len(names) <= 1 and _same_unordered(expected, actual, _same_interval)


def _same_interval(reference: Interval, answer: Interval) -> bool:
    ends = (reference.low, answer.low), (reference.high, answer.high)
    return reference.brackets == answer.brackets and all(same_quantity(*pair) for pair in ends)


def _same_structure(reference: Tokens, answer: Tokens) -> bool:
    """Compare two answers as lists, as relations, cell by cell or as quantities, whichever applies first."""
    if len(list_items(reference)) > 1 or len(list_items(answer)) > 1:
        return _same_list(reference, answer)
    (reference,) = list_items(reference)
    (answer,) = list_items(answer)
    if split(reference, set(FLIPPED))[1] or split(answer, set(FLIPPED))[1]:
        return _same_relation(reference, answer)
    expected_kind, expected_cells = split_cells(reference)
    actual_kind, actual_cells = split_cells(answer)
    if expected_kind or actual_kind:
        return expected_kind == actual_kind and _same_ordered(expected_cells, actual_cells)
    return same_quantity(reference, answer)


def _drop_quantifier(tokens: Tokens) -> Tokens:
    """Remove a final ", k ∈ ℤ", "for k ∈ ℤ" or "where k ∈ ℤ". Any other final "∈ ℤ" gives (), which matches nothing."""
    if tokens[-5:] != _IN_Z:
        return tokens
    return tokens[:-7] if tokens[-7:-6] in ((",",), (WORD + "for",), (WORD + "where",)) else ()


def _same_ordered(expected: Sequence[Tokens], actual: Sequence[Tokens]) -> bool:
    return len(expected) == len(actual) and all(map(_same_answer, expected, actual))


def _same_unordered(expected: Sequence[Any], actual: Sequence[Any], equal: Callable[..., bool] = _same_answer) -> bool:
    """Return whether the items can be paired one to one, taking for each expected item the first that is `equal`."""
    unmatched = list(actual)
    if len(expected) == len(unmatched):
        for item in expected:
            match = next((index for index, candidate in enumerate(unmatched) if equal(item, candidate)), None)
            if match is None:
                return False
            del unmatched[match]
    return not unmatched


def _same_solution(reference: dict[Tokens, Tokens], answer: dict[Tokens, Tokens]) -> bool:
    """Return whether two solutions give the same values to the same names."""
    expected = {spell(name): value for name, value in reference.items()}
    actual = {spell(name): value for name, value in answer.items()}
    return expected.keys() == actual.keys() and all(_same_answer(expected[name], actual[name]) for name in expected)


def _same_list(reference: Tokens, answer: Tokens) -> bool:
    """Compare two answers of which at least one has several items, in order only if the order carries meaning."""
    expected = list_items(reference)
    actual = list_items(answer)
    if len(expected) == 1 or len(actual) == 1:  # The single item may be a tuple of the other side's items.
        listed, single = (reference, answer) if len(actual) == 1 else (answer, reference)
        if len(parse_solutions(single)) == 1 and "=" not in listed:  # (x, y) = (1, 2) matches 1, 2.
            single = _to_tuples(single)[0]
        return _same_unordered(_to_tuples(listed), list_items(single))
    pair = reference, answer
    without_choice = [tokens for tokens in pair if OR not in tokens and not is_finite_set(tokens)]
    if len(without_choice) == 1 and _is_conjunction(without_choice[0]):
        return False
    if len(parse_solutions(reference)) > 1 or len(parse_solutions(answer)) > 1:
        expected, actual = (_to_tuples(tokens) if parse_solutions(tokens) else list_items(tokens) for tokens in pair)
        return _same_unordered(expected, actual)
    # If only the reference answer names its values, order tells them apart: x = 1, y = 2 is not 2, 1.
    if (len(_find_left_sides(expected)) > 1 and not _find_left_sides(actual)) or _is_sequence(reference):
        return _same_ordered(expected, actual)
    return _same_unordered(expected, actual)


def _is_sequence(tokens: Tokens) -> bool:
    """Return whether a list's order matters, because it repeats an item, or holds truth values or several words.

    Order does not matter for words in a set or joined by "and" or "or", or for option labels in alphabetical order.
    """
    items = list_items(tokens)
    texts = [spell(item).strip("()") for item in items]
    if is_finite_set(tokens) or OR in tokens or re.fullmatch("A?B?C?D?E?F?G?H?I?J?", "".join(texts)):
        return False
    if len(set(texts)) < len(texts) or {text.lower() for text in texts} <= {"t", "f", "true", "false", "yes", "no"}:
        return True
    text_items = [item for item in items if is_formula(item) or _TEXT_ITEM.match("".join(item))]
    return AND not in tokens and len(text_items) > 1


def _find_left_sides(items: Sequence[Tokens]) -> set[Tokens]:
    """Return the left sides of the items that are equations."""
    equations = (split(item, {"="})[0] for item in items)
    return {sides[0] for sides in equations if len(sides) > 1}


def _is_conjunction(tokens: Tokens) -> bool:
    """Return whether all of a list's items hold at once, as in `x = 3, y = 4` but not in `x_1 = 3, x_2 = 4`."""
    if {*_INEQUALITIES, r"\ne"} & set(tokens):
        return AND in tokens or bool(parse_intervals(tokens))
    names = {re.sub(r"_.*\d.*", "", spell(name)) for name in _find_left_sides(list_items(tokens))}
    if (AND in tokens and len(names) > 1) or re.fullmatch(r"([A-J(),]|and)+", spell(tokens)):
        return True
    solutions = parse_solutions(tokens)  # No value may use a name, since x = 1, y = 2x may be two lines.
    return len(solutions) == 1 and len(names) > 1 and all(map(names.isdisjoint, solutions[0].values()))


def _to_tuples(tokens: Tokens) -> list[Tokens]:
    """Rewrite a plain list as one tuple, or named solutions as one tuple each. A set or alternatives give no tuple."""
    rows = [list_items(tokens)]
    solutions = parse_solutions(tokens)
    if solutions:
        names = list(solutions[0])
        if {spell(name) for name in names} <= set("abcxyz"):
            names.sort()
        rows = [[solution[name] for name in names] for solution in solutions]
    elif is_finite_set(tokens) or {AND, OR, r"\pm", r"\in", "="} & set(tokens):
        return []
    return [("(", *[token for cell in row for token in (",", *cell)][1:], ")") for row in rows]


def _extract_results(sides: Sequence[Tokens], signs: Sequence[str]) -> list[Tokens]:
    """Return the final value of a chain of equalities, and also the exact value before it if the last step rounds.

    The result is empty if a step between constants is false, or if the chain states a condition, as x + y = 0 does.
    """
    if not set(signs) <= EQUAL:
        return []
    for left, sign, right in zip(sides, signs, sides[1:], strict=False):
        checkable = is_constant(left) and is_constant(right) and not is_name(left)
        if checkable and not (same_value(left, right) if sign == "=" else rounds_to(left, right)):
            return []
    if len(sides) == 2 and sides[1] == ("0",) and not is_name(sides[0]) and not is_constant(sides[0]):
        return []
    is_rounded = r"\approx" in signs[-1:] and (len(sides) > 2 or is_constant(sides[0]))
    return list(sides[-2:] if is_rounded else sides[-1:])


def _same_relation(reference: Tokens, answer: Tokens) -> bool:
    """Compare two answers of which at least one is an equation, an inequality or a chain of them.

    Chains of different lengths are compared by their final values, so x = 3 matches 3. Chains of the same length are
    compared side by side, read in either direction.
    """
    expected, signs = split(reference, set(FLIPPED))
    actual, actual_signs = split(answer, set(FLIPPED))
    if {*signs, *actual_signs} <= EQUAL and len(signs) == len(actual_signs) == 1 and is_name(expected[0]):
        signs = actual_signs = ["="]  # k ≈ 0.35 gives k the same value as k = 0.35 does.
    if signs == actual_signs == ["="] and re.fullmatch(r"y\w\(x\)|\w\(x\)y", spell(expected[0] + actual[0])):
        return _same_answer(expected[1], actual[1])  # y = … is the same as f(x) = ….
    if len(expected) == len(actual):
        directions = [(actual, actual_signs), (actual[::-1], [FLIPPED[sign] for sign in reversed(actual_signs)])]
        return any(other == signs and _same_sides(expected, sides, signs) for sides, other in directions)
    if signs and not (is_name(expected[0]) or is_constant(expected[0]) or same_value(expected[0], expected[-1])):
        return False
    if signs and actual_signs and spell(expected[0]) != spell(actual[0]):
        return False
    if actual_signs and len(expected) > len(actual) and all(len(side) == 1 for side in expected[:-1]):
        return False  # a = 2 is only half of a = b = 2.
    results = product(_extract_results(expected, signs), _extract_results(actual, actual_signs))
    return any(_same_answer(*pair) for pair in results)


def _same_sides(expected: Sequence[Tokens], actual: Sequence[Tokens], signs: Sequence[str]) -> bool:
    """Return whether two relations with the same signs have equal sides, or one is a multiple of the other."""
    is_call = "(" in expected[0] and is_name(expected[0])  # h(0) is not 0 times h, so it must be spelt alike.
    if not any(expected) or (is_call and spell(expected[0]) != spell(actual[0])):
        return False
    if _same_ordered(expected, actual):
        return True
    return len(expected) == 2 and are_proportional(expected, actual, signed=signs[0] in _INEQUALITIES)
