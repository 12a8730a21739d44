"""The OpenAI-compatible client of `distill`. It waits out rate limits, and drops parameters that a server refuses."""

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

_COMPLETE_FINISH_REASONS = {"stop", "eos", "eos_token", "end_turn", "stop_sequence"}  # Servers differ in their terms.
_BUSY_STATUSES = {429, 503, 529}
_FATAL_STATUSES = {0, 401, 402, 404, 502, *_BUSY_STATUSES}  # No row's content causes these, so no row is skipped.
# A request can do without these parameters, the least important first. Each has a pattern for the error that refuses
# it. `max_tokens` is renamed instead of dropped. Errors about a long prompt name it too, so its name is not enough.
_OPTIONAL_PARAMETERS = {
    "max_tokens": r"(?=.*max_tokens).*(unsupported|not supported)",
    "seed": r"\bseed\b",
    "top_p": r"\btop.?p\b",
    "temperature": r"\btemperature\b",
    "extra_body": r"\bchat_template_kwargs\b",
}
_SECONDS_BETWEEN_WARNINGS = 60
_MAX_REASON_CHARACTERS = 1000


class Reply(NamedTuple):
    """A teacher's reply to one problem. The journal stores its fields under these names.

    Attributes:
        text: The solution or the verification.
        truncated: Whether the text is incomplete, for any reason.
        fault: The reason why it is incomplete, if an endpoint gave one.
        reasoning: The reasoning that an endpoint returned separately, if the text already has a think block.
        refused: The HTTP status of an error that the endpoint gave in place of an answer. A timeout counts as 500.
        prompt_tokens: The number of tokens that the teacher read, or None if that is unknown.
        response_tokens: The number of tokens that it wrote. This is known exactly if `prompt_tokens` is.
    """

    text: str = ""
    truncated: bool = False
    fault: str = ""
    reasoning: str = ""
    refused: int = 0
    prompt_tokens: int | None = None
    response_tokens: int | None = None


class _Failure(NamedTuple):
    """The outcome of one failed request."""

    status: int  # This is the HTTP status, or 0 if the server could not be reached.
    reason: str  # This may quote a secret, so it must be redacted before it is shown.
    transient: bool = False
    retry_after: float | None = None  # The server asks us to wait for this many seconds.


