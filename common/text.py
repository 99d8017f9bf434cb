"""Checks, shortens and escapes users' text, so that it is safe to show in a message, a terminal or a page."""

import re

from .errors import BadRequest

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSENDABLE = re.compile("[\x00\ud800-\udfff]")
_DIGITS = re.compile(r"([0-9]{1,30})")


def printable(text: str) -> str:
    """Escapes control characters. The result is one line that cannot move a cursor or reverse the text beside it."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, chars_max: int = 80) -> str:
    """Returns `text` escaped, and short enough to stand in a message."""
    return printable(text if len(text) <= chars_max else text[: chars_max - 1] + "…")


def checked_text(text: str, what: str = "") -> str:
    """Returns `text` if protobuf and a process's arguments can carry it. An error calls it `what`, or quotes it."""
    if match := _UNSENDABLE.search(text):
        fault = "has a NUL character" if match[0] == "\0" else "is not valid UTF-8"
        raise BadRequest(f"{what or repr(text[:80])} {fault}, so it cannot be sent")
    return text


def natural_key(text: str) -> tuple[tuple[str | int, ...], str]:
    """Returns a sort key that puts bot-2 before bot-10."""
    return tuple(int(part) if i % 2 else part for i, part in enumerate(_DIGITS.split(text))), text


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, such as '1 job' or '2,000 jobs'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
