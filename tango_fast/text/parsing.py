"""Reads steps, answers and judgements from model text, in time linear in its length."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tango_fast.config import StepStyle
from tango_fast.records import Verdict

WELL_FORMED = 0.6  # the least format score of a solution whose steps can be trusted
VERIFICATION_END = "</final_verification>"
THINK = "<think>"
PAPERS_THINKING = re.compile(r"\s*+(?:<think>\s*+)?<step>")
_STEPS_FIRST = re.compile(r"\s*+(?:<think>\s*+)*+(?:<step>|</think>)")
_STEPS_LAST = re.compile(r"</step>\s*+</think>\s*+<answer>")
_JUDGEMENT = re.compile(r"\\box(?:ed)?\{(in)?correct\}\s*+\.?\s*+\Z", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"\\boxed\s*+\{|\\.|[{}]", re.DOTALL)
_PARAGRAPH = re.compile(r"\S[^\n]*+(?:\n[^\S\n]*+\S[^\n]*+)*+")


class Block(NamedTuple):
    start: int
    end: int  # one past its last character
    body: str


def blocks(text: str, tag: str, end: int = 0) -> Iterator[Block]:
    """Each `<tag>` with the first `</tag>` after it, from `end` on."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    while (start := text.find(opening, end)) >= 0:
        close = text.find(closing, start)
        if close < 0:
            return
        end = close + len(closing)
        yield Block(start, end, text[start + len(opening) : close])


def boxes(text: str) -> list[str]:
    r"""The contents of each outermost closed `\boxed{…}`."""
    found: list[tuple[int, int]] = []
    open_braces: list[int | None] = []  # where a box's contents start; None for a plain brace
    for mark in _BOX_OR_BRACE.finditer(text):
        if mark[0] == "{" or mark[0].startswith("\\boxed"):
            open_braces.append(None if mark[0] == "{" else mark.end())
        elif mark[0] == "}" and open_braces:
            start = open_braces.pop()
            if start is None:
                continue
            while found and found[-1][0] > start:
                found.pop()
            found.append((start, mark.start()))
    return [text[start:end].strip() for start, end in found]


def thinking_end(text: str) -> int:
    """Where the text after the thinking starts: 0 without any, and the text's end if it never closes."""
    close = text.rfind("</think>")
    if close >= 0:
        return close + len("</think>")
    return len(text) if text.lstrip().startswith(THINK) else 0


def _final_part(text: str, holds_it: Callable[[str], object]) -> int:
    """The paper's format writes the solution itself inside the think tags, so there they may be looked into."""
    start = thinking_end(text)
    return 0 if start and PAPERS_THINKING.match(text) and not holds_it(text[start:]) else start


def answer_boxes(text: str) -> list[str]:
    """After the thinking: the boxes of the answer block, else all. The last is the answer."""
    text = text[_final_part(text, boxes) :]
    answer = next(blocks(text, "answer"), None)
    return (boxes(answer.body) if answer else []) or boxes(text)


def listed_gold(gold: str) -> str:
    """Some data sets store a gold as the JSON of a list of texts."""
    with suppress(ValueError, RecursionError):
        if re.match(r'\[\s*"', gold) and all(isinstance(each, str) for each in json.loads(gold)):
            return ", ".join(json.loads(gold))
    return gold


def _in_papers_format(text: str) -> bool:
    """Its think block starts with a step or is empty, or it leads by several steps straight to the answer block."""
    if _STEPS_FIRST.match(text) or _STEPS_FIRST.match(text.partition(THINK)[2]):
        return True
    return text.count("</step>") > 1 and bool(_STEPS_LAST.search(text))


def solution_start(text: str, style: StepStyle) -> int:
    """Where the judged part starts: after the thinking, unless that is the paper's format and no step follows."""
    start = thinking_end(text)
    papers = style == "tags" and _in_papers_format(text)
    return 0 if papers and not any(blocks(text, "step", start)) else start


