"""Splits an answer into its parts: a list into items, a matrix or tuple into cells, a solution into named values."""

import re

from tango_fast.grading.spelling import AND, OR, Tokens, first_group, is_enclosed, is_number, join, spell, split

# This maps each relation to the one that holds with its sides swapped.
FLIPPED = {"=": "=", r"\approx": r"\approx", r"\ne": r"\ne", "<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le"}
EQUAL = {"=", r"\approx"}
SEPARATORS = {",", ";", AND, OR}


def is_name(tokens: Tokens) -> bool:
    """Return whether the tokens are a name, such as x, f(3), (a, b) or V_2/V_1, rather than something computed."""
    if tokens[1:7] == ("^", "{", "-", "1", "}", "("):  # An inverse function, f^{-1}(3), is a name as f(3) is.
        tokens = tokens[:1] + tokens[6:]
    numerator = first_group(tokens[1:])
    if tokens[:1] == (r"\frac",) and is_enclosed(tokens[1 + len(numerator) :]):
        tokens = (*numerator[1:-1], "/", *tokens[2 + len(numerator) : -1])
    operators = split(tokens, {"+", "-", "^", r"\cdot", r"\frac", r"\sqrt"})[1]
    return not operators and all(part and not is_number(part[0]) for part in split(tokens, {"/"})[0])


def is_finite_set(tokens: Tokens) -> bool:
    """Return whether the tokens list the members of a set in braces, rather than give a condition after a bar."""
    return tokens[:1] + tokens[-1:] == (r"\{", r"\}") and is_enclosed(tokens) and len(tokens) > 2 and "|" not in tokens


def list_items(tokens: Tokens) -> list[Tokens]:
    """Return the items of a list or a finite set. Anything else is a list of one item.

    An item with one ± becomes two items, and x ∈ {1, 2} becomes x = 1 and x = 2.
    """
    sides = split(tokens, {r"\in"})[0]
    if len(sides) == 2 and is_name(sides[0]) and is_finite_set(sides[1]) and len(list_items(sides[0])) == 1:
        return [(*sides[0], "=", *item) for item in list_items(sides[1])]
    if is_finite_set(tokens):
        tokens = tokens[1:-1]
    items = []
    for item in filter(None, split(tokens, SEPARATORS)[0]):
        signs = ({r"\pm": "+", r"\mp": "-"}, {r"\pm": "-", r"\mp": "+"}) if item.count(r"\pm") == 1 else ({},)
        items += [tuple(sign.get(token, token) for token in item) for sign in signs]
    return items or [tokens]


def _parse_environment(tokens: Tokens) -> tuple[str, list[Tokens]]:
    """Return the name and the rows of a LaTeX environment, or ("", []) if the tokens are not exactly one."""
    if tokens[:1] != (r"\begin",) or r"\end" not in tokens or "}" not in tokens:
        return "", []
    end = len(tokens) - 1 - tokens[::-1].index(r"\end")
    if tokens[-1] != "}" or tokens[end:].count("}") != 1:
        return "", []
    start = tokens.index("}")
    return spell(tokens[2:start]), [row for row in split(tokens[start + 1 : end], {"\\\\"})[0] if row]


def split_cells(tokens: Tokens) -> tuple[str, list[Tokens]]:
    """Return the kind and the cells of a tuple, interval, matrix, environment or ratio of three or more terms.

    Two answers are comparable cell by cell if their kinds are equal. The kind is a pair of brackets, a name with the
    lengths of the rows, or "ratio". A column vector has the kind of a tuple, "()", and a factor before a matrix is
    multiplied into its cells. Anything else gives ("", []).
    """
    start = tokens.index(r"\begin") if r"\begin" in tokens else 0
    name, lines = _parse_environment(tokens[start:])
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
    """Rewrite each `cases` or `aligned` system of relations as one line, with "and" between the relations."""
    if r"\begin" not in tokens:
        return tokens
    parts, separators = split(tokens, SEPARATORS)
    return join([_inline_system(part) for part in parts], separators)


def _inline_system(tokens: Tokens) -> Tokens:
    """Rewrite a `cases` or `aligned` system of relations as one line. Anything else is returned unchanged."""
    name, rows = _parse_environment(tokens)
    if name not in ("cases", "aligned"):
        return tokens
    inline: list[str] = []
    for row in rows:
        # Remove the alignment marks and any final punctuation.
        text = re.sub(r"& (?=[=<>]|\\[lgn]e\b)|(?<=[=<>]) &|^& | [,.;]$", "", " ".join(row))
        relation = tuple(text.split())
        if not split(relation, set(FLIPPED))[1] or split(relation, {"&", *SEPARATORS})[1]:
            return tokens  # The rows are the pieces of a function.
        inline += [AND, *relation]
    return tuple(inline[1:])


def parse_solutions(tokens: Tokens) -> list[dict[Tokens, Tokens]]:
    """Return a dict from name to value for each solution in an answer such as `x = 1, y = 2 or x = 3, y = 4`.

    The result is empty unless every solution assigns the same two or more names, and the answer says nothing else.
    """
    if "=" not in tokens and r"\in" not in tokens:
        return []
    solutions: list[dict[Tokens, Tokens]] = []
    names: list[Tokens] = []
    for alternative in filter(None, split(tokens, {OR})[0]):
        solutions.append({})
        for item in list_items(alternative):
            *left_sides, value = split(item, {"="})[0]
            kind, values = split_cells(value)
            if len(left_sides) == 1 and split_cells(left_sides[0])[0] == "()":
                names = split_cells(left_sides[0])[1]
            elif left_sides:
                names = left_sides
                values = [value] * len(left_sides)
            elif kind != "()":
                return []
            if len(names) != len(values) or not all(map(is_name, names)):
                return []
            if any(name in solutions[-1] for name in names):
                solutions.append({})
            solutions[-1].update(zip(names, values, strict=True))
    return solutions if all(len(row) > 1 and row.keys() == solutions[0].keys() for row in solutions) else []
