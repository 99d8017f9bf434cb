"""Reads page sizes, and makes and reads page tokens."""

import base64
import json
from collections.abc import Callable
from typing import Any

from ...common.errors import BadRequest
from ...common.text import clip

PAGE_SIZE_DEFAULT, PAGE_SIZE_MAX = 100, 1000


def page_size(asked: int, most: int = PAGE_SIZE_MAX) -> int:
    return min(asked or PAGE_SIZE_DEFAULT, most)


def token_of(*values: float | str) -> str:
    return base64.urlsafe_b64encode(json.dumps(values).encode()).decode()


def whole(value: Any) -> int:
    if type(value) is not int or not -(2**63) <= value < 2**63:
        raise ValueError(value)
    return value


def read_token(token: str, *kinds: Callable[[Any], Any]) -> tuple[Any, ...]:
    try:
        return tuple(
            kind(value) for kind, value in zip(kinds, json.loads(base64.urlsafe_b64decode(token[:8192])), strict=True)
        )
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise BadRequest(f"'{clip(token)}' is not a page token: pass the one that the last page gave") from None
