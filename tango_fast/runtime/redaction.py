"""Makes text that comes from a user's code or a model safe to print and to store."""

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
_SHORTEST_SECRET = 4
_SHORTEST_UNNAMED_SECRET = 12
_LONGEST_DESCRIPTION = 500


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def plain_text(text: str) -> str:
    """Replace the control characters that a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


def redacted(text: str, variables: Mapping[str, object] = {}) -> str:
    """Return the text without control characters, and without anything that may be a secret.

    Any long value from the environment, except a path, may be a key whatever its name is. It is replaced by the
    variable's name, and so is the value of any of `variables` that is named like a secret.
    """
    names = {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_UNNAMED_SECRET and not os.path.isabs(value)
    }
    for name, variable in (*os.environ.items(), *variables.items()):
        if isinstance(variable, str) and len(variable.strip()) >= _SHORTEST_SECRET and is_secret_name(name):
            names[variable.strip()] = name
    for value in sorted(names, key=len, reverse=True):
        for spelling in (value, quote(value, safe="", errors="replace"), quote_plus(value, errors="replace")):
            text = text.replace(spelling, f"${names[value]}")
    return plain_text(_SECRET_TEXT.sub(r"\g<name>***", text))


def describe_user_error(error: BaseException) -> str:
    """Return one redacted line with the type and message of an exception from the user's code."""
    variables = _variables_in(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    message = redacted(str(error), variables).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:_LONGEST_DESCRIPTION]}".removesuffix(": ")


def _variables_in(frames: Iterable[FrameType]) -> dict[str, object]:
    """Return the variables of these frames, with the attributes of `self` and the items of small dicts."""
    variables: dict[str, object] = {}
    for frame in frames:
        own = {**frame.f_globals, **getattr(frame.f_locals.get("self"), "__dict__", {}), **frame.f_locals}
        for table in (*(value for value in own.values() if isinstance(value, dict) and len(value) < 100), own):
            variables |= {str(name): value for name, value in table.items() if isinstance(value, str)}
    variables.pop("key", None)  # A variable of this name nearly always holds the key of a dict.
    return variables


def user_traceback(error: BaseException) -> str:
    """Return the places that an exception passed through, without their source lines, which may hold a key."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}' for frame in frames]
    return "\n".join([*places, describe_user_error(error)])


class RedactingWriter(TextIOWrapper):
    """A stream that redacts the secrets of the function that prints to it, which only its own process knows."""

    def write(self, text: str) -> int:
        super().write(redacted(text, _variables_in([sys._getframe(1)])))
        return len(text)


class OutputRelay:
    """A pipe whose lines go to stderr as redacted plain text, so that a `print` cannot spoil a command's output."""

    def __init__(self) -> None:
        self._reading, self._writing = (os.fdopen(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True))
        self._thread = threading.Thread(target=self._relay, name="grader output", daemon=True)
        self._thread.start()

    def descriptor(self) -> int:
        return self._writing.fileno()

    def close(self) -> None:
        self._writing.close()
        self._thread.join(1.0)  # A process that the user's code has detached may keep the pipe open.

    def _relay(self) -> None:
        with self._reading:
            while line := self._reading.readline(2**16):
                with suppress(OSError, ValueError):  # The terminal may be gone, but the pipe must still be emptied.
                    sys.stderr.write(redacted(line.decode(errors="replace")))