class Endpoint:
    """A client for `distill.endpoint`, which several threads may use at once.

    It retries failed requests itself, until `stop` is set, because nothing can interrupt the openai library's waits.
    """

    def __init__(self, config: Config, stop: Event) -> None:
        self._config = config
        self._settings = config.roles[config.distill.role]
        address, _, query = config.distill.endpoint.partition("?")
        self.client = openai.OpenAI(
            base_url=address.rstrip("/").removesuffix("/chat/completions"),
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            api_key=os.environ.get("OPENAI_API_KEY") or "none",  # The client needs a key, even for a local server.
            max_retries=0,
            timeout=config.run.timeout,
        )
        self._stop = stop
        self._lock = Lock()
        self._dropped: dict[str, str] = {}  # The server refuses these parameters, for these reasons.
        self._in_flight: set[int] = set()
        self._answer_count = 0
        self._warned_at = -math.inf

    def complete(self, index: int, problem: Problem) -> Reply:
        """Return the row's answer or its refusal. Raise a RunError for a failure that the row did not cause.

        A parameter that an error names is only a suspect. It is dropped for all rows once this row is answered without
        it, and parameters with which any row was answered are not suspected again.
        """
        suspects: dict[str, str] = {}
        retries = self._config.distill.retries
        failures = 0
        while not self._is_stopping():
            answers_before = self._answer_count
            dropped = dict(self._dropped) if answers_before else suspects
            arguments = self._build_request(index, problem, dropped)
            result = self._send(index, arguments, dropped)
            if isinstance(result, Reply):
                return result
            named = [name for name, pattern in _OPTIONAL_PARAMETERS.items() if re.search(pattern, result.reason, re.I)]
            suspect = next((name for name in named if arguments.get(name) is not None), None)
            if suspect and not answers_before and result.status not in _FATAL_STATUSES:
                suspects[suspect] = result.reason
                continue
            busy = result.transient and result.status in _BUSY_STATUSES
            if result.status != 429 or result.retry_after is None:  # A rate limit with a stated wait does not count.
                failures += 1
            if busy and failures > retries:  # A slow answer may yet show that others get through.
                while self._in_flight and self._answer_count == answers_before and not self._is_stopping():
                    self._stop.wait(0.05)
            exhausted = failures > retries and not (busy and self._answer_count > answers_before)
            if exhausted or not result.transient:
                return self._give_up(index, result)
            self._wait(result, failures)
            if busy and self._answer_count > answers_before:
                failures = 0
        raise signals.Interrupted

    def _send(self, index: int, arguments: dict[str, Any], dropped: dict[str, str]) -> Reply | _Failure:
        """Send one request, without retries. `dropped` has the parameters that were left out of its arguments."""
        self._in_flight.add(index)
        try:
            response = self.client.chat.completions.with_raw_response.create(**arguments)
            try:
                completion = response.parse()
                (choice,) = completion.choices
                reply = _with_usage(_read_choice(choice), completion.usage)
            except (AttributeError, TypeError, ValueError):  # A gateway may send its error with the status 200.
                code = re.search(r'"code":\s*([45]\d\d)\b', response.text)
                failure = _read_failure(int(code[1]) if code else 500, response)
                return failure if code else failure._replace(transient=False)
            self._record_answer(dropped)
            return reply._replace(fault=self._redact(reply.fault))
        except openai.APIStatusError as error:
            return _read_failure(error.status_code, error.response)
        except openai.APIConnectionError as error:
            status = 500 if isinstance(error, openai.APITimeoutError) else 0
            return _Failure(status, f"{error} {error.__cause__ or ''}".strip(), transient=True)
        finally:
            self._in_flight.remove(index)

    def _record_answer(self, dropped: dict[str, str]) -> None:
        """Count an answer, and leave the parameters that its request did without out of all later requests."""
        with self._lock:
            for name in sorted(dropped.keys() - self._dropped.keys() - {"max_tokens"}):
                warn("the teacher refuses %s (%s), so it is asked without it", name, self._redact(dropped[name]))
            self._dropped = self._dropped | dropped
            self._answer_count += 1

    def _give_up(self, index: int, failure: _Failure) -> Reply:
        """Return the reply that marks a row as refused, or raise a RunError if the row cannot have caused this."""
        cause = self._redact(failure.reason)
        if failure.status in (402, 429):
            raise no_answer_error(self._config, f"row {index + 1}", cause, "raise its quota or wait for it to return")
        if failure.status in _FATAL_STATUSES:
            raise no_answer_error(self._config, f"row {index + 1}", cause)
        return Reply(truncated=True, fault=f"refused: {cause}", refused=failure.status)

    def _wait(self, failure: _Failure, failures: int) -> None:
        """Sleep before a retry. By default the waits for a busy server add up to a minute, the usual quota window."""
        backoff = 2 ** min(failures, 6) / (2 if failure.status in _BUSY_STATUSES else 4) * random.uniform(1, 1.25)
        seconds = backoff if failure.retry_after is None else max(0.05, failure.retry_after)
        now = time.monotonic()
        with self._lock:
            if now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = now
                warn("the teacher did not answer (%s): asking again in %.1f s", self._redact(failure.reason), seconds)
        while time.monotonic() < now + seconds and not self._is_stopping():
            self._stop.wait(0.05)

    def _is_stopping(self) -> bool:
        return self._stop.is_set() or bool(signals.stop_signal())

    def _build_request(self, index: int, problem: Problem, unsupported: Collection[str]) -> dict[str, Any]:
        """Return the arguments of a row's request. OpenAI's reasoning models have another name for `max_tokens`."""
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

    def _redact(self, text: str) -> str:
        """Return a server's text as it may be shown and stored: plain, short, and without the secrets it may repeat."""
        address = urlsplit(self._config.distill.endpoint)
        login = unquote(address.netloc.rpartition("@")[0])
        secrets = {os.environ.get("OPENAI_API_KEY", ""), address.password or address.username or ""}
        secrets |= {base64.b64encode(login.encode()).decode(), *(value for _, value in parse_qsl(address.query))}
        spellings = {spell(secret) for secret in secrets if secret for spell in (str, unquote, quote_plus)}
        for secret in sorted(spellings, key=len, reverse=True):
            edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""  # `?v=1` must not hide the 1 in 8192.
            text = re.sub(edge + re.escape(secret) + edge, "***", text)
        return "".join(filter(str.isprintable, text))[:_MAX_REASON_CHARACTERS]


