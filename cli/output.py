"""Prints tables, records and JSON. All text passes through `printable`, so that none of it can control a terminal."""

import atexit
import dataclasses
import functools
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TextIO

import click

from ..common.text import printable
from .table_layout import EMPTY, GAP, Layout, cut, lay_out, width_of, wrap
from .terminal_filter import TerminalFilter

# A long listing is printed as it arrives, so its columns are measured this many rows at a time.
ROWS_MEASURED = 1000
_COLOURS = (
    dict.fromkeys(("COMPLETED", "SUCCEEDED", "PASSED", "BUILT", "idle", "fits"), "green")
    | dict.fromkeys(("RUNNING", "busy"), "cyan")
    | dict.fromkeys(("PENDING", "FLAKY", "DISCONNECTED", "draining"), "yellow")
    | dict.fromkeys(("FAILED", "TIMEOUT", "quarantined", "dead", "missing", "unfit"), "red")
    | {"CANCELLED": "magenta"}
)
_COLOURED_COLUMNS = ("STATE", "STATUS", "VERDICT")


def say(text: str) -> None:
    """Prints a result on stdout."""
    click.echo(printable(text))


def note(text: str) -> None:
    """Prints progress or a warning on stderr."""
    click.echo(printable(text), err=True)


def warn(text: str) -> None:
    note(f"Warning: {text}")


def relay(stream: str, data: bytes) -> None:
    """Passes on a remote command's output. It is filtered for a terminal, and otherwise written byte for byte."""
    target = sys.stderr if stream == "stderr" else sys.stdout
    if target.isatty():
        target.write(_filter_for(target).filter(data))
    else:
        target.buffer.write(data)
    target.flush()


@functools.cache
def _filter_for(terminal: TextIO) -> TerminalFilter:
    output_filter = TerminalFilter()
    atexit.register(lambda: terminal.write(output_filter.finish()))
    return output_filter


def to_json_value(value: Any) -> Any:
    """Converts one of the API's values to the types that JSON has."""
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: to_json_value(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    return str(value)  # It is a digest or a path.


def print_json(value: Any) -> None:
    click.echo(json.dumps(to_json_value(value), indent=2))


def print_json_list(values: Iterable[Any]) -> None:
    """Prints an array with one element on each line, as the elements arrive."""
    lead = "["
    for value in values:
        sys.stdout.write(f"{lead}\n  {json.dumps(to_json_value(value))}")
        lead = ","
    click.echo("[]" if lead == "[" else "\n]")


def print_ids(ids: Sequence[int], as_json: bool) -> None:
    if as_json or ids:
        click.echo(json.dumps(ids) if as_json else "\n".join(map(str, ids)))


def _cell(value: object) -> str:
    return EMPTY if value is None or value == "" else printable(str(value))


def _terminal_width() -> int:
    """Returns 0 for a pipe or a file."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 0


def _coloured(text: str) -> str:
    """Colours text that begins with a state."""
    colour = _COLOURS.get(text.partition(" ")[0])
    may_colour = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg=colour) if may_colour else text


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    indent: str = "",
    may_cut: bool = False,
    spare: Sequence[str] = (),
) -> int:
    """Prints a table and returns its number of rows. A pipe or a file gets each row whole, on one line.

    To fit a terminal, cells wrap between words, and the columns titled in `spare` are left out in that order.
    With `may_cut`, the last column is cut after a word, and does not wrap.
    """
    terminal = _terminal_width()
    room = terminal - len(indent)
    remaining = ([_cell(value) for value in row] for row in rows)
    layout, printed, left_out = Layout({}), 0, set[int]()
    while (block := list(itertools.islice(remaining, ROWS_MEASURED))) or not layout.widths:
        before, table = layout, [header, *block]
        if terminal:
            layout = lay_out(table, room, spare, may_cut)
        else:
            measured = (max(map(width_of, column)) for column in zip(*table, strict=True))
            layout = Layout({index: max(width, before.widths.get(index, 0)) for index, width in enumerate(measured)})
        shown = block if layout.widths.keys() == before.widths.keys() else table
        click.echo("\n".join(indent + line for row in shown for line in _lines(header, row, layout, room, may_cut)))
        printed += len(block)
        left_out.update(layout.left_out)
    if left_out:
        titles = ", ".join(header[index] for index in sorted(left_out))
        for line in wrap(f"No room for {titles}: widen the terminal, or add `| less -S`.", terminal):
            note(line)
    return printed


def _lines(header: Sequence[str], row: Sequence[str], layout: Layout, room: int, may_cut: bool) -> Iterator[str]:
    def split(index: int, width: int) -> list[str]:
        return [cut(row[index], width)] if may_cut and index == len(row) - 1 else wrap(row[index], width)

    for texts in itertools.zip_longest(*itertools.starmap(split, layout.widths.items()), fillvalue=""):
        cells = [
            (_coloured(text) if header[index] in _COLOURED_COLUMNS else text) + " " * (width - width_of(text))
            for text, (index, width) in zip(texts, layout.widths.items(), strict=True)
        ]
        yield GAP.join(cells).rstrip(" ")
    for index in layout.below:
        yield from (GAP + line for line in split(index, room - len(GAP)))


def print_record(title: str, fields: Mapping[str, object]) -> None:
    """Prints labelled lines under a title. An empty field is left out, and a list takes a line for each item."""
    say(title)
    width = max(map(len, fields))
    room = (_terminal_width() or sys.maxsize) - width - 2 * len(GAP)
    for label, value in fields.items():
        items = [item for item in (value if isinstance(value, list) else [value]) if item is not None and item != ""]
        for index, line in enumerate(line for item in items for line in wrap(printable(str(item)), room)):
            lead, text = "" if index else label, _coloured(line) if label == "State" else line
            if width_of(line) <= room:
                click.echo(f"{GAP}{lead:{width}}{GAP}{text}")
            else:  # It is one long word, such as a digest.
                click.echo((f"{GAP}{lead}\n" if lead else "") + f"{GAP}{GAP}{text}")


def local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""
