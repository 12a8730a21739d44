"""Reads steps, answers and judgements from model text, in time linear in its length."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from tango_fast.config.schema import StepStyle
from tango_fast.records import Block, ParsedSolution, Verdict

WELL_FORMED = 0.6  # A solution's steps are trusted if its format score is at least this.
VERIFICATION_END = "</final_verification>"
STEP_JUDGEMENTS_END = "</step_verification>"
THINK = "<think>"
# The paper's format writes the steps themselves inside the think tags.
_STEPS_IN_THINKING = re.compile(r"\s*+(?:<think>\s*+)?<step>")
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
# These marks show where the thinking ends, and whether the text goes on to another example after its answer.
_OUTLINE = re.compile(
    rf"(?P<open>{THINKING_OPENS})|(?P<close>{_THINKING_CLOSES})|(?P<example>^(?:Example p|P)roblem:)"
    r"|(?P<box>\\boxed\s*+\{[^}])|(?P<block></answer>|<step_verification>)",
    re.MULTILINE,
)
_STEPS_FIRST = re.compile(r"\s*+(?:<think>\s*+)*+(?:<step>|</think>)")
_STEPS_LAST = re.compile(r"</step>\s*+</think>\s*+<answer>")
_JUDGEMENT = re.compile(r"\\box(?:ed)?\{(in)?correct\}\s*+\.?\s*+\Z", re.IGNORECASE)
_BOX_OR_BRACE = re.compile(r"\\boxed\s*+\{|\\.|[{}]", re.DOTALL)
# A space is put after each match, so that tags inside a given step are not read as structure.
_MARKUP = re.compile(rf"(?=</?(?:step|answer)>|{_THINK_TAG.pattern}).|^(?:Example p|P)roblem(?=:)", re.MULTILINE)
_PARAGRAPH = re.compile(r"\S[^\n]*+(?:\n[^\S\n]*+\S[^\n]*+)*+")
_LINE = re.compile(r"\S[^\n]*+")
_FENCE = re.compile(r"^[^\S\n]*+(?P<mark>`{3,}+|~{3,}+)(?P<language>[^`\n]*+)$", re.MULTILINE)
_MAX_THINKING_STEPS = 32  # The style "thinking" makes at most this many, so a verifier has about 128 tokens for each.


def find_blocks(text: str, tag: str, position: int = 0) -> Iterator[Block]:
    """Yield each block that runs from a `<tag>` to the first `</tag>` after it, searching from `position` on."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    while (start := text.find(opening, position)) >= 0:
        close = text.find(closing, start)
        if close < 0:
            return
        position = close + len(closing)
        yield Block(start, position, text[start + len(opening) : close])


def find_boxes(text: str) -> list[str]:
    r"""Return the contents of each outermost closed `\boxed{…}`."""
    spans: list[tuple[int, int]] = []
    open_braces: list[int | None] = []  # Each is the start of a box's contents, or None for a plain brace.
    for mark in _BOX_OR_BRACE.finditer(text):
        if mark[0] == "{" or mark[0].startswith("\\boxed"):
            open_braces.append(None if mark[0] == "{" else mark.end())
        elif mark[0] == "}" and open_braces:
            start = open_braces.pop()
            if start is None:
                continue
            while spans and spans[-1][0] > start:  # This box encloses that one.
                spans.pop()
            spans.append((start, mark.start()))
    return [text[start:end].strip() for start, end in spans]


def _outline(text: str) -> tuple[int, int]:
    """Return the offsets at which the thinking ends and at which the response ends.

    Once it has answered, a base model may run on into another example, with think tags of its own.
    """
    if _VERIFICATION_FIRST.match(text):
        return 0, len(text)
    end = 0
    depth = 0  # Think tags may nest, since a verifier's thinking may quote a solution's.
    answers: set[str | None] = set()  # These kinds of answer, "box" and "block", have followed the thinking.
    for mark in _OUTLINE.finditer(text):
        kind = mark.lastgroup
        if (kind == "example" and answers) or (kind == "open" and "block" in answers):
            return end, mark.start()
        if kind == "open":
            depth += 1
        elif kind == "close" and (depth or not (end and answers)):  # The prompt may have opened the thinking.
            end = mark.end()
            depth = max(0, depth - 1)
            answers = set()
        elif kind in ("box", "block") and not depth:
            answers.add(kind)
    return len(text) if not end and _THINKING_FIRST.match(text) else end, len(text)


def thinking_end(text: str) -> int:
    """Return the offset at which the thinking ends: 0 if there is none, and the text's length if it never closes."""
    return _outline(text)[0]


def strip_run_on(text: str) -> str:
    """Cut off any further example that a base model has written after its answer."""
    return text[: _outline(text)[1]]


