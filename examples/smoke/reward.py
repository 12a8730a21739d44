"""A reward with partial credit, so that a model that is seldom right still has non-zero advantages.

docs/results.md has the command that uses it.
"""

import re


def score(answer: str, response: str) -> float:
    """Return 1 if the response contains the reference number, and otherwise up to 0.4 for its nearest number."""
    reference = float(answer.replace(",", ""))
    gaps = [abs(float(number) - reference) / (abs(reference) + 1) for number in re.findall(r"\d+", response)]
    return max((0.4 / (1 + gap) if gap else 1.0 for gap in gaps), default=0.0)
