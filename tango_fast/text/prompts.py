"""Templates: what each role is asked, and how its tokens are read back."""

import re
from datetime import date
from pathlib import Path

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from tango_fast.config.schema import BUILTIN, Config, Role, StepStyle
from tango_fast.errors import InputError, first_line
from tango_fast.records import Completion, Request, Solution, Tokens, Verification
from tango_fast.runtime.files import open_text
from tango_fast.text.parsing import (
    STEP_JUDGEMENTS_END,
    THINKING_OPENS,
    VERIFICATION_END,
    blocks,
    read_verdict,
    solution_format,
    solution_start,
    solution_steps,
    step_texts,
    thinking_end,
    without_run_on,
)
from tango_fast.text.tokenizer import Tokenizer

_SLOT = re.compile(r"\{(problem|solution|numbered_steps|step_count|\0system)\}")
# In place of transformers' own, which reads the clock: it marks where the run's date goes.
_CLOCK = "{% macro strftime_now(format) %}\ue000{{ format }}\ue001{% endmacro %}"
_OPENS_THINKING = re.compile(rf"(?:{THINKING_OPENS})(?:<\|message\|>)?\Z")  # at the end of a prompt
_SYSTEM = "{\0system}"  # a slot that no template file can hold by chance


def read_template(role: Role, source: str, style: StepStyle) -> str:
    """A template's text. Only its slots are special; all other braces are text."""
    source = source or BUILTIN + ("math" if role == "verifier" or style == "tags" else "paragraphs")
    builtin = Path(__file__).with_name("templates") / f"{source.removeprefix(BUILTIN)}-{role}.txt"
    with open_text(builtin if source.startswith(BUILTIN) else Path(source)) as file:
        text = file.read()
    slots = set(_SLOT.findall(text))
    missing = ({"problem"} if role == "generator" or "numbered_steps" in slots else {"problem", "solution"}) - slots
    if missing:
        raise InputError(f"{role}.template = {source!r} has no {{{min(missing)}}}: add it after the fixed text")
    extra = slots - {"problem"}
    if extra and role == "generator":
        raise InputError(f"generator.template = {source!r} has {{{min(extra)}}}: only {{problem}} can be filled")
    return text


def load_template(config: Config, role: Role) -> str:
    source = config.roles[role].template
    if role == "verifier" and config.scorer.template:
        source = source or BUILTIN + config.scorer.template
    return read_template("generator" if config.scorer.mirrors_generator else role, source, config.generator.step_style)


def prompt_text(config: Config, role: Role, question: str, solution: str) -> str:
    """For a model whose tokenizer is elsewhere."""
    values = {"problem": question, **_as_shown(solution, config.generator.step_style)}
    return _SLOT.sub(lambda slot: values[slot[1]], load_template(config, role))


def _as_shown(solution: str, style: StepStyle) -> dict[str, str]:
    """The verifier's slots."""
    steps = solution_steps(solution, style)
    if style != "tags":  # show it where we cut
        solution = "\n".join(f"<step>{step.body}</step>" for step in steps)
    else:
        solution = _without_thinking(solution, style)
    numbered = "\n".join(f"Step {n}: {step.body.strip()}" for n, step in enumerate(steps, 1))
    return {"solution": solution, "numbered_steps": numbered, "step_count": str(len(steps))}


def _without_thinking(solution: str, style: StepStyle) -> str:
    solution = without_run_on(solution)
    start = solution_start(solution, style)
    return solution[start:].lstrip() if start else solution


