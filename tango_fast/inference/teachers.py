"""Who answers for `distill`: a model on this machine's engines, or an OpenAI-compatible server."""

import base64
import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config import Config
from tango_fast.errors import RunError, first_line, warn
from tango_fast.evaluation.client import request
from tango_fast.inference.service import InferenceService
from tango_fast.records import Completion, Problem
from tango_fast.runtime import signals
from tango_fast.text.parsing import THINK
from tango_fast.text.prompts import prompt_text

_AHEAD = 4  # loads of requests in flight, so that one long answer leaves no engine idle
_FINISHED = {"stop", "eos", "eos_token", "end_turn", "stop_sequence"}  # as various servers say it
_NEVER_THE_ROWS = {401, 402, 404, 429, 502, 503}
_UNSUPPORTED = ("unsupported_parameter", "unsupported_value")


class Reply(NamedTuple):
    text: str = ""
    truncated: bool = False  # it did not come to its end, whatever the cause
    fault: str = ""  # that cause, where an endpoint gave it
    reasoning: str = ""  # an endpoint's, where the text has a think block already
    refused: int = 0  # the status of an error that the endpoint gave in place of an answer; 500 for a time-out


class Teacher(NamedTuple):
    ask: Callable[[int, Problem], Future[Reply]]  # of a row's number and its problem
    window: int  # how many may be asked at once
    costs_money: bool = False  # so what has been asked is waited for, even by a run that is stopping


@contextmanager
def local_teacher(config: Config, service: InferenceService, live_requests: int) -> Iterator[Teacher]:
    role = config.distill.role
    with service.started() as (client, pool):
        prompter = client.prompters[role]

        def ask(index: int, problem: Problem) -> Future[Reply]:
            solving = role == "generator"
            prompt = (
                prompter.ask_to_solve(problem.question)
                if solving
                else prompter.ask_to_verify(problem.question, problem.solution)
            )
            asked = request(config, role, prompt, index)
            reply = Future[Reply]()

            def read(sampled: Future[Completion]) -> None:
                if sampled.exception():
                    reply.set_exception(sampled.exception())
                else:
                    reply.set_result(Reply(prompter.read(sampled.result()), sampled.result().truncated))

            if asked:
                pool.submit(role, replace(asked, stop="")).add_done_callback(read)
            else:
                reply.set_result(Reply(truncated=True))
            return reply

        yield Teacher(ask, _AHEAD * live_requests * len(pool.engines[role]))


@contextmanager
def remote_teacher(config: Config) -> Iterator[Teacher]:
    endpoint = _Endpoint(config)
    with endpoint.client, ThreadPoolExecutor(config.distill.concurrency) as threads:
        yield Teacher(
            lambda index, problem: threads.submit(endpoint.complete, index, problem),
            config.distill.concurrency,
            costs_money=True,
        )


class _Stopping(BaseException):
    """No Exception, which the client would retry."""


def _send_nothing_once_stopped(_: object) -> None:
    if signals.requested():
        raise _Stopping


class _Endpoint:
    """The client retries lost connections, rate limits and server errors, waiting longer each time."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.roles[config.distill.role]
        self.client = openai.OpenAI(
            base_url=config.distill.endpoint,
            api_key=os.environ.get("OPENAI_API_KEY") or "none",  # the client wants one, though a local server may not
            max_retries=config.distill.retries,
            timeout=config.run.timeout,
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [_send_nothing_once_stopped]}),
        )
        self._unsupported: set[str] = set()

    def complete(self, index: int, problem: Problem) -> Reply:
        unsupported = set(self._unsupported)
        try:
            (choice,) = self.client.chat.completions.create(**self._arguments(index, problem, unsupported)).choices
            return _read(choice)
        except (openai.OpenAIError, AttributeError, TypeError, ValueError) as error:
            parameter = getattr(error, "param", None)
            if (
                parameter in {"max_tokens", "temperature", "top_p", "seed"} - unsupported
                and getattr(error, "code", "") in _UNSUPPORTED
            ):
                if parameter not in (*self._unsupported, "max_tokens"):
                    warn("the teacher takes no %s, so it is asked without", parameter)
                self._unsupported.add(parameter)
                return self.complete(index, problem)
            cause = self._without_secrets(first_line(error))
            status = getattr(error, "status_code", 500)
            if status in _NEVER_THE_ROWS or type(error) is openai.APIConnectionError:
                raise unanswered(self._config, f"row {index + 1}", cause) from None
            return Reply(truncated=True, fault=f"refused: {cause}", refused=status)

    def _arguments(self, index: int, problem: Problem, unsupported: Collection[str]) -> dict[str, Any]:
        """OpenAI's reasoning models have another name for the length, and their own sampling."""
        settings = self._settings
        prompt = prompt_text(self._config, self._config.distill.role, problem.question, problem.solution)
        system = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
        arguments = {
            "model": settings.model,
            "messages": [*system, {"role": "user", "content": prompt}],
            "max_completion_tokens" if "max_tokens" in unsupported else "max_tokens": settings.max_response_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": derive_seed(self._config.run.seed, index) % 2**31,
            "extra_body": {"chat_template_kwargs": settings.chat_arguments} if settings.chat_arguments else None,
        }
        return {name: value for name, value in arguments.items() if name not in unsupported}

    def _without_secrets(self, text: str) -> str:
        """A server's error may repeat them."""
        address = urlsplit(self._config.distill.endpoint)
        login = unquote(address.netloc.rpartition("@")[0])
        secrets = [
            os.environ.get("OPENAI_API_KEY"),
            address.password,
            unquote(address.password or "") or address.username,
        ]
        secrets += [base64.b64encode(login.encode()).decode(), *(value for _, value in parse_qsl(address.query))]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
        return text


def unanswered(config: Config, rows: str, cause: str) -> RunError:
    return RunError(
        f"{config.without_secrets().distill.endpoint} did not answer {rows} ({cause}): check it, the model's name, its "
        "lengths and OPENAI_API_KEY, and run the same command to go on"
    )


def _read(choice: Any) -> Reply:
    """Servers take the thinking out of the text. It is put back, as a local teacher would have written it."""
    message = choice.message
    text = getattr(message, "content", None) or ""
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""
    fault = ""
    if str(choice.finish_reason).lower() not in _FINISHED:
        fault = f"finish_reason: {choice.finish_reason}"
    elif not text.strip() or getattr(message, "refusal", None):
        fault = "no answer"
    if reasoning.strip() and THINK not in text and "</think>" not in text:
        rest = f"\n</think>\n{text.lstrip()}" if text.strip() else ""
        return Reply(f"{THINK}\n{reasoning.strip()}{rest}", bool(fault), fault)
    return Reply(text, bool(fault), fault, reasoning.strip())
