"""Reads the keys of an `[on-demand.NAME]` entry that say how its bots are started and stopped."""

import re
from collections.abc import Mapping
from typing import Any

from ...common.errors import BadRequest
from ...common.limits import NAME_CHARS_MAX
from ...common.toml_file import Node
from ...common.units import parse_duration
from ..engine import BOTS_PER_ENTRY_MAX

SCALING_KEYS = ("start", "stop", "min", "max", "idle", "boot-timeout")
# The name becomes part of an id, which commands will put into host names, paths and their own arguments.
_NAME_CHARS_MAX = NAME_CHARS_MAX - len(f"-{BOTS_PER_ENTRY_MAX}")
_is_plain = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{_NAME_CHARS_MAX - 1}}}").fullmatch


def scaling_fields(name: str, table: Node, given: Mapping[str, Node]) -> dict[str, Any]:
    """Returns fields of `OnDemand`."""
    fields: dict[str, Any] = {key: _arguments(given[key]) for key in ("start", "stop") if key in given}
    if fields:
        if lacking := [key for key in ("start", "stop", "max") if key not in given]:
            raise table.error(f"start, stop and max go together: add {' and '.join(lacking)}")
        if not _is_plain(name):
            raise table.error(f"its bots are named after it, so use up to {_NAME_CHARS_MAX} letters, digits, -, _ or .")
    if "max" in given:
        fields["bots_max"] = given["max"].number(0, BOTS_PER_ENTRY_MAX)
    if "min" in given:
        fields["bots_min"] = given["min"].number(0, fields.get("bots_max", BOTS_PER_ENTRY_MAX))
    for key, field in (("idle", "idle_seconds"), ("boot-timeout", "boot_seconds")):
        if key in given:
            if "start" not in given:
                raise given[key].error("this applies only to bots that the server starts: add start and stop")
            fields[field] = _duration(given[key])
    return fields


def _arguments(node: Node) -> tuple[str, ...]:
    if isinstance(node.value, str):
        raise node.error('it is run without a shell, so list its arguments, as in ["sh", "-c", "…"]')
    arguments = tuple(item.text() for item in node.items())
    if not (arguments and arguments[0]):
        raise node.error("name the program to run")
    if any("\0" in argument for argument in arguments):
        raise node.error("an argument cannot have a NUL character")
    return arguments


def _duration(node: Node) -> float:
    try:
        seconds = parse_duration(node.text())
    except BadRequest as error:
        raise node.error(str(error)) from None
    if seconds < 1:
        raise node.error("it has to be at least 1s")
    return seconds
