"""Compares answers. This runs in a grader process, because sympy may never return."""

import logging
import re
import resource
from multiprocessing.connection import Connection

from math_verify import LatexExtractionConfig, parse, verify
from sympy import FiniteSet, Tuple

from tango_fast.errors import first_line

_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")


def is_correct(gold: str, boxes: list[str]) -> bool:
    """Whether the last box is the gold answer, or the boxes together are where the gold is a list."""
    gold, answer = gold.strip(), boxes[-1]
    if answer == gold:
        return True
    if gold.isalpha() and len(gold) > 1:  # as mathematics, "cat" would be a product equal to "act"
        return _TEXT_COMMAND.sub(r"\1", answer).strip().casefold() == gold.casefold()
    expected = _parse(gold)
    candidates = [answer]
    if len(boxes) > 1 and any(isinstance(value, FiniteSet | Tuple) for value in expected):
        candidates.append(", ".join(dict.fromkeys(boxes)))
    return any(verify(expected, _parse(candidate), timeout_seconds=None) for candidate in candidates)


def _parse(latex: str) -> list[object]:
    # The library's own time limits use signals and cannot stop C code; the pool has a real one.
    return parse("\\boxed{" + re.sub(r"\\?\$", "", latex) + "}", [LatexExtractionConfig()], parsing_timeout=None)


def serve(parent: Connection, memory_bytes: int) -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    is_correct("1/2", ["0.5"])  # builds the parser, off the first answer's clock
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    parent.send("ready")
    while True:
        gold, boxes = parent.recv()
        try:
            parent.send(is_correct(gold, boxes))
        except Exception as error:
            parent.send(f"{type(error).__name__}: {first_line(error)}")