def _answer_search_start(text: str, has_answer: Callable[[str], object]) -> int:
    """Return the offset from which to look for the answer, which is normally the end of the thinking.

    The paper's format writes the solution inside the think tags, so there all the text counts if no answer follows.
    """
    start = thinking_end(text)
    return 0 if start and _STEPS_IN_THINKING.match(text) and not has_answer(text[start:]) else start


def answer_boxes(text: str) -> list[str]:
    """Return the contents of the boxes that may hold a solution's answer. The last one is its answer.

    They are the boxes of the answer block if it has any, and otherwise all the boxes after the thinking.
    """
    text = strip_run_on(text)
    text = text[_answer_search_start(text, find_boxes) :]
    answer = next(find_blocks(text, "answer"), None)
    return (find_boxes(answer.body) if answer else []) or find_boxes(text)


def join_answer_list(answer: str) -> str:
    """Join a reference answer with commas if it is a JSON list of strings, as in some data sets. Keep any other."""
    with suppress(ValueError, RecursionError):
        if re.match(r'\[\s*"', answer) and all(isinstance(item, str) for item in json.loads(answer)):
            return ", ".join(json.loads(answer))
    return answer


def _in_papers_format(text: str) -> bool:
    """Return whether a solution has the paper's format, with its steps inside the think block.

    It does if that block is empty or starts with a step, or if several steps lead straight to the answer block.
    """
    if _STEPS_FIRST.match(text) or _STEPS_FIRST.match(text.partition(THINK)[2]):
        return True
    return text.count("</step>") > 1 and bool(_STEPS_LAST.search(text))


def solution_start(text: str, style: StepStyle) -> int:
    """Return the offset at which the part of a solution that the verifier judges starts.

    That is the end of the thinking, unless the solution has the paper's format and no step follows its thinking.
    """
    start = thinking_end(text)
    is_papers_format = style == "tags" and _in_papers_format(text)
    return 0 if is_papers_format and not any(find_blocks(text, "step", start)) else start


def parse_solution(text: str, style: StepStyle) -> ParsedSolution:
    """Split a solution into steps by a built-in style. For a user's own style, this finds only tagged steps."""
    return ParsedSolution(text, _find_steps(strip_run_on(text), style))


def _find_steps(text: str, style: StepStyle) -> list[Block]:
    if style == "paragraphs":
        return _split(_PARAGRAPH, text, thinking_end(text))
    tagged = list(find_blocks(text, "step", solution_start(text, "tags")))
    return tagged if style != "thinking" or (tagged and _STEPS_IN_THINKING.match(text)) else _thinking_steps(text)


def _code_fences(text: str) -> Iterator[range]:
    """Yield the range of offsets inside each code fence. A fence that never closes ends beyond the text."""
    opening = None
    for line in _FENCE.finditer(text):
        if not opening:
            opening = line
        elif line["mark"].startswith(opening["mark"]) and not line["language"].strip():
            yield range(opening.start("mark") + 1, line.end("mark"))
            opening = None
    if opening:
        yield range(opening.start("mark") + 1, len(text) + 1)


def spans_to_steps(text: str, spans: Iterable[tuple[int, int]]) -> list[Block]:
    """Return a step for each (start, end) span of the text, without ever splitting a code fence.

    A step that would end inside a fence is extended to the fence's end, and merged with the steps that it overlaps.
    """
    fences = list(_code_fences(text))
    joined: list[tuple[int, int]] = []
    for start, end in spans:
        opened = bisect_right(fences, end, key=lambda fence: fence.start)
        if opened and end in fences[opened - 1]:
            end = min(fences[opened - 1].stop, len(text))
        if joined and start < joined[-1][1]:
            start = joined.pop()[0]
        joined.append((start, end))
    return [Block(start, end, text[start:end]) for start, end in joined]


def _split(pattern: re.Pattern[str], text: str, start: int = 0, end: int | None = None) -> list[Block]:
    """Split `text[start:end]` into the paragraphs or lines that `pattern` matches, with offsets into all the text."""
    part = text[start:end].rstrip()
    spans = ((match.start(), match.start() + len(match[0].rstrip())) for match in pattern.finditer(part))
    return [Block(start + step.start, start + step.end, step.body) for step in spans_to_steps(part, spans)]


