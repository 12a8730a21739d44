"""Takes an answer apart: a list into items, a matrix or a tuple into cells, a solution into named values."""

import re

from tango_fast.grading.spelling import AND, OR, Tokens, first_group, is_enclosed, is_number, joined, spelling, split

FLIPPED = {"=": "=", r"\approx": r"\approx", r"\ne": r"\ne", "<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le"}
EQUAL = {"=", r"\approx"}
SEPARATORS = {",", ";", AND, OR}


def is_name(tokens: Tokens) -> bool:
    """Return whether the tokens are a name, such as x, f(3), (a, b) or V_2/V_1, rather than something computed."""
    tokens = tokens[:1] + tokens[6:] if tokens[1:7] == ("^", "{", "-", "1", "}", "(") else tokens  # an inverse function
    numerator = first_group(tokens[1:])
    if tokens[:1] == (r"\frac",) and is_enclosed(tokens[1 + len(numerator) :]):
        tokens = (*numerator[1:-1], "/", *tokens[2 + len(numerator) : -1])
    computed = split(tokens, {"+", "-", "^", r"\cdot", r"\frac", r"\sqrt"})[1]
    return not computed and all(part and not is_number(part[0]) for part in split(tokens, {"/"})[0])


def is_finite_set(tokens: Tokens) -> bool:
    return tokens[:1] + tokens[-1:] == (r"\{", r"\}") and is_enclosed(tokens) and len(tokens) > 2 and "|" not in tokens


def items(tokens: Tokens) -> list[Tokens]:
    """Of a list or a finite set, with each ± spelt out."""
    sides = split(tokens, {r"\in"})[0]
    if len(sides) == 2 and is_name(sides[0]) and is_finite_set(sides[1]) and len(items(sides[0])) == 1:
        return [(*sides[0], "=", *item) for item in items(sides[1])]
    if is_finite_set(tokens):
        tokens = tokens[1:-1]
    found = []
    for item in filter(None, split(tokens, SEPARATORS)[0]):
        signs = ({r"\pm": "+", r"\mp": "-"}, {r"\pm": "-", r"\mp": "+"}) if item.count(r"\pm") == 1 else ({},)
        found += [tuple(sign.get(token, token) for token in item) for sign in signs]
    return found or [tokens]


def _environment(tokens: Tokens) -> tuple[str, list[Tokens]]:
    """Its name and its rows, if the tokens are one environment."""
    if tokens[:1] != (r"\begin",) or r"\end" not in tokens or "}" not in tokens:
        return "", []
    end = len(tokens) - 1 - tokens[::-1].index(r"\end")
    if tokens[-1] != "}" or tokens[end:].count("}") != 1:
        return "", []
    start = tokens.index("}")
    return spelling(tokens[2:start]), [row for row in split(tokens[start + 1 : end], {"\\\\"})[0] if row]


def cells(tokens: Tokens) -> tuple[str, list[Tokens]]:
    """What kind of ordered thing this is, if any, and its parts."""
    start = tokens.index(r"\begin") if r"\begin" in tokens else 0
    name, lines = _environment(tokens[start:])
    rows = [split(line, {"&"})[0] for line in lines]
    parts = [cell for row in rows for cell in row]
    shape = [len(row) for row in rows]
    if re.fullmatch("[pb]?(?:small)?matrix", name) and not split(tokens[1:start], {"+", "-", *FLIPPED})[1]:
        factor = tokens[: start - 1] if tokens[start - 1] == r"\cdot" else tokens[:start]
        if factor:
            factor = ("-", "1") if factor == ("-",) else factor
            parts = [("(", *factor, ")", "(", *cell, ")") for cell in parts]
        return "()" if set(shape) == {1} else f"matrix {shape}", parts
    if name and not start:
        return f"{name} {shape}", parts
    parts = split(tokens[1:-1], {",", ";"})[0] if is_enclosed(tokens) else []
    if len(parts) > 1:
        return "()" if tokens[0] == r"\langle" else tokens[0] + tokens[-1], parts
    parts = split(tokens, {":"})[0]
    if len(parts) > 2:
        return "ratio", parts
    return "", []


def inline_systems(tokens: Tokens) -> Tokens:
    """Relations that stand one above another all hold: they are joined with "and"."""
    if r"\begin" not in tokens:
        return tokens
    parts, marks = split(tokens, SEPARATORS)
    return joined([_system(part) for part in parts], marks)


def _system(tokens: Tokens) -> Tokens:
    name, rows = _environment(tokens)
    if name not in ("cases", "aligned"):
        return tokens
    inline: list[str] = []
    for row in rows:
        text = re.sub(r"& (?=[=<>]|\\[lgn]e\b)|(?<=[=<>]) &|^& | [,.;]$", "", " ".join(row))  # without its alignment
        relation = tuple(text.split())
        if not split(relation, set(FLIPPED))[1] or split(relation, {"&", *SEPARATORS})[1]:  # a function's pieces
            return tokens
        inline += [AND, *relation]
    return tuple(inline[1:])


def solutions(tokens: Tokens) -> list[dict[Tokens, Tokens]]:
    """The value of each name in each solution, if the answer gives values to several names at once and does no more."""
    if "=" not in tokens and r"\in" not in tokens:
        return []
    found: list[dict[Tokens, Tokens]] = []
    names: list[Tokens] = []
    for alternative in filter(None, split(tokens, {OR})[0]):
        found.append({})
        for item in items(alternative):
            *named, value = split(item, {"="})[0]
            kind, values = cells(value)
            if len(named) == 1 and cells(named[0])[0] == "()":
                names = cells(named[0])[1]
            elif named:
                names = named
                values = [value] * len(named)
            elif kind != "()":
                return []
            if len(names) != len(values) or not all(map(is_name, names)):
                return []
            if any(name in found[-1] for name in names):
                found.append({})
            found[-1].update(zip(names, values, strict=True))
    return found if all(len(each) > 1 and each.keys() == found[0].keys() for each in found) else []
