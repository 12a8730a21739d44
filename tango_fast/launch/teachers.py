"""Who answers for `distill`: a model on this machine's engines, or any OpenAI-compatible endpoint."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config import Config
from tango_fast.errors import RunError, first_line
from tango_fast.evaluation.best_of_n import Written, request
from tango_fast.launch.inference import InferenceService
from tango_fast.text.prompts import prompt_text

_AHEAD = 4  # loads of requests in flight, so that one long answer leaves no engine idle


class Teacher(NamedTuple):
    ask: Callable[[int, str, str], Callable[[], Written]]  # (row, question, any solution) -> waits for the answer
    window: int  # how many may be asked at once


@contextmanager
def local_teacher(config: Config, service: InferenceService) -> Iterator[Teacher]:
    role = config.distill.role
    with service.started() as (best_of_n, pool):
        prompter = best_of_n.prompters[role]

        def ask(index: int, question: str, solution: str) -> Callable[[], Written]:
            prompt = (
                prompter.ask_to_solve(question) if role == "generator" else prompter.ask_to_verify(question, solution)
            )
            if not (asked := request(config, role, prompt, index)):
                return lambda: Written(truncated=True, too_long=True)
            future = pool.submit(role, replace(asked, stop=""))
            return lambda: Written(prompter.read(future.result()), future.result().truncated)

        yield Teacher(ask, _AHEAD * best_of_n.config.engine.max_sequences * len(pool.engines[role]))


@contextmanager
def remote_teacher(config: Config) -> Iterator[Teacher]:
    """The client retries lost connections, rate limits and server errors, waiting longer each time."""
    import openai

    distill, settings = config.distill, config.roles[config.distill.role]
    key = os.environ.get("OPENAI_API_KEY") or "none"  # the client wants one, though a local server may not
    client = openai.OpenAI(
        base_url=distill.endpoint, api_key=key, max_retries=distill.retries, timeout=config.run.timeout
    )
    system = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []

    def complete(index: int, question: str, solution: str) -> Written:
        messages: Any = [*system, {"role": "user", "content": prompt_text(config, distill.role, question, solution)}]
        try:
            (choice,) = client.chat.completions.create(
                model=settings.model,
                messages=messages,
                max_tokens=settings.max_response_tokens,
                temperature=settings.temperature,
                top_p=settings.top_p,
                seed=derive_seed(config.run.seed, index) % 2**31,
                extra_body={"chat_template_kwargs": settings.chat_arguments} if settings.chat_arguments else None,
            ).choices
            return Written(choice.message.content or "", choice.finish_reason == "length")
        except (openai.OpenAIError, AttributeError, TypeError, ValueError) as error:
            if isinstance(error, openai.BadRequestError) and "context length" in str(error):
                return Written(truncated=True, too_long=True)
            raise RunError(
                f"{distill.endpoint} did not answer row {index + 1} ({first_line(error)}): check it, the model's name "
                "and OPENAI_API_KEY, and run the same command to go on"
            ) from None

    threads = ThreadPoolExecutor(distill.concurrency)
    try:
        yield Teacher(lambda *case: threads.submit(complete, *case).result, _AHEAD * distill.concurrency)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
