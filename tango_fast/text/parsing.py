"""Reads steps, answers and judgements from model text, in time linear in its length."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from tango_fast.config.schema import StepStyle
from tango_fast.records import Block, ParsedSolution, Verdict

WELL_FORMED = 0.6  # the least format score of a solution whose steps can be trusted
VERIFICATION_END = "</final_verification>"
STEP_JUDGEMENTS_END = "</step_verification>"
THINK = "<think>"
PAPERS_THINKING = re.compile(r"\s*+(?:<think>\s*+)?<step>")
# Model families name their thinking alike, and differ in the brackets and in a namespace, as in <seed:think>.
_THINKING = r"(?:[a-z]{1,16}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?)"
THINKING_OPENS = (
    rf"(?i:<\|?(?:(?:begin|start)_(?:of_)?)?{_THINKING}\|?>|◁think▷|<\|channel\|?>(?:analysis|thought))|\[THINK\]"
)
_THINKING_CLOSES = (
    rf"(?i:<\|?(?:/|end_(?:of_)?){_THINKING}\|?>|◁/think▷|<\|channel\|>final<\|message\|>|<channel\|>)|\[/THINK\]"
)
_THINK_TAG = re.compile(f"{THINKING_OPENS}|{_THINKING_CLOSES}")
_THINKING_FIRST = re.compile(rf"\s*+(?:{THINKING_OPENS})")
_VERIFICATION_FIRST = re.compile(r"\s*+<(?:step|final)_verification>")
_OUTLINE = re.compile(
    rf"(?P<open>{THINKING_OPENS})|(?P<close>{_THINKING_CLOSES})|(?P<example>^(?:Example p|P)roblem:)"
    r"|(?P<box>\\boxed\s*+\{[^}])|(?P<block></answer>|<step_verification>)",
    re.MULTILINE,
)
_STEPS_FIRST = re.compile(r"\s*+(?:<think>\s*+)*+(?:<step>|</think>)")
_STEPS_LAST = re.compile(r"</step>\s*+</think>\s*+<answer>")
_JUDGEMENT = re.compile(r"\\box(?:ed)?\{(in)?correct\}\s*+\.?\s*+\Z", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"\\boxed\s*+\{|\\.|[{}]", re.DOTALL)
_MARKUP = re.compile(rf"(?=</?(?:step|answer)>|{_THINK_TAG.pattern}).|^(?:Example p|P)roblem(?=:)", re.MULTILINE)
_PARAGRAPH = re.compile(r"\S[^\n]*+(?:\n[^\S\n]*+\S[^\n]*+)*+")
_LINE = re.compile(r"\S[^\n]*+")
_FENCE = re.compile(r"^[^\S\n]*+(?P<mark>`{3,}+|~{3,}+)(?P<language>[^`\n]*+)$", re.MULTILINE)
_MOST_THOUGHTS = 32  # steps of the style "thinking", so that a verification has about 128 tokens for each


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


def _outline(text: str) -> tuple[int, int]:
    """Where the thinking ends, and where the response does.

    Once it has answered, a base model may run on into another example, with think tags of its own.
    """
    if _VERIFICATION_FIRST.match(text):
        return 0, len(text)
    end = 0
    depth = 0  # of think tags; a verifier's thinking may quote a solution's
    said: set[str | None] = set()  # since the thinking: a box, an answer block
    for mark in _OUTLINE.finditer(text):
        kind = mark.lastgroup
        if (kind == "example" and said) or (kind == "open" and "block" in said):
            return end, mark.start()
        if kind == "open":
            depth += 1
        elif kind == "close" and (depth or not (end and said)):  # the first may close what the prompt opened
            end = mark.end()
            depth = max(0, depth - 1)
            said = set()
        elif kind in ("box", "block") and not depth:
            said.add(kind)
    return len(text) if not end and _THINKING_FIRST.match(text) else end, len(text)


def thinking_end(text: str) -> int:
    """Where the text after the thinking starts: 0 without any, and the text's end if it never closes."""
    return _outline(text)[0]


def without_run_on(text: str) -> str:
    return text[: _outline(text)[1]]


def _final_part(text: str, holds_it: Callable[[str], object]) -> int:
    """The paper's format writes the solution itself inside the think tags, so there they may be looked into."""
    start = thinking_end(text)
    return 0 if start and PAPERS_THINKING.match(text) and not holds_it(text[start:]) else start


def answer_boxes(text: str) -> list[str]:
    """After the thinking: the boxes of the answer block, else all. The last is the answer."""
    text = without_run_on(text)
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


def parse_solution(text: str, style: StepStyle) -> ParsedSolution:
    """Split a solution into steps by a built-in style. For a user's own style, this finds only tagged steps."""
    return ParsedSolution(text, _find_steps(without_run_on(text), style))


