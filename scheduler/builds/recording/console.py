"""Records a build's console. The last lines stay apart, because the tool erases and rewrites its progress lines."""

from collections.abc import Iterator

from ....common.limits import KIB
from ...database.builds.rows import Item, Kind, console_name
from ..redaction import UNFINISHED_VARIABLE
from ..tool_text import as_on_screen
from .draft import Draft

TAIL_LINES, TAIL_CHARS = 100, 16 * KIB
STEP_CHARS = 16 * KIB


def steps(text: str) -> Iterator[str]:
    """Cuts text between its lines or words if it can, so that no secret is cut in two."""
    start = 0
    while start < len(text):
        end = start + STEP_CHARS
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or text.rfind(" ", start, end) + 1 or end
            if variable := UNFINISHED_VARIABLE.search(text, start + 1, end):
                end = variable.start()
        yield text[start:end]
        start = end


def add(draft: Draft, text: str) -> None:
    tail = draft.get(Kind.CONSOLE_TAIL, b"").decode()
    # The tail's whole lines have been redacted before, and can only be erased.
    text = as_on_screen(tail + text)
    clean = tail.rfind("\n") + 1
    while clean and not text.startswith(tail[:clean]):
        clean = tail.rfind("\n", 0, clean - 1) + 1
    text = text[:clean] + draft.secrets.redact(text[clean:])
    tail = "\n".join(text.rsplit("\n", TAIL_LINES)[-TAIL_LINES:])
    if len(tail) > TAIL_CHARS:
        tail = tail[-TAIL_CHARS:].partition("\n")[2] or tail[-TAIL_CHARS:]
    _settle(draft, text[: len(text) - len(tail)])
    draft.put(Item(Kind.CONSOLE_TAIL, b"", tail.encode()))


def _settle(draft: Draft, text: str) -> None:
    if data := text.encode():
        end = draft.record.console_size + len(data)
        if draft.put(Item(Kind.CONSOLE, console_name(end), data)):
            draft.record.console_size = end
