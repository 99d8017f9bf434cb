"""What a service is given with each request: who is calling, their headers and their deadline."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

from ...common.limits import NAME_CHARS_MAX
from ...protos import dialect
from ...protos.methods import Method
from ..identity import Identity, Requester


class Service(Protocol):
    @property
    def DESCRIPTOR(self) -> Any: ...


class CallerGone(Exception):
    """The call can carry nothing more, because its caller has hung up."""


class Wire(Protocol):
    """One call as its transport has it. The transport cancels the call's task at a hang-up or at the deadline."""

    def header(self, name: str) -> Any:
        """The value of one metadata key (bytes if it ends in `-bin`), or None."""

    def host(self) -> str:
        """The caller's IP address, or "local" on a Unix socket."""

    def certificate_name(self) -> str:
        """The common name of the caller's certificate, or else its first alternative name. It is empty without one."""

    def seconds_left(self) -> float | None: ...

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None: ...

    async def read(self) -> bytes | None:
        """The next message, or None after the last."""

    async def write(self, message: bytes) -> None:
        """Waits while the caller does not read."""


class Call(Requester):
    """Who is calling and how. Without a wire, it is a call from within this process."""

    __slots__ = ("_user", "before_reply", "wire")

    def __init__(self, wire: Wire | None = None, user: str | None = None, identity: Identity | None = None) -> None:
        self.wire = wire
        self.identity = identity
        self.before_reply: Callable[[], None] | None = None  # Raises if the caller has lost its access meanwhile.
        self._user = user

    def header(self, name: str) -> Any:
        """The value of one metadata key (bytes if it ends in `-bin`), or None."""
        return self.wire.header(name) if self.wire else None

    @property
    def user(self) -> str:
        """The identity's name. Without authentication, it is the name that our client gives, or the peer's address."""
        if self.identity:
            return self.identity.name
        if self._user is None:
            if named := self.header(dialect.USER_HEADER):
                self._user = named.decode(errors="replace")[:NAME_CHARS_MAX]
            else:
                self._user = self.wire.host() if self.wire else "local"
        return self._user

    @property
    def seconds_left(self) -> float | None:
        return self.wire.seconds_left() if self.wire else None

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None:
        if self.wire:
            self.wire.set_trailers(trailers)


# Runs before each RPC. It raises to refuse the call, and may set `call.identity`.
Guard = Callable[[Method, Call], Awaitable[None]]
