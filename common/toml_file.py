"""Reads a TOML file that a person wrote, and reports each mistake with its line and key."""

import codecs
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .errors import SetupError
from .files import read_limited
from .limits import MIB
from .text import clip

FILE_BYTES_MAX = MIB
# Finding a key's line means parsing the file up to each line that may be it.
LINES_TRIED_MAX = 100
VALUE_LINES_MAX = 50

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a fraction",
    str: "text",
    list: "a list",
    dict: "a table",
}
_is_bare = re.compile(r"[A-Za-z0-9_-]+").fullmatch


class Node:
    """Holds one value of the file, and knows where it stands so that its errors can say so."""

    def __init__(self, value: Any, path: Path, text: str, keys: tuple[str | int, ...] = ()) -> None:
        self.value, self.file = value, path
        self._text, self._keys = text, keys

    def error(self, fault: str) -> SetupError:
        line = _line_of(self._text, self._keys)
        place = "".join(
            f"[{key + 1}]" if isinstance(key, int) else f".{key}" if _is_bare(key) else f'."{clip(key)}"'
            for key in self._keys
        )
        return SetupError(f"{self.file}{f', line {line}' if line else ''}: {clip(place[1:], 200)}: {fault}")

    def _expect(self, kind: type, wanted: str = "") -> Any:
        if type(self.value) is not kind:
            raise self.error(
                f"expected {wanted or _KINDS[kind]}, found {_KINDS.get(type(self.value), 'a date or time')}"
            )
        return self.value

    def _child(self, key: str | int) -> "Node":
        return Node(self.value[key], self.file, self._text, (*self._keys, key))

    def table(self, known: Collection[str] | None = None) -> dict[str, "Node"]:
        """Returns the table's values by key. If `known` is given, any other key is refused."""
        children = {key: self._child(key) for key in self._expect(dict)}
        for key, child in children.items():
            if known is not None and key not in known:
                near = get_close_matches(key[:80].lower(), known, n=1)
                raise child.error("unknown key; " + (f"did you mean {near[0]}?" if near else f"use {', '.join(known)}"))
        return children

    def items(self) -> list["Node"]:
        return [self._child(index) for index in range(len(self._expect(list)))]

    def text(self) -> str:
        return str(self._expect(str, "text in quotes"))

    def flag(self) -> bool:
        return bool(self._expect(bool))

    def number(self, low: int, high: int) -> int:
        if not low <= self._expect(int) <= high:
            raise self.error(f"expected a number from {low:,} to {high:,}")
        return int(self.value)


def read_toml(path: Path) -> Node:
    data = read_limited(path, FILE_BYTES_MAX)
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return Node(tomllib.loads(text), path, text)
    except ValueError as error:
        raise SetupError(f"{path} is not valid TOML: {clip(str(error), 300)}{_look_alike(text, str(error))}") from None
    except RecursionError:
        raise SetupError(f"{path} nests its values too deeply") from None


def _look_alike(text: str, complaint: str) -> str:
    """Names the character at fault if it only looks right, like a pasted no-break space or curly quote."""
    # Before Python 3.14, tomllib gives the position only in the error's text.
    if place := re.search(r"at line (\d+), column (\d+)", complaint):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            return f": retype the {unicodedata.name(character, 'character').lower()} there"
    return ""


def _line_of(text: str, keys: tuple[str | int, ...]) -> int | None:
    """Finds the line that defines the value at `keys`. tomllib keeps no positions, so this parses growing prefixes."""
    lines = text.split("\n")
    name = next((key for key in reversed(keys) if isinstance(key, str)), "")
    candidates = [number for number, line in enumerate(lines, 1) if name in line.partition(" #")[0]]
    for number in candidates[:LINES_TRIED_MAX]:
        if not lines[number - 1].lstrip().startswith("#") and _has(next(_parsed_prefixes(lines, number), None), keys):
            return number
    return None


def _parsed_prefixes(lines: list[str], number: int) -> Iterator[Any]:
    for end in range(number, min(number + VALUE_LINES_MAX, len(lines)) + 1):
        try:
            yield tomllib.loads("\n".join(lines[:end]))
        except ValueError:
            continue


def _has(value: Any, keys: tuple[str | int, ...]) -> bool:
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return False
    return True
