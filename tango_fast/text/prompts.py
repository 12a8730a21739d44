"""Templates: what each role is asked, and how its tokens are read back."""

import re
from pathlib import Path
from typing import Any

from tango_fast.config import BUILTIN, Config, Role, StepStyle
from tango_fast.errors import InputError
from tango_fast.records import Completion, Solution, Tokens, Verification
from tango_fast.runtime.files import open_text
from tango_fast.text.parsing import blocks, read_verdict, solution_format, solution_steps
from tango_fast.text.tokenizer import Tokenizer

_SLOT = re.compile(r"\{(problem|solution|step_count)\}")


def read_template(role: Role, source: str, style: StepStyle) -> str:
    """A template's text. Only the three slots are special; all other braces are text."""
    source = source or BUILTIN + ("math" if role == "verifier" or style == "tags" else "paragraphs")
    builtin = Path(__file__).with_name("templates") / f"{source.removeprefix(BUILTIN)}-{role}.txt"
    with open_text(builtin if source.startswith(BUILTIN) else Path(source)) as file:
        text = file.read()
    slots = set(_SLOT.findall(text))
    if missing := ({"problem"} if role == "generator" else {"problem", "solution"}) - slots:
        raise InputError(f"{role}.template = {source!r} has no {{{min(missing)}}}: add it after the fixed text")
    if role == "generator" and (extra := slots - {"problem"}):
        raise InputError(f"generator.template = {source!r} has {{{min(extra)}}}: only {{problem}} can be filled")
    return text


def template_of(config: Config, role: Role) -> str:
    """PRIME reads the generator's prompts, and an ORM by default the bare problem and solution."""
    kind, source = config.reward_model if role == "verifier" else "", config.roles[role].template
    source = source or (BUILTIN + "outcome" if kind == "orm" else "")
    return read_template("generator" if kind == "prime" else role, source, config.generator.step_style)


class Prompter:
    """One role's template and tokenizer."""

    def __init__(self, config: Config, role: Role, tokenizer: Any, stop_ids: tuple[int, ...]) -> None:
        settings = config.roles[role]
        self.tokenizer = Tokenizer(tokenizer, stop_ids)
        self._style, self._chat = config.generator.step_style, settings.chat
        text, scores = template_of(config, role), role == "verifier" and config.reward_model == "orm"
        if scores:  # it is read at the solution's last token, so nothing follows that
            text = text[: text.rindex("{solution}")]
        if settings.chat:
            if not tokenizer.chat_template:
                raise InputError(f"{role}.chat = true, but {settings.model} has no chat template: set it to false")
            # The slots are filled afterwards, so no question or solution ever passes through Jinja.
            messages = [{"role": "user", "content": text.rstrip() if scores else text}]
            messages += [{"role": "assistant", "content": "{solution}"}] if scores else []
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=not scores)
        elif scores:
            text += "{solution}"
        self._pieces = _SLOT.split(text)  # fixed text and slot names, in turn

    def _fill(self, **values: str) -> Tokens:
        pieces = [values[piece] if place % 2 else piece for place, piece in enumerate(self._pieces)]
        return self.tokenizer.encode(pieces, add_bos=not self._chat)  # a chat template brings its own

    def ask_to_solve(self, question: str) -> Tokens:
        return self._fill(problem=question)

    def ask_to_verify(self, question: str, solution: str) -> Tokens:
        steps = solution_steps(solution, self._style)
        if self._style == "paragraphs":  # show the verifier where we cut
            solution = "\n".join(f"<step>{step.body}</step>" for step in steps)
        return self._fill(problem=question, solution=solution, step_count=str(len(steps)))

    def ask_to_score(self, question: str, solution: str) -> Tokens:
        return self._fill(
            problem=question, solution=solution, step_count=str(len(solution_steps(solution, self._style)))
        )

    def read_solution(self, completion: Completion) -> Solution:
        text = self.tokenizer.decode(completion.tokens)
        ends = [step.end for step in solution_steps(text, self._style)]
        step_ends = self.tokenizer.locate(completion.tokens, text, ends)
        return Solution(completion, text, step_ends, solution_format(text, self._style))

    def cut_too_soon(self, completion: Completion) -> bool:
        """Whether a verification was stopped at its final judgement with its steps still to be judged."""
        ended = completion.truncated or completion.tokens[-1] in self.tokenizer.stop_ids
        return not ended and not any(blocks(self.tokenizer.decode(completion.tokens), "step_verification"))

    def read_verification(self, completion: Completion, solution: Solution) -> Verification:
        text = self.tokenizer.decode(completion.tokens)
        return Verification(completion, text, read_verdict(text, len(solution.step_ends), solution.format_score))
