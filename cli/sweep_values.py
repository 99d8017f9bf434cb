"""Reads the value of `--each-env`, such as `SIZE=small,large` or `SEED=1..200`."""

import re

from ..common.errors import BadRequest
from ..common.limits import JOBS_PER_REQUEST_MAX
from ..common.text import clip

_RANGE = re.compile(r"(-?[0-9]{1,18})\s*\.\.\s*(-?[0-9]{1,18})")
_MEANT_AS_RANGE = re.compile(r"(?=.*[0-9])(?=.*\.\.)[-+0-9.\s]+")


def parse_each_env(text: str) -> tuple[str, list[str]]:
    name, equals, listed = text.partition("=")
    if not (name and equals):
        raise BadRequest(f"'{clip(text)}' is not NAME=a,b,c or NAME=1..200")
    values: list[str] = []
    for item in re.split(r"(?<!\\),|\n", listed.strip()):
        if not (item := item.strip()):
            raise BadRequest(f"the list for {clip(name)} has an empty value")
        values += _numbers(item) if _MEANT_AS_RANGE.fullmatch(item) else [item.replace("\\,", ",")]
        if len(values) > JOBS_PER_REQUEST_MAX:
            raise BadRequest(f"a sweep takes at most {JOBS_PER_REQUEST_MAX:,} values for {clip(name)}")
    return name, values


def _numbers(text: str) -> list[str]:
    """Both ends count, and a leading zero pads every number. It stops one past the limit."""
    if not (ends := _RANGE.fullmatch(text)) or int(ends[1]) > int(ends[2]):
        raise BadRequest(f"'{clip(text)}' is not a range: write two whole numbers, the lower first, as in 1..200")
    width = max(map(len, ends.groups())) if any(re.match("-?0[0-9]", end) for end in ends.groups()) else 0
    return [f"{number:0{width}}" for number in range(int(ends[1]), int(ends[2]) + 1)[: JOBS_PER_REQUEST_MAX + 1]]
