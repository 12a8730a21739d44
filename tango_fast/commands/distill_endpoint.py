"""Asks an OpenAI-compatible server for `distill`, waiting out rate limits and dropping parameters that it refuses."""

import base64
import json
import math
import os
import random
import re
import time
from collections.abc import Collection
from contextlib import suppress
from email.utils import parsedate_to_datetime
from threading import Event, Lock
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit

import openai

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config.schema import Config
from tango_fast.errors import RunError, warn
from tango_fast.records import Problem
from tango_fast.runtime import signals
from tango_fast.text.parsing import THINK
from tango_fast.text.prompts import render_prompt

_FINISHED = {"stop", "eos", "eos_token", "end_turn", "stop_sequence"}  # as various servers say it
_BUSY = {429, 503, 529}
_NEVER_THE_ROWS = {0, 401, 402, 404, 502, *_BUSY}
# The parameters that a request can do without, the least important first, each with the words that refuse it.
# `max_tokens` is renamed instead. Errors about a long prompt name it too, so its name alone is not enough.
_OPTIONAL = {
    "max_tokens": r"(?=.*max_tokens).*(unsupported|not supported)",
    "seed": r"\bseed\b",
    "top_p": r"\btop.?p\b",
    "temperature": r"\btemperature\b",
    "extra_body": r"\bchat_template_kwargs\b",
}
_WARNING_SECONDS = 60  # between two warnings about waiting
_LONGEST_REASON = 1000  # characters


class Reply(NamedTuple):
    text: str = ""
    truncated: bool = False  # it did not come to its end, whatever the cause
    fault: str = ""  # that cause, where an endpoint gave it
    reasoning: str = ""  # an endpoint's, where the text has a think block already
    refused: int = 0  # the status of an error that the endpoint gave in place of an answer; 500 for a time-out


class _Failure(NamedTuple):
    status: int  # 0 where the server could not be reached
    reason: str  # It may quote a secret.
    transient: bool = False
    retry_after: float | None = None  # seconds, where the server says when to come back


class Endpoint:
    """Send requests from several threads. The client's own retries are off, since nothing interrupts their waits."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.roles[config.distill.role]
        address, _, query = config.distill.endpoint.partition("?")
        self.client = openai.OpenAI(
            base_url=address.rstrip("/").removesuffix("/chat/completions"),
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            api_key=os.environ.get("OPENAI_API_KEY") or "none",  # the client wants one, though a local server may not
            max_retries=0,
            timeout=config.run.timeout,
        )
        self.stop = Event()
        self._lock = Lock()
        self._dropped: dict[str, str] = {}  # the parameters that the server refuses, with its reasons
        self._in_flight: set[int] = set()
        self._answered = 0
        self._warned_at = -math.inf

    def complete(self, index: int, problem: Problem) -> Reply:
        """Return the row's answer or its refusal. Raise a RunError for a failure that is not the row's own.

        A parameter that an error names is only a suspect. It is dropped for all rows once this row is answered without
        it, and parameters with which any row was answered are not suspected again.
        """
        suspects: dict[str, str] = {}
        failures = 0
        while not self._stopping():
            answered = self._answered
            dropped = dict(self._dropped) if answered else suspects
            arguments = self._arguments(index, problem, dropped)
            result = self._send(index, arguments, dropped)
            if isinstance(result, Reply):
                return result
            named = [name for name, words in _OPTIONAL.items() if re.search(f"(?i){words}", result.reason)]
            suspect = next((name for name in named if arguments.get(name) is not None), None)
            if suspect and not answered and result.status not in _NEVER_THE_ROWS:
                suspects[suspect] = result.reason
                continue
            busy = result.transient and result.status in _BUSY
            failures += result.status != 429 or result.retry_after is None
            if busy and failures > self._config.distill.retries:  # A slow answer may yet show that others get through.
                while self._in_flight and self._answered == answered and not self._stopping():
                    self.stop.wait(0.05)
            exhausted = failures > self._config.distill.retries and not (busy and self._answered > answered)
            if exhausted or not result.transient:
                return self._refusal(index, result)
            self._wait(result, failures)
            if busy and self._answered > answered:
                failures = 0
        raise signals.Interrupted

    def _send(self, index: int, arguments: dict[str, Any], dropped: dict[str, str]) -> Reply | _Failure:
        self._in_flight.add(index)
        try:
            response = self.client.chat.completions.with_raw_response.create(**arguments)
            try:
                (choice,) = response.parse().choices
                reply = _read(choice)
            except (AttributeError, TypeError, ValueError):  # A gateway may send its error with the status 200.
                code = re.search(r'"code":\s*([45]\d\d)\b', response.text)
                return _failure(int(code[1]), response) if code else _failure(500, response)._replace(transient=False)
            self._note_answer(dropped)
            return reply._replace(fault=self._shown(reply.fault))
        except openai.APIStatusError as error:
            return _failure(error.status_code, error.response)
        except openai.APIConnectionError as error:
            status = 500 if isinstance(error, openai.APITimeoutError) else 0
            return _Failure(status, f"{error} {error.__cause__ or ''}".strip(), transient=True)
        finally:
            self._in_flight.remove(index)

    def _note_answer(self, dropped: dict[str, str]) -> None:
        with self._lock:
            for name in sorted(dropped.keys() - self._dropped.keys() - {"max_tokens"}):
                warn("the teacher refuses %s (%s), so it is asked without it", name, self._shown(dropped[name]))
            self._dropped = self._dropped | dropped
            self._answered += 1

    def _refusal(self, index: int, failure: _Failure) -> Reply:
        cause = self._shown(failure.reason)
        if failure.status in (402, 429):
            raise unanswered(self._config, f"row {index + 1}", cause, "raise its quota or wait for it to return")
        if failure.status in _NEVER_THE_ROWS:
            raise unanswered(self._config, f"row {index + 1}", cause)
        return Reply(truncated=True, fault=f"refused: {cause}", refused=failure.status)

    def _wait(self, failure: _Failure, failures: int) -> None:
        """Sleep before a retry. By default the waits for a busy server add up to a minute, the usual quota window."""
        backoff = 2 ** min(failures, 6) / (2 if failure.status in _BUSY else 4) * random.uniform(1, 1.25)
        seconds = backoff if failure.retry_after is None else max(0.05, failure.retry_after)
        now = time.monotonic()
        with self._lock:
            if now - self._warned_at > _WARNING_SECONDS:
                self._warned_at = now
                warn("the teacher did not answer (%s): asking again in %.1f s", self._shown(failure.reason), seconds)
        while time.monotonic() < now + seconds and not self._stopping():
            self.stop.wait(0.05)

    def _stopping(self) -> bool:
        return self.stop.is_set() or bool(signals.stop_signal())

    def _arguments(self, index: int, problem: Problem, unsupported: Collection[str]) -> dict[str, Any]:
        """Return the request for a row. OpenAI's reasoning models have another name for `max_tokens`."""
        settings = self._settings
        prompt = render_prompt(self._config, self._config.distill.role, problem)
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

    def _shown(self, text: str) -> str:
        """Return a server's text as it may be shown and stored: plain, short, and without the secrets it may repeat."""
        address = urlsplit(self._config.distill.endpoint)
        login = unquote(address.netloc.rpartition("@")[0])
        secrets = {os.environ.get("OPENAI_API_KEY", ""), address.password or address.username or ""}
        secrets |= {base64.b64encode(login.encode()).decode(), *(value for _, value in parse_qsl(address.query))}
        spellings = {spell(secret) for secret in secrets if secret for spell in (str, unquote, quote_plus)}
        for secret in sorted(spellings, key=len, reverse=True):
            edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""  # `?v=1` must not hide the 1 in 8192.
            text = re.sub(edge + re.escape(secret) + edge, "***", text)
        return "".join(filter(str.isprintable, text))[:_LONGEST_REASON]


