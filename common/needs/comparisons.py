"""Compares bounds such as `>=15.2` and `<2GiB` with a bot's value, and counts amounts of resources."""

import math
import operator
import re
from decimal import Decimal
from functools import lru_cache
from itertools import zip_longest

from ..units import format_size, quantity

OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
# Resources are whole thousandths, so that holding and releasing 0.1 never drifts.
AMOUNT_SCALE = 1000

_is_version = re.compile(r"[0-9]{1,20}(?:\.[0-9]{1,20}){0,15}").fullmatch


def is_comparable(text: str) -> bool:
    return bool(_is_version(text)) or quantity(text) is not None


@lru_cache(maxsize=4096)
def compares(value: str, sign: str, bound: str) -> bool:
    """Compares as quantities if either has a unit, and otherwise as versions. Text that is neither gives false."""
    if _is_version(value) and _is_version(bound):
        ours, theirs = zip(
            *zip_longest(map(int, value.split(".")), map(int, bound.split(".")), fillvalue=0), strict=True
        )
        return bool(OPERATORS[sign](ours, theirs))
    have, want = quantity(value), quantity(bound)
    return have is not None and want is not None and bool(OPERATORS[sign](have, want))


def amount(text: str) -> int | None:
    """A resource's amount in thousandths, rounded up."""
    value = quantity(text)
    return None if value is None else math.ceil(value * AMOUNT_SCALE)


def format_amount(thousandths: int) -> str:
    value = Decimal(thousandths) / AMOUNT_SCALE
    # Nobody has a million cores or licences, so an amount that large must be bytes.
    return format_size(float(value)).replace(" ", "") if value >= 1 << 20 else f"{value:f}"
