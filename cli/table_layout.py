"""Fits a table into a terminal's width without breaking a word.

It gives up the least that it can, in this order: long cells wrap, empty and spare columns are left out, short cells
wrap too, and the widest columns move to lines of their own below each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

GAP = "  "
EMPTY = "-"
_CUT = " …"
# A cell up to this wide, such as a date with its time, wraps only once no column is left to spare.
_SHORT_CELLS_MAX = 20


class Layout(NamedTuple):
    widths: dict[int, int]  # Of the columns that stand side by side, by their index.
    below: tuple[int, ...] = ()
    left_out: tuple[int, ...] = ()  # Those that had something to show.


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrap(text: str, cells: int) -> list[str]:
    """Breaks text at its spaces. A word that is wider than `cells` gets a line of its own."""
    if width_of(text) <= cells:
        return [text]
    lines: list[str] = []
    for word in filter(None, text.split(" ")):
        if lines and width_of(lines[-1]) + 1 + width_of(word) <= cells:
            lines[-1] += " " + word
        else:
            lines.append(word)
    return lines or [""]


def cut(text: str, cells: int) -> str:
    """Returns the words that fit on one line, and marks that others are missing."""
    if width_of(text) <= cells:
        return text
    first, *rest = wrap(text, cells - len(_CUT))
    return first + _CUT if rest else first


def lay_out(rows: Sequence[Sequence[str]], cells: int, spare: Sequence[str], cuts_last: bool) -> Layout:
    """The first row is the header. `spare` has the titles of the columns that may go, the least useful first."""
    columns = list(zip(*rows, strict=True))
    whole = [max(map(width_of, column)) for column in columns]
    least = [max(width_of(word) for text in column for word in text.split(" ")) for column in columns]
    if cuts_last:
        least[-1] = max(width_of(cut(text, 0)) for text in columns[-1])
    easy = [min(most, max(fewest, _SHORT_CELLS_MAX)) for most, fewest in zip(whole, least, strict=True)]
    shown = list(range(len(columns)))

    def room_left(widths: Sequence[int]) -> int:
        return cells - sum(widths[index] for index in shown) - len(GAP) * (len(shown) - 1)

    empty = [index for index in shown[1:] if all(text == EMPTY for text in columns[index][1:])]
    if room_left(whole) < 0 and len(rows) > 1:
        shown = [index for index in shown if index not in empty]
    left_out, below = [], []
    for index in (rows[0].index(title) for title in spare if title in rows[0]):
        if room_left(easy) < 0 and index in shown:
            shown.remove(index)
            left_out.append(index)
    while room_left(least) < 0 and len(shown) > 1:
        below.append(max(shown[1:], key=least.__getitem__))
        shown.remove(below[-1])
    widths = list(least)
    for wanted in (easy, whole):
        while room_left(widths) > 0 and (narrow := [index for index in shown if widths[index] < wanted[index]]):
            widths[min(narrow, key=widths.__getitem__)] += 1
    return Layout({index: widths[index] for index in shown}, tuple(sorted(below)), tuple(sorted(left_out)))
