"""Removal of secrets and control characters, so that text from a user's code or a model is safe to print and store."""

import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import TextIOWrapper
from types import FrameType
from urllib.parse import quote, quote_plus

_SECRET_NAME = re.compile(r"(?i)(token|key|secret|password|passwd|credentials?|auth|authorization)(?![a-z])")
_SECRET_TEXT = re.compile(
    r"""(?ix)
      (?<=://) [^\s@]{1,256} (?=@)                                   # the login of a URL
    | (?<=\S\?) [\w.-]{1,64} = [^\s'"]*                              # the query of a URL
    | (?: (?<=bearer\ ) | (?<=basic\ ) (?=\S*[\d=]) ) [\w.~+/=-]{8,}
    | (?P<name> (?:token|key|secret|password) ['"]? \ ?[=:]\ ? ['"]? ) [\w.~+/=-]{8,}
    | \b sk- [\w-]{8,}
    | \b [\da-f]{8} (?: -[\da-f]{4} ){3} -[\da-f]{12} \b
    | (?<![a-z\d]) (?=[a-z]*\d) (?=\d*[a-z]) [a-z\d]{20,}            # a long random string
    """
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MIN_SECRET_LENGTH = 4
_MIN_UNNAMED_SECRET_LENGTH = 12
_MAX_MESSAGE_LENGTH = 500


def replace_control_chars(text: str) -> str:
    """Replace the control characters that a terminal would interpret, keeping newlines and tabs."""
    return _CONTROL.sub("\ufffd", text)


def redact(text: str, variables: Mapping[str, object] = {}) -> str:
    """Return the text without control characters, and without anything that may be a secret.

    The value of an environment variable or of one of `variables` is replaced by `$NAME` if its name suggests a secret.
    So is any long value from the environment other than an absolute path, since it may be an API key under any name.
    Other text that looks like a credential is replaced by `***`.
    """
    names = {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _MIN_UNNAMED_SECRET_LENGTH and not os.path.isabs(value)
    }
    for name, variable in (*os.environ.items(), *variables.items()):
        if isinstance(variable, str) and len(variable.strip()) >= _MIN_SECRET_LENGTH and _SECRET_NAME.search(name):
            names[variable.strip()] = name
    for value in sorted(names, key=len, reverse=True):
        for spelling in (value, quote(value, safe="", errors="replace"), quote_plus(value, errors="replace")):
            text = text.replace(spelling, f"${names[value]}")
    return replace_control_chars(_SECRET_TEXT.sub(r"\g<name>***", text))


def describe_user_error(error: BaseException) -> str:
    """Return one redacted line with the type and message of an exception from the user's code."""
    variables = _variables_in(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    message = redact(str(error), variables).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:_MAX_MESSAGE_LENGTH]}".removesuffix(": ")


def _variables_in(frames: Iterable[FrameType]) -> dict[str, object]:
    """Return the string variables of these frames, including the attributes of `self` and the items of small dicts."""
    variables: dict[str, object] = {}
    for frame in frames:
        scope = {**frame.f_globals, **getattr(frame.f_locals.get("self"), "__dict__", {}), **frame.f_locals}
        for table in (*(value for value in scope.values() if isinstance(value, dict) and len(value) < 100), scope):
            variables |= {str(name): value for name, value in table.items() if isinstance(value, str)}
    variables.pop("key", None)  # A variable of this name nearly always holds the key of a dict.
    return variables


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of an exception from the user's code, without source lines, which may hold an API key."""
    frames = traceback.extract_tb(error.__traceback__)
    locations = [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}' for frame in frames]
    return "\n".join([*locations, describe_user_error(error)])


class RedactingWriter(TextIOWrapper):
    """A text stream that redacts the secrets held in the variables of the function that writes to it.

    It is used inside the process that runs the user's code, because no other process can see those variables.
    """

    def write(self, text: str) -> int:
        super().write(redact(text, _variables_in([sys._getframe(1)])))
        return len(text)


class OutputRelay:
    """A pipe whose lines are redacted and copied to stderr, so that a user's `print` cannot corrupt stdout."""

    def __init__(self) -> None:
        read_end, write_end = os.pipe()
        self._reader = os.fdopen(read_end, "rb")
        self._writer = os.fdopen(write_end, "wb")
        self._thread = threading.Thread(target=self._relay, name="grader output", daemon=True)
        self._thread.start()

    def descriptor(self) -> int:
        """Return the file descriptor to which a child process writes its output."""
        return self._writer.fileno()

    def close(self) -> None:
        self._writer.close()
        self._thread.join(1.0)  # A process that the user's code has detached may keep the pipe open.

    def _relay(self) -> None:
        with self._reader:
            while line := self._reader.readline(2**16):
                with suppress(OSError, ValueError):  # The terminal may be gone, but the pipe must still be emptied.
                    sys.stderr.write(redact(line.decode(errors="replace")))
