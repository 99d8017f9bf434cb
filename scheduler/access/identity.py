"""A caller whose credentials have been checked."""

from enum import StrEnum
from typing import NamedTuple


class Role(StrEnum):
    VIEWER = "viewer"
    CLIENT = "client"
    CACHE_WRITER = "cache-writer"
    BOT = "bot"
    OPERATOR = "operator"


class Identity(NamedTuple):
    name: str
    role: Role
    instances: frozenset[str] | None = None  # None for all.
