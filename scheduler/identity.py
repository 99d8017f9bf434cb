"""Who is asking: a checked identity, and the instances and users that it may act for."""

from enum import StrEnum
from typing import NamedTuple

from ..common.errors import BadRequest, Denied
from ..common.limits import NAME_CHARS_MAX
from ..common.text import clip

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


class Requester:
    """Whoever asks for something, and what they may see and do. Without an identity, there are no limits."""

    __slots__ = ("identity",)

    def __init__(self, identity: Identity | None = None) -> None:
        self.identity = identity  # None while authentication is off.

    @property
    def user(self) -> str:
        return self.identity.name if self.identity else ""

    @property
    def connection(self) -> str:
        """A name that tells the caller's connection from all others. It is empty if there is none."""
        return ""

    @property
    def instances(self) -> frozenset[str] | None:
        """The only instances that the caller may see, if it is limited."""
        return self.identity.instances if self.identity else None

    def sees(self, instance: str) -> bool:
        return self.instances is None or instance in self.instances

    def check_instance(self, instance: str) -> None:
        if self.identity and not self.sees(instance):
            raise Denied(f"{clip(self.user)} has no access to the instance '{clip(instance)}'")

    async def reserve(self, size: int) -> None:
        """Waits until the budget has room for a reply of this size. Call it before the reply is built."""

    def charge(self, size: int) -> None:
        """Says how large the reply has grown. It may raise `NoRoom`, so only a call that changes nothing may use it."""

    def free_reply(self) -> None:
        """Gives the room back before the call ends, as a stream does that goes on with small replies."""

    def may_act_for(self, user: str) -> bool:
        return self.identity is None or self.identity.role == Role.OPERATOR or self.identity.name == user


def check_identity(identity: Identity) -> Identity:
    if not (0 < len(identity.name) <= NAME_CHARS_MAX and identity.name.isprintable()):
        raise BadRequest(f"a name has 1 to {NAME_CHARS_MAX} printable characters")
    # An empty set would read as "no filter" where instances narrow a search.
    if identity.instances is not None and not 0 < len(identity.instances) <= INSTANCES_MAX:
        raise BadRequest(f"a limit to instances names from 1 to {INSTANCES_MAX} of them")
    return identity
