"""Builds each role's prompts from its template, and parses its completions."""

import re
from datetime import date

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from tango_fast.config.hooks import Hook
from tango_fast.config.schema import Config, Role, StepStyle
from tango_fast.errors import InputError, first_line
from tango_fast.records import Completion, ParsedSolution, Problem, Request, Solution, Tokens, Verification
from tango_fast.text.parsing import (
    STEP_JUDGEMENTS_END,
    THINKING_OPENS,
    VERIFICATION_END,
    find_blocks,
    parse_solution,
    read_verdict,
    solution_format,
    solution_start,
    strip_run_on,
    thinking_end,
)
from tango_fast.text.template import ROW_PREFIX, SLOT, DataSlots, load_template, template_role
from tango_fast.text.tokenizer import Tokenizer

# This macro replaces transformers' strftime_now, which reads the clock. It marks where the run's date goes.
_DATE = "{% macro strftime_now(format) %}\ue000{{ format }}\ue001{% endmacro %}"
_OPENS_THINKING = re.compile(rf"(?:{THINKING_OPENS})(?:<\|message\|>)?\Z")  # This matches at the prompt's end.
_SYSTEM_SLOT = "{\0system}"  # No template file can hold this slot by chance.


def render_prompt(config: Config, role: Role, problem: Problem) -> str:
    """Return a role's prompt as text, without a chat format, for a remote model that tokenizes it itself."""
    style = config.generator.step_style
    values = _problem_slots(problem) | _verifier_slots(parse_solution(problem.solution, style), style)
    return SLOT.sub(lambda slot: values[slot[1]], load_template(config, role))


def _problem_slots(problem: Problem) -> dict[str, str]:
    """Return the values of the template slots that come from a data row."""
    cells = {ROW_PREFIX + column: cell for column, cell in problem.cells.items()}
    return {"problem": problem.question, "gold_answer": problem.answer, **cells}


def _verifier_slots(solution: ParsedSolution, style: StepStyle) -> dict[str, str]:
    """Return the values of the template slots that show a solution to the verifier."""
    if style != "tags":  # Tag the steps, so that the verifier sees where they were split.
        shown = "\n".join(f"<step>{step.body}</step>" for step in solution.steps)
    else:
        shown = _strip_thinking(solution.text, style)
    numbered = "\n".join(f"Step {number}: {step}" for number, step in enumerate(solution.step_texts, 1))
    return {"solution": shown, "numbered_steps": numbered, "step_count": str(len(solution.steps))}


def _strip_thinking(solution: str, style: StepStyle) -> str:
    """Return the part of a solution that is judged, without its thinking or any run-on after its answer."""
    solution = strip_run_on(solution)
    start = solution_start(solution, style)
    return solution[start:].lstrip() if start else solution


def _apply_chat_template(
    config: Config, role: Role, tokenizer: PreTrainedTokenizerFast, text: str, is_reward_model: bool
) -> str:
    """Wrap a template in the model's chat format. A reward model gets the solution as the assistant's message.

    The slots are filled afterwards, so no question, solution or system prompt ever passes through Jinja.
    """
    settings = config.roles[role]
    if not tokenizer.chat_template:
        raise InputError(f"{role}.chat = true, but {settings.model} has no chat template: set it to false")
    messages = [{"role": "system", "content": _SYSTEM_SLOT}] if settings.system_prompt else []
    messages.append({"role": "user", "content": text.rstrip() if is_reward_model else text})
    if is_reward_model:
        messages.append({"role": "assistant", "content": "{solution}"})
    day = date.fromisoformat(config.run.date) if config.run.date else date.today()
    options = settings.chat_arguments | {"tokenize": False, "add_generation_prompt": not is_reward_model}
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=_DATE + tokenizer.get_chat_template(), **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(
            f"the {role}'s chat template failed ({first_line(error)}): check system_prompt and chat_arguments"
        ) from None
    if settings.system_prompt and _SYSTEM_SLOT not in text:
        raise InputError(f"the {role}'s chat template drops system messages: put {role}.system_prompt in its template")
    return re.sub("\ue000(.*?)\ue001", lambda match: day.strftime(match[1]), text)