class Prompter:
    """One role's template and tokenizer."""

    def __init__(
        self, config: Config, role: Role, tokenizer: PreTrainedTokenizerFast, stop_ids: tuple[int, ...]
    ) -> None:
        settings = config.roles[role]
        self.tokenizer = Tokenizer(tokenizer, stop_ids)
        self._style = config.generator.step_style
        self._chat = settings.chat
        self._limit = settings.max_length
        text = load_template(config, role)
        scores = role == "verifier" and (config.scorer.scalar_head or config.scorer.step_head)
        if scores and "{numbered_steps}" in text:
            raise InputError("a reward model's verifier.template ends with {solution}: remove {numbered_steps}")
        if scores:  # it is read at the solution's last token, so nothing follows that
            text = text[: text.rindex("{solution}")]
        if settings.chat:
            if not tokenizer.chat_template:
                raise InputError(f"{role}.chat = true, but {settings.model} has no chat template: set it to false")
            # The slots are filled afterwards, so no question or solution ever passes through Jinja.
            messages = [{"role": "system", "content": _SYSTEM}] if settings.system_prompt else []
            messages.append({"role": "user", "content": text.rstrip() if scores else text})
            messages += [{"role": "assistant", "content": "{solution}"}] if scores else []
            day = date.fromisoformat(config.run.date) if config.run.date else date.today()
            arguments = settings.chat_arguments | {"tokenize": False, "add_generation_prompt": not scores}
            try:
                text = tokenizer.apply_chat_template(
                    messages, chat_template=_CLOCK + tokenizer.get_chat_template(), **arguments
                )
            except (TemplateError, TypeError, ValueError) as error:
                raise InputError(
                    f"the {role}'s chat template failed ({first_line(error)}): check system_prompt and chat_arguments"
                ) from None
            text = re.sub("\ue000(.*?)\ue001", lambda found: day.strftime(found[1]), text)
            if settings.system_prompt and _SYSTEM not in text:
                raise InputError(
                    f"the {role}'s chat template drops system messages: put {role}.system_prompt in its template"
                )
        elif scores:
            text += "{solution}"
        self.rendered = text
        if scores and config.scorer.step_head:  # `ask_to_score_steps` adds them
            text = text[: text.rindex("{solution}")]
        self._system = settings.system_prompt
        self._pieces = _SLOT.split(text)  # fixed text and slots, in turn
        opening = _OPENS_THINKING.search(text.rstrip())
        self._opening = opening[0] if opening else ""

    def read(self, completion: Completion) -> str:
        """Its text, with any thinking between both its tags."""
        return self._opening + self.tokenizer.decode(completion.tokens)

    def _fill(self, **values: str) -> Tokens:
        values[_SYSTEM[1:-1]] = self._system
        pieces = [values[piece] if place % 2 else piece for place, piece in enumerate(self._pieces)]
        size = 8 * self._limit  # characters. A prompt far over the limit is only measured, so its start will do.
        while True:  # a chat template brings its own BOS
            tokens = self.tokenizer.encode([piece[:size] for piece in pieces], add_bos=not self._chat)
            if size >= max(map(len, pieces)) or len(tokens) > 2 * self._limit:
                return tokens
            size *= 4

    def ask_to_solve(self, question: str) -> Tokens:
        return self._fill(problem=question)

    def ask_to_verify(self, question: str, solution: str) -> Tokens:
        return self._fill(problem=question, **_as_shown(solution, self._style))

    def as_response(self, text: str) -> Tokens:
        """The tokens that the model would have sampled for this text."""
        return self.tokenizer.encode(["", text.removeprefix(self._opening)])

    def ask_to_score(self, question: str, solution: str) -> Tokens:
        count = len(solution_steps(solution, self._style))
        return self._fill(problem=question, solution=_without_thinking(solution, self._style), step_count=str(count))

    def ask_to_score_steps(self, question: str, solution: str, separator: str) -> list[Tokens]:
        """The prompt, and then each step with its separator. They are encoded apart, as TRL trains a PRM."""
        steps = step_texts(solution, self._style)
        ending = self.tokenizer.encode([separator])
        prompt = self._fill(problem=question, solution="", step_count=str(len(steps)))
        return [prompt, *(np.append(self.tokenizer.encode(["", step]), ending) for step in steps)]

    def read_solution(self, completion: Completion, cut: str | None = None) -> Solution:
        """`cut` is its text, as the user's function has cut it."""
        text = self.read(completion) if cut is None else cut
        opened = len(self._opening)
        ends = [max(0, step.end - opened) for step in solution_steps(text, self._style)]
        step_ends = self.tokenizer.locate(completion.tokens, text[opened:], ends)
        return Solution(completion, text, step_ends, solution_format(text, self._style))

    def stop_to_continue_to(self, request: Request, completion: Completion) -> str:
        """Return the next stop text for a verification that was stopped before it had judged its steps, or else ""."""
        if len(completion.tokens) == request.max_tokens or completion.tokens[-1] in self.tokenizer.stop_ids:
            return ""
        text = self.read(completion)
        start = thinking_end(text)
        if any(blocks(text, "step_verification", start)):
            return ""
        return STEP_JUDGEMENTS_END if any(blocks(text, "final_verification", start)) else VERIFICATION_END

    def read_verification(self, completion: Completion, solution: Solution) -> Verification:
        text = self.read(completion)
        return Verification(completion, text, read_verdict(text, len(solution.step_ends), solution.format_score))
