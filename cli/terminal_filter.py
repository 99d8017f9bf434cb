"""Filters a job's output for a terminal. The output may use colours and redraw its own line, but do nothing else."""

import codecs
import re

from ..common.text import printable

# This matches colours, erasing within the line, and the control characters of plain text.
_HARMLESS = re.compile(r"((?:\x1b\[[0-9;:]{0,64}[mK]|[\b\t\n\r])+)")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-9;:]{0,64})?\Z")
_RESET = "\x1b[0m"


class TerminalFilter:
    """Filters one stream. A chunk may end within a character or a sequence, whose start then waits for the rest."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self._has_colour = False

    def filter(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        end = unfinished.start() if (unfinished := _UNFINISHED.search(text)) else len(text)
        self._held = text[end:]
        parts = _HARMLESS.split(text[:end])
        parts[::2] = map(printable, parts[::2])
        text = "".join(parts)
        self._has_colour = self._has_colour or "\x1b" in text
        return text

    def finish(self) -> str:
        """Returns what was held back, and resets any colour that the job left on."""
        rest = printable(self._held + self._decoder.decode(b"", final=True))
        return rest + (_RESET if self._has_colour else "")
