"""Parses and formats sizes, quantities and durations in the forms that people type and read."""

import re
from decimal import Decimal

from .errors import BadRequest
from .text import clip

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_QUANTITY = re.compile(rf"({_NUMBER}) ?([A-Za-z]{{0,3}})")
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|s|m|h|d|w) ?")
_CLOCK = re.compile(r"([0-9]{1,20}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{1,20})?)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MULTIPLES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
SIZE_MAX = 2**63 - 1
DURATION_MAX_SECONDS = 100 * 365 * 86400


def quantity(text: str) -> Decimal | None:
    """Returns the exact value of text such as `4`, `0.5`, `500MB` or `8GiB`, and None for anything else."""
    match = _QUANTITY.fullmatch(text)
    # A lone "m" is a thousandth to Kubernetes users and a million to others, so it is neither.
    if not match or match[2] == "m" or match[2].lower() not in _MULTIPLES:
        return None
    return Decimal(match[1]) * _MULTIPLES[match[2].lower()]


def parse_size(text: str) -> int:
    """Returns a number of bytes. KB, MB and so on are powers of 1000, while KiB, MiB and so on are powers of 1024."""
    value = quantity(text.strip())
    if value is None or value > SIZE_MAX:
        raise BadRequest(f"'{clip(text)}' is not a size: write it like 500MB or 20GiB")
    return int(value)


def parse_duration(text: str) -> float:
    """Returns the number of seconds in text such as `90`, `90s`, `1.5h`, `1h30m` or `1:30:00`."""
    rest = text.strip()
    if re.fullmatch(_NUMBER, rest):
        rest += "s"
    elif clock := _CLOCK.fullmatch(rest):  # With only two parts, it could be hours or minutes.
        rest = "{}h{}m{}s".format(*clock.groups())
    seconds, position = 0.0, 0
    while match := _DURATION_PART.match(rest, position):
        seconds += float(match[1]) * _SECONDS[match[2]]
        position = match.end()
    if not rest or position < len(rest):
        raise BadRequest(f"'{clip(text)}' is not a duration: write it like 90s, 15m, 1h30m, 7d or H:MM:SS")
    if seconds > DURATION_MAX_SECONDS:
        raise BadRequest(f"the duration '{clip(text)}' is over 100 years")
    return seconds


def format_size(size: float) -> str:
    """Returns text such as '512 B' or '1.5 GiB'."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + " " + unit


def format_hours(seconds: float) -> str:
    """Returns a sum of many durations. From an hour on it is in hours alone, such as '1,234.5h', which compare well."""
    return f"{seconds / 3600:,.1f}h" if seconds >= 3600 else format_duration(seconds)


def format_duration(seconds: float) -> str:
    """Returns the duration in its two largest units, such as '250ms', '4.2s', '3m10s' or '2d4h'."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    whole = round(seconds)
    large, small = ("d", "h") if whole >= 86400 else ("h", "m") if whole >= 3600 else ("m", "s")
    first, rest = divmod(whole, int(_SECONDS[large]))
    second = rest // int(_SECONDS[small])
    return f"{first}{large}" + (f"{second}{small}" if second else "")