class Prompter:
    """Builds one role's prompts as tokens, and parses that role's completions.

    `rendered` is the role's template in its chat format, if it uses one, with the slots still unfilled.
    """

    def __init__(
        self, config: Config, role: Role, tokenizer: PreTrainedTokenizerFast, stop_ids: tuple[int, ...]
    ) -> None:
        settings = config.roles[role]
        self.tokenizer = Tokenizer(tokenizer, stop_ids)
        self._style = config.generator.step_style
        self._head = config.head_of(role)
        self._chat = settings.chat
        self._max_length = settings.max_length
        text = load_template(config, role)
        is_reward_model = self._head in ("score", "step")
        if is_reward_model and "{numbered_steps}" in text:
            raise InputError("a reward model's verifier.template ends with {solution}: remove {numbered_steps}")
        if is_reward_model:  # The score is read at the solution's last token, so nothing may follow it.
            text, _, ending = text.rpartition("{solution}")
            dropped = DataSlots.of(role, ending).describe()
            if dropped:
                raise InputError(f"a reward model's verifier.template ends with {{solution}}: move {dropped} before it")
        self.data_slots = DataSlots.of(template_role(config, role), text)
        self._step_separator = config.verifier.step_separator
        if settings.chat:
            text = _apply_chat_template(config, role, tokenizer, text, is_reward_model)
        elif is_reward_model:
            text += "{solution}"
        self.rendered = text
        if self._head == "step":  # `build_step_score_prompt` appends the steps.
            text = text[: text.rindex("{solution}")]
        self._system = settings.system_prompt
        self._pieces = SLOT.split(text)  # Fixed text alternates with the names of slots.
        opening = _OPENS_THINKING.search(text.rstrip())
        self._thinking_prefix = opening[0] if opening else ""

    def read(self, completion: Completion) -> str:
        """Return a completion's text. If the prompt ends in a tag that opens the thinking, that tag is prepended."""
        return self._thinking_prefix + self.tokenizer.decode(completion.tokens)

    def describe_tokens(self, completion: Completion, hook: Hook) -> dict[str, object]:
        """Return the `logprobs` and `tokens` that the hook's function names, for each token of a completion's text."""
        tokens = self.tokenizer.without_stop(completion.tokens)
        values: dict[str, object] = {}
        if hook.takes("logprobs"):
            values["logprobs"] = completion.logprobs[: len(tokens)].tolist()
        if hook.takes("tokens"):
            pieces = self.tokenizer.decode_each(tokens)
            values["tokens"] = [self._thinking_prefix + piece for piece in pieces[:1]] + pieces[1:]
        return values

    def shows_answer(self, problem: Problem) -> bool:
        """Return whether the verifier's prompt for this problem holds its reference answer."""
        return self.data_slots.gold_answer or problem.shows_answer

    def _tokenize(self, problem: Problem, **values: str) -> Tokens:
        """Fill the template's slots and return the tokens.

        A prompt far over `max_length` is needed only for its length, so only its start is encoded.
        """
        values |= _problem_slots(problem) | {_SYSTEM_SLOT[1:-1]: self._system}
        pieces = [values[piece] if index % 2 else piece for index, piece in enumerate(self._pieces)]
        size = 8 * self._max_length  # Each piece is truncated to this many characters.
        while True:
            # A chat template adds its own BOS token.
            tokens = self.tokenizer.encode([piece[:size] for piece in pieces], add_bos=not self._chat)
            if size >= max(map(len, pieces)) or len(tokens) > 2 * self._max_length:
                return tokens
            size *= 4

    def build_solve_prompt(self, problem: Problem) -> Tokens:
        """Return the tokens of the prompt that asks for a solution to a question."""
        return self._tokenize(problem)

    def build_verify_prompt(self, problem: Problem, solution: ParsedSolution) -> Tokens:
        """Return the tokens of the prompt that asks for a verification of a solution."""
        return self._tokenize(problem, **_verifier_slots(solution, self._style))

    def build_prompt(self, problem: Problem, solution: ParsedSolution | None = None) -> Tokens:
        """Return this role's prompt: to solve the problem, or to judge a solution, by default the one in its row."""
        if self.data_slots.role == "generator":
            return self.build_solve_prompt(problem)
        solution = solution or parse_solution(problem.solution, self._style)
        if self._head == "step":
            return np.concatenate(self.build_step_score_prompt(problem, solution))
        return (self.build_score_prompt if self._head == "score" else self.build_verify_prompt)(problem, solution)

    def show_prompt(self, problem: Problem, solution: ParsedSolution | None = None) -> str:
        """Return the prompt of `build_prompt` as text, with its special tokens spelt out."""
        return self.tokenizer.decode_all(self.build_prompt(problem, solution).tolist())

    def encode_response(self, text: str) -> Tokens:
        """Return the tokens that the model would have sampled to produce this response."""
        return self.tokenizer.encode(["", text.removeprefix(self._thinking_prefix)])

    def build_score_prompt(self, problem: Problem, solution: ParsedSolution) -> Tokens:
        """Return the tokens that an outcome reward model scores: the prompt, which ends with the solution."""
        shown = _strip_thinking(solution.text, self._style)
        return self._tokenize(problem, solution=shown, step_count=str(len(solution.steps)))

    def build_step_score_prompt(self, problem: Problem, solution: ParsedSolution) -> list[Tokens]:
        """Return the tokens that a process reward model scores: the prompt, then each step with its separator.

        The parts are encoded separately, as they are when TRL trains a PRM.
        """
        steps = solution.step_texts
        ending = self.tokenizer.encode([self._step_separator])
        prompt = self._tokenize(problem, solution="", step_count=str(len(steps)))
        return [prompt, *(np.append(self.tokenizer.encode(["", step]), ending) for step in steps)]

    def read_solution(self, completion: Completion, parsed: ParsedSolution) -> Solution:
        """Return a completion and its parsed text as a solution, with each step's last token and the format score."""
        prefix_length = len(self._thinking_prefix)
        ends = [max(0, step.end - prefix_length) for step in parsed.steps]
        step_ends = self.tokenizer.locate(completion.tokens, parsed.text[prefix_length:], ends)
        return Solution(completion, parsed, step_ends, solution_format(parsed, self._style))

    def continue_verification(self, request: Request, so_far: Completion, number: int) -> Request | None:
        """Return the request for the rest of a verification that met its stop text before it had judged its steps.

        Return None if the verification is done. `number` counts this verification's continuations, from 1.
        """
        if len(so_far.tokens) == request.max_tokens or so_far.tokens[-1] in self.tokenizer.stop_ids:
            return None
        text = self.read(so_far)
        start = thinking_end(text)
        if any(find_blocks(text, "step_verification", start)):
            return None
        stop = STEP_JUDGEMENTS_END if any(find_blocks(text, "final_verification", start)) else VERIFICATION_END
        return request.continuation(so_far, number, stop)

    def read_verification(self, completion: Completion, solution: Solution) -> Verification:
        """Parse a completion into a verification of the solution, with its verdict."""
        text = self.read(completion)
        return Verification(completion, text, read_verdict(text, len(solution.step_ends), solution.format_score))