def solution_steps(text: str, style: StepStyle) -> list[Block]:
    if style == "tags":
        return list(blocks(text, "step", solution_start(text, style)))
    bodies = ((found.start(), found[0].rstrip()) for found in _PARAGRAPH.finditer(text, thinking_end(text)))
    return [Block(start, start + len(body), body) for start, body in bodies]


def step_texts(text: str, style: StepStyle) -> list[str]:
    return [step.body.strip() for step in solution_steps(text, style)]


def split_steps(text: str) -> list[str]:
    """Of a solution that a person gives: its tagged steps, else its paragraphs, else its lines."""
    tagged = [step.body for step in solution_steps(text, "tags")]
    paragraphs = [step.body for step in solution_steps(text, "paragraphs")]
    lines = [line for line in text[thinking_end(text) :].splitlines() if line.strip()]
    return tagged or (paragraphs if len(paragraphs) > 1 else lines)


def with_steps(text: str, style: StepStyle) -> str:
    """A given solution, cut into steps if it has none."""
    return text if solution_steps(text, style) else as_solution(split_steps(text), style)


def as_solution(steps: Sequence[str], style: StepStyle) -> str:
    """A text in which `solution_steps` finds exactly these steps, whatever they hold."""
    steps = [re.sub(r"<(/?(?:step|answer|think))>", r"< \1>", step.strip()) for step in steps]
    if style == "paragraphs":
        return "\n\n".join("\n".join(line for line in step.splitlines() if line.strip()) or "." for step in steps)
    answer = "".join(f"\n<answer>\\boxed{{{box}}}</answer>" for box in boxes("\n".join(steps))[-1:])
    return "<think>\n" + "".join(f"<step>{step}</step>\n" for step in steps) + "</think>" + answer


def solution_format(text: str, style: StepStyle) -> float:
    if style == "tags":
        block = next(blocks(text, "answer", _final_part(text, lambda rest: any(blocks(rest, "answer")))), None)
        answer = block.body.strip() if block else None
    else:  # no answer block is asked for, so the last box stands in for it
        answer = next((f"\\boxed{{{box}}}" for box in reversed(boxes(text[thinking_end(text) :]))), None)
    if answer is None:
        return 0.0
    boxed = answer.startswith("\\boxed{") and answer.endswith("}") and answer != "\\boxed{}"
    steps = len(solution_steps(text, style))
    for_few_steps = {0: 0.8, 1: 0.4, 2: 0.4}.get(steps, 0)
    return _score(0.8 * (not boxed) + for_few_steps)


def read_verdict(text: str, solution_steps: int, solution_format: float) -> Verdict:
    text = text[thinking_end(text) :].strip()
    checks = next(blocks(text, "step_verification"), None)
    closing = next(blocks(text, "final_verification"), None)
    steps = list(blocks(checks.body, "step")) if checks else []
    of_steps = (_JUDGEMENT.search(step.body) for step in steps)
    judged = tuple(not found[1] for found in of_steps if found)
    of_whole = _JUDGEMENT.match(closing.body.lstrip()) if closing else None
    final = not of_whole[1] if of_whole else None

    score = 0.0
    if checks and closing and final is not None and _only(text, [checks, closing]):
        miscounted = len(judged) != solution_steps and solution_format >= WELL_FORMED
        score = _score(0.8 * (not steps or miscounted) + 0.4 * (not _only(checks.body, steps)))
    return Verdict(judged if judged and len(judged) == solution_steps else None, final, score)


def _only(text: str, parts: list[Block]) -> bool:
    """Whether the text is these blocks, in order, and white space."""
    gaps = zip([0, *(part.end for part in parts)], [*(part.start for part in parts), len(text)], strict=True)
    return all(start <= end and not text[start:end].strip() for start, end in gaps)


def _score(penalty: float) -> float:
    return max(0.0, round(1 - penalty, 6))
