"""Partial credit, so that a model that is seldom right still has advantages. docs/results.md has the command."""

import re


def score(answer: str, response: str) -> float:
    """1 if the gold is among the response's numbers, and otherwise less than 0.5, by how near the nearest comes."""
    gold = float(answer.replace(",", ""))
    gaps = [abs(float(number) - gold) / (abs(gold) + 1) for number in re.findall(r"\d+", response)]
    return max((0.4 / (1 + gap) if gap else 1.0 for gap in gaps), default=0.0)
