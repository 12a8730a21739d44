r"""Reads the verdicts of a verifier like ThinkPRM, which ends each critique in \boxed{correct} or \boxed{incorrect}.

tango-fast train paper verifier.model=launch/ThinkPRM-1.5B verifier.chat=true \
  verifier.template=examples/think_prm.txt verifier.verdict=examples/think_prm.py:verdict
"""

import re


def verdict(text: str, steps: list[str]) -> list[bool] | None:
    """Return the verification's judgement of each step, or None if it does not judge exactly these steps."""
    critique = text.partition("</think>")[0]  # A summary after the critique may repeat the boxes.
    judgements = [word == "correct" for word in re.findall(r"\\boxed\{(correct|incorrect)\}", critique.lower())]
    if judgements and not judgements[-1]:  # ThinkPRM stops at a wrong step, and the later steps build on that one.
        judgements += [False] * (len(steps) - len(judgements))
    return judgements if len(judgements) == len(steps) else None
