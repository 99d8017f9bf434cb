"""Cuts the end of a log down to what a job's page shows."""

from typing import NamedTuple

from ....common.limits import KIB
from ..rendering import terminal_line

SHOWN_CHARS = 64 * KIB
LINE_CHARS_MAX = 16 * KIB


class Tail(NamedTuple):
    """The offsets are in bytes of the whole log."""

    start: int = 0
    lines: str = ""  # These are whole lines, which will not change.
    open_at: int = 0  # The next refresh reads on from here.
    open_line: str = ""  # This has no line end yet, so it may grow or be overwritten.
    size: int = 0
    has_gap: bool = False  # Something is left out before `start`, which the page does not have already.


def _shown(line: bytes) -> str:
    text = terminal_line(line.decode(errors="replace"))
    if len(text) <= LINE_CHARS_MAX:
        return text
    half = LINE_CHARS_MAX // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def cut(data: bytes, offset: int, wanted: int) -> Tail:
    """`data` is the log from `offset` to its end. The page has what comes before `wanted`."""
    end = start = data.rfind(b"\n") + 1
    open_line, shown = _shown(data[end:]), list[str]()
    room = SHOWN_CHARS - len(open_line)
    while start and room > 0:
        line_start = data.rfind(b"\n", 0, start - 1) + 1
        shown.append(_shown(data[line_start : start - 1]) + "\n")
        start, room = line_start, room - len(shown[-1])
    overwritten = data[end:].rstrip(b"\r").rfind(b"\r") + 1
    lines, size = "".join(reversed(shown)), offset + len(data)
    return Tail(offset + start, lines, offset + end + overwritten, open_line, size, offset + start > wanted)