def _read_failure(status: int, response: Any) -> _Failure:
    """Classify an error reply. Not every 429 is a rate limit, so the body is read as well."""
    body = response.text
    with suppress(ValueError):
        body = json.loads(body)
    reason = f"status {status}: {_join_texts(body)}"
    if status == 429 and "request too large" in reason.lower():  # The row alone exceeds the tokens of a minute.
        return _Failure(413, reason)
    # Gemini names a delay of seconds even when a day's quota is used up.
    is_transient = (status in (408, 409, 429) or status >= 500) and not re.search("insufficient_quota|PerDay", reason)
    return _Failure(status, reason, is_transient, _retry_after(response))


def _join_texts(body: object) -> str:
    """Return all the texts in an error's body on one line, since every server has its own layout."""
    if isinstance(body, dict | list):
        parts = map(_join_texts, body.values() if isinstance(body, dict) else body)
        return "; ".join(dict.fromkeys(filter(None, parts)))
    return " ".join(body.split()) if isinstance(body, str) else ""


def _retry_after(response: Any) -> float | None:
    """Return the seconds that the server asks us to wait, in a header or else in its body."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return unit * float(response.headers.get(header, ""))
    with suppress(ValueError):
        return float(parsedate_to_datetime(response.headers.get("retry-after", "")).timestamp() - time.time())
    delay = re.search(r"(?i)(?:try again in|retry in|retry after|retryDelay)\W+(\d+\.?\d*) ?(ms|s)", response.text)
    return float(delay[1]) / (1000 if delay[2] == "ms" else 1) if delay else None


def no_answer_error(
    config: Config, rows: str, cause: str, remedy: str = "check it, the model's name, its lengths and OPENAI_API_KEY"
) -> RunError:
    """Return the error that stops a run because the endpoint did not answer `rows`, such as "row 3"."""
    endpoint = config.without_secrets().distill.endpoint
    return RunError(f"{endpoint} did not answer {rows} ({cause}): {remedy}, and run the same command to go on")


def _with_usage(reply: Reply, usage: object) -> Reply:
    """Add the server's token counts to a reply, if it gave both. A server that does not count may send zeros."""
    prompt, response = (getattr(usage, name, None) for name in ("prompt_tokens", "completion_tokens"))
    if type(prompt) is int and type(response) is int and prompt > 0 and response >= 0:
        return reply._replace(prompt_tokens=prompt, response_tokens=response)
    return reply


def _read_choice(choice: Any) -> Reply:
    """Convert one choice of a chat completion to a reply.

    Servers return the thinking apart from the text. It is put back, as a local teacher would have written it.
    """
    message = choice.message
    text = getattr(message, "content", None) or ""
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""
    fault = ""
    if str(choice.finish_reason).lower() not in _COMPLETE_FINISH_REASONS:
        fault = f"finish_reason: {choice.finish_reason}"
    elif not text.strip() or getattr(message, "refusal", None):
        fault = "no answer"
    details = _join_texts([getattr(choice, "error", None), getattr(message, "refusal", None)])
    if fault and details:
        fault += f": {details}"
    if reasoning.strip() and THINK not in text and "</think>" not in text:
        rest = f"\n</think>\n{text.lstrip()}" if text.strip() else ""
        return Reply(f"{THINK}\n{reasoning.strip()}{rest}", bool(fault), fault)
    return Reply(text, bool(fault), fault, reasoning.strip())