def _thinking_steps(text: str) -> list[Block]:
    """Return a step for each paragraph of the thinking, and one for all the text after it.

    If there are too many paragraphs, neighbouring ones are joined into steps of similar length.
    """
    end = thinking_end(text) or len(text)
    untagged = _THINK_TAG.sub(lambda tag: " " * len(tag[0]), text)
    paragraphs = _split(_PARAGRAPH, untagged, 0, end)
    step_length = end / (_MAX_THINKING_STEPS - 1) if len(paragraphs) >= _MAX_THINKING_STEPS else 1
    runs = [list(run) for _, run in groupby(paragraphs, lambda paragraph: paragraph.start // step_length)]
    runs.append(_split(_PARAGRAPH, untagged, end))
    return [Block(run[0].start, run[-1].end, untagged[run[0].start : run[-1].end]) for run in runs if run]


def split_steps(text: str) -> list[str]:
    """Split a solution that a person gives into its tagged steps, or else its paragraphs, or else its lines."""
    tagged = [step.body for step in parse_solution(text, "tags").steps]
    paragraphs = [step.body for step in parse_solution(text, "paragraphs").steps]
    lines = [line.body for line in _split(_LINE, text, thinking_end(text))]
    return tagged or (paragraphs if len(paragraphs) > 1 else lines)


def ensure_steps(text: str, style: StepStyle) -> str:
    """Return a given solution unchanged if it has steps in this style, and otherwise rewritten so that it has."""
    return text if parse_solution(text, style).steps else join_steps(split_steps(text), style)


def join_steps(steps: Sequence[str], style: StepStyle) -> str:
    """Join steps into a solution in which `parse_solution` finds exactly these steps, whatever they contain."""
    steps = [_MARKUP.sub(r"\g<0> ", step.strip()) for step in steps]
    if style == "paragraphs":
        return "\n\n".join(map(_as_paragraph, steps))
    answer = "".join(f"\n<answer>\\boxed{{{box}}}</answer>" for box in find_boxes("\n".join(steps))[-1:])
    return "<think>\n" + "".join(f"<step>{step}</step>\n" for step in steps) + "</think>" + answer


def _as_paragraph(step: str) -> str:
    """Rewrite a step so that it is read as exactly one paragraph."""
    if any(fence.stop > len(step) for fence in _code_fences(step)):  # An open fence would take in the next step.
        step = _FENCE.sub(r"\\\g<0>", step)
    return "\n".join(paragraph.body for paragraph in _split(_PARAGRAPH, step)) or "."


def solution_format(solution: ParsedSolution, style: StepStyle) -> float:
    """Return a solution's format score, from 0 to 1.

    It is 0 without an answer. Otherwise 0.8 is deducted if the answer is not in a box, 0.8 if there are no steps, and
    0.4 if there are only one or two.
    """
    text = strip_run_on(solution.text)
    if style == "tags":
        start = _answer_search_start(text, lambda rest: any(find_blocks(rest, "answer")))
        block = next(find_blocks(text, "answer", start), None)
        answer = block.body.strip() if block else None
    else:  # These styles ask for no answer block, so the last box stands in for it.
        answer = next((f"\\boxed{{{box}}}" for box in reversed(find_boxes(text[thinking_end(text) :]))), None)
    if answer is None:
        return 0.0
    boxed = answer.startswith("\\boxed{") and answer.endswith("}") and answer != "\\boxed{}"
    step_penalty = {0: 0.8, 1: 0.4, 2: 0.4}.get(len(solution.steps), 0)
    return _score_after(step_penalty + (0 if boxed else 0.8))


def read_verdict(text: str, step_count: int, solution_format_score: float) -> Verdict:
    """Read the judgements and the format score of a verification, whose solution has `step_count` steps.

    The judgements come from the first block of each kind after the thinking, whatever follows. The format score is 0
    unless the text is exactly those two blocks, with a final judgement. Otherwise 0.8 is deducted if there are no
    steps, or the wrong number of judgements for a well-formed solution, and 0.4 if there is text between the steps.
    """
    text = text[thinking_end(text) :].strip()
    steps_block = next(find_blocks(text, "step_verification"), None)
    final_block = next(find_blocks(text, "final_verification"), None)
    steps = list(find_blocks(steps_block.body, "step")) if steps_block else []
    step_matches = (_JUDGEMENT.search(step.body) for step in steps)
    judgements = tuple(not match[1] for match in step_matches if match)  # Group 1 is the "in" of "incorrect".
    final_match = _JUDGEMENT.match(final_block.body.lstrip()) if final_block else None
    final = not final_match[1] if final_match else None

    score = 0.0
    if steps_block and final_block and final is not None and _consists_of(text, [steps_block, final_block]):
        miscounted = len(judgements) != step_count and solution_format_score >= WELL_FORMED
        count_penalty = 0.8 if miscounted or not steps else 0
        score = _score_after(count_penalty + (0 if _consists_of(steps_block.body, steps) else 0.4))
    return Verdict(judgements if judgements and len(judgements) == step_count else None, final, score)


def _consists_of(text: str, parts: list[Block]) -> bool:
    """Return whether the text is only these blocks, in order, and white space."""
    gaps = zip([0, *(part.end for part in parts)], [*(part.start for part in parts), len(text)], strict=True)
    return all(start <= end and not text[start:end].strip() for start, end in gaps)


def _score_after(penalty: float) -> float:
    return max(0.0, round(1.0 - penalty, 6))
