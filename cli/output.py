"""Prints tables, records and JSON. All text passes through `printable`, so that none of it can control a terminal."""

import atexit
import dataclasses
import functools
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TextIO

import click

from ..common.text import printable
from .terminal_filter import TerminalFilter

# A long listing is printed as it arrives, so its columns are measured this many rows at a time.
ROWS_MEASURED = 1000
_GAP = "  "
# With less room than this, a terminal's own wrapping loses less than cutting would.
_LAST_COLUMN_CELLS_MIN = 16
_COLOURS = (
    dict.fromkeys(("COMPLETED", "idle", "fits"), "green")
    | dict.fromkeys(("RUNNING", "busy"), "cyan")
    | dict.fromkeys(("PENDING", "draining"), "yellow")
    | dict.fromkeys(("FAILED", "quarantined", "dead", "unfit"), "red")
)
_COLOURED_COLUMNS = ("STATE", "VERDICT")


def say(text: str) -> None:
    """Prints a result on stdout."""
    click.echo(printable(text))


def note(text: str) -> None:
    """Prints progress or a warning on stderr."""
    click.echo(printable(text), err=True)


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
    return "-" if value is None or value == "" else printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _fit(text: str, cells: int) -> str:
    if cells < _LAST_COLUMN_CELLS_MIN or _width(text) <= cells:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, cells - 1) + "…"


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, indent: str = "", may_cut: bool = False
) -> int:
    """Prints a table and returns its number of rows. With `may_cut`, the last column is cut to fit a terminal."""
    columns = shutil.get_terminal_size().columns if may_cut and sys.stdout.isatty() else 0
    coloured = [index for index, title in enumerate(header) if title in _COLOURED_COLUMNS]
    remaining = ([_cell(value) for value in row] for row in itertools.chain([header], rows))
    widths, printed = [0] * (len(header) - 1), 0
    while block := list(itertools.islice(remaining, ROWS_MEASURED)):
        widths = [max(width, *(_width(row[index]) for row in block)) for index, width in enumerate(widths)]
        room = columns - len(indent) - sum(widths) - len(_GAP) * len(widths)
        lines = []
        for row in block:
            cells = [text + " " * (width - _width(text)) for text, width in zip(row, widths, strict=False)]
            cells.append(_fit(row[-1], room))
            for index in coloured:
                if row[index] in _COLOURS:
                    cells[index] = click.style(cells[index], fg=_COLOURS[row[index]])
            lines.append(indent + _GAP.join(cells))
        click.echo("\n".join(lines), color=_may_colour())
        printed += len(block)
    return printed - 1


def _may_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_record(title: str, fields: Mapping[str, object]) -> None:
    """Prints labelled lines under a title. An empty field is left out, and a list takes a line for each item."""
    say(title)
    width = max(map(len, fields))
    for label, value in fields.items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            if item is not None and item != "":
                say(f"  {'' if index else label:{width}}{_GAP}{item}")


def local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""
