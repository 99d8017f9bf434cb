"""Makes a build tool's text fit to keep: bounded, in its right characters, and without a terminal's codes."""

import re

LABEL_CHARS_MAX = 600  # In UTF-8, this still fits an entry of PostgreSQL's indexes.

_UP = re.compile(r"\x1b\[([0-9]{0,4})A")
_OTHER_CODES = re.compile(r"\x1b\[[0-?]{0,64}[ -/]?[@B-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")


def mended(text: str, chars_max: int) -> str:
    """Outside its console, Bazel sends each byte of UTF-8 as a character of its own."""
    if not text.isascii():
        try:
            text = text[: 4 * chars_max].encode("latin-1").decode()
        except UnicodeError:
            text = text[: chars_max + 1]
    return text if len(text) <= chars_max else text[: chars_max - 1] + "…"


def plain_label(label: str) -> str:
    """Bazel writes the main repository as `@@//`, `@//` or `//`, depending on its version and flags."""
    return mended(bare if (bare := label.lstrip("@")).startswith("//") else label, LABEL_CHARS_MAX)


def as_on_screen(text: str) -> str:
    """Drops colours, and the lines that were erased or overwritten. More text may be added to the result."""
    lines = [""]
    for index, part in enumerate(_UP.split(_OTHER_CODES.sub("", text))):
        if index % 2:
            lines[-1 - int(part or 1) :] = [""]
        else:
            first, *others = part.split("\n")
            lines[-1:] = [lines[-1] + first, *others]
    returned = "\r" if lines[-1].endswith("\r") else ""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines) + returned