def _failure(status: int, response: Any) -> _Failure:
    """Classify an error reply. Not every 429 is a rate limit, so the body is read as well."""
    body = response.text
    with suppress(ValueError):
        body = json.loads(body)
    reason = f"status {status}: {_reason(body)}"
    if status == 429 and "request too large" in reason.lower():  # The row alone exceeds the tokens of a minute.
        return _Failure(413, reason)
    spent = re.search("insufficient_quota|PerDay", reason)  # Gemini names a delay of seconds even for a day's quota.
    return _Failure(status, reason, (status in (408, 409, 429) or status >= 500) and not spent, _retry_after(response))


def _reason(body: object) -> str:
    """Return all the texts in an error's body on one line, since every server has its own layout."""
    if isinstance(body, dict | list):
        parts = map(_reason, body.values() if isinstance(body, dict) else body)
        return "; ".join(dict.fromkeys(filter(None, parts)))
    return " ".join(body.split()) if isinstance(body, str) else ""


def _retry_after(response: Any) -> float | None:
    """Return the seconds that the server asks us to wait, in a header or else in its body."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return unit * float(response.headers.get(header, ""))
    with suppress(ValueError):
        return float(parsedate_to_datetime(response.headers.get("retry-after", "")).timestamp() - time.time())
    said = re.search(r"(?i)(?:try again in|retry in|retry after|retryDelay)\W+(\d+\.?\d*) ?(ms|s)", response.text)
    return float(said[1]) / (1000 if said[2] == "ms" else 1) if said else None


def unanswered(
    config: Config, rows: str, cause: str, remedy: str = "check it, the model's name, its lengths and OPENAI_API_KEY"
) -> RunError:
    endpoint = config.without_secrets().distill.endpoint
    return RunError(f"{endpoint} did not answer {rows} ({cause}): {remedy}, and run the same command to go on")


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
    why = _reason([getattr(choice, "error", None), getattr(message, "refusal", None)])
    fault += f": {why}" if fault and why else ""
    if reasoning.strip() and THINK not in text and "</think>" not in text:
        rest = f"\n</think>\n{text.lstrip()}" if text.strip() else ""
        return Reply(f"{THINK}\n{reasoning.strip()}{rest}", bool(fault), fault)
    return Reply(text, bool(fault), fault, reasoning.strip())