def _find_steps(text: str, style: StepStyle) -> list[Block]:
    if style == "paragraphs":
        return _pieces(_PARAGRAPH, text, thinking_end(text))
    tagged = list(blocks(text, "step", solution_start(text, "tags")))
    return tagged if style != "thinking" or (tagged and PAPERS_THINKING.match(text)) else _thoughts(text)


def _fences(text: str) -> Iterator[range]:
    """The places inside each code fence. One that never closes ends beyond the text."""
    opening = None
    for line in _FENCE.finditer(text):
        if not opening:
            opening = line
        elif line["mark"].startswith(opening["mark"]) and not line["language"].strip():
            yield range(opening.start("mark") + 1, line.end("mark"))
            opening = None
    if opening:
        yield range(opening.start("mark") + 1, len(text) + 1)


def with_whole_fences(text: str, spans: Iterable[tuple[int, int]]) -> list[Block]:
    """A step that would end inside a code fence runs on to its end, with the steps that it then meets."""
    fences = list(_fences(text))
    joined: list[tuple[int, int]] = []
    for start, end in spans:
        before = bisect_right(fences, end, key=lambda fence: fence.start)
        if before and end in fences[before - 1]:
            end = min(fences[before - 1].stop, len(text))
        if joined and start < joined[-1][1]:
            start = joined.pop()[0]
        joined.append((start, end))
    return [Block(start, end, text[start:end]) for start, end in joined]


def _pieces(kind: re.Pattern[str], text: str, start: int = 0, end: int | None = None) -> list[Block]:
    part = text[start:end].rstrip()
    spans = ((found.start(), found.start() + len(found[0].rstrip())) for found in kind.finditer(part))
    return [Block(start + each.start, start + each.end, each.body) for each in with_whole_fences(part, spans)]


def _thoughts(text: str) -> list[Block]:
    """The thinking's paragraphs, joined into runs of like length if they are many, and then the summary as one."""
    end = thinking_end(text) or len(text)
    plain = _THINK_TAG.sub(lambda tag: " " * len(tag[0]), text)
    paragraphs = _pieces(_PARAGRAPH, plain, 0, end)
    share = end / (_MOST_THOUGHTS - 1) if len(paragraphs) >= _MOST_THOUGHTS else 1
    runs = [list(run) for _, run in groupby(paragraphs, lambda each: each.start // share)]
    runs.append(_pieces(_PARAGRAPH, plain, end))
    return [Block(run[0].start, run[-1].end, plain[run[0].start : run[-1].end]) for run in runs if run]


def split_steps(text: str) -> list[str]:
    """Of a solution that a person gives: its tagged steps, else its paragraphs, else its lines."""
    tagged = [step.body for step in parse_solution(text, "tags").steps]
    paragraphs = [step.body for step in parse_solution(text, "paragraphs").steps]
    lines = [line.body for line in _pieces(_LINE, text, thinking_end(text))]
    return tagged or (paragraphs if len(paragraphs) > 1 else lines)


def with_steps(text: str, style: StepStyle) -> str:
    """A given solution, cut into steps if it has none."""
    return text if parse_solution(text, style).steps else as_solution(split_steps(text), style)


def as_solution(steps: Sequence[str], style: StepStyle) -> str:
    """A text in which `parse_solution` finds exactly these steps, whatever they hold."""
    steps = [_MARKUP.sub(r"\g<0> ", step.strip()) for step in steps]
    if style == "paragraphs":
        return "\n\n".join(map(_as_paragraph, steps))
    answer = "".join(f"\n<answer>\\boxed{{{box}}}</answer>" for box in boxes("\n".join(steps))[-1:])
    return "<think>\n" + "".join(f"<step>{step}</step>\n" for step in steps) + "</think>" + answer


def _as_paragraph(step: str) -> str:
    if any(fence.stop > len(step) for fence in _fences(step)):  # it would run on into the next step
        step = _FENCE.sub(r"\\\g<0>", step)
    return "\n".join(each.body for each in _pieces(_PARAGRAPH, step)) or "."


def solution_format(solution: ParsedSolution, style: StepStyle) -> float:
    steps = len(solution.steps)
    text = without_run_on(solution.text)
    if style == "tags":
        block = next(blocks(text, "answer", _final_part(text, lambda rest: any(blocks(rest, "answer")))), None)
        answer = block.body.strip() if block else None
    else:  # no answer block is asked for, so the last box stands in for it
        answer = next((f"\\boxed{{{box}}}" for box in reversed(boxes(text[thinking_end(text) :]))), None)
    if answer is None:
        return 0.0
    boxed = answer.startswith("\\boxed{") and answer.endswith("}") and answer != "\\boxed{}"
    for_few_steps = {0: 0.8, 1: 0.4, 2: 0.4}.get(steps, 0)
    return _score(0.8 * (not boxed) + for_few_steps)


def read_verdict(text: str, solution_steps: int, solution_format: float) -> Verdict:
    text = text[thinking_end(text) :].strip()  # the first two blocks count, whatever follows them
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
