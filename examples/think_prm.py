"""Reads a verifier that writes as ThinkPRM does: each step's critique ends in \\boxed{correct} or \\boxed{incorrect}.

tango-fast train paper verifier.model=launch/ThinkPRM-1.5B verifier.chat=true \\
  verifier.template=examples/think_prm.txt verifier.verdict=examples/think_prm.py:verdict
"""

import re


def verdict(text: str, steps: list[str]) -> list[bool] | None:
    critique = text.partition("</think>")[0]  # a summary may repeat the boxes
    judgements = [word == "correct" for word in re.findall(r"\\boxed\{(correct|incorrect)\}", critique.lower())]
    if judgements and not judgements[-1]:  # it stops at a wrong step, and the rest build on that
        judgements += [False] * (len(steps) - len(judgements))
    return judgements if len(judgements) == len(steps) else None
