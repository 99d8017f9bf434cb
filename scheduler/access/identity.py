"""A caller whose credentials have been checked."""

from enum import StrEnum
from typing import NamedTuple

from ...common.errors import BadRequest
from ...common.limits import NAME_CHARS_MAX

INSTANCES_MAX = 256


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


def check_identity(identity: Identity) -> Identity:
    if not (0 < len(identity.name) <= NAME_CHARS_MAX and identity.name.isprintable()):
        raise BadRequest(f"a name has 1 to {NAME_CHARS_MAX} printable characters")
    # An empty set would read as "no filter" where instances narrow a search.
    if identity.instances is not None and not 0 < len(identity.instances) <= INSTANCES_MAX:
        raise BadRequest(f"a limit to instances names from 1 to {INSTANCES_MAX} of them")
    return identity
