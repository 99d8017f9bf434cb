"""What a service is given with each request: who is calling, their headers and their deadline."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol
from urllib.parse import unquote

import grpc

from ...common.limits import NAME_CHARS_MAX
from ...protos import dialect
from ...protos.methods import Method
from ..identity import Identity, Requester

Context = grpc.aio.ServicerContext[Any, Any]


class Service(Protocol):
    @property
    def DESCRIPTOR(self) -> Any: ...


def _host_of(peer: str) -> str:
    kind, _, address = peer.partition(":")
    return unquote(address.rpartition(":")[0]).strip("[]") if kind.startswith("ip") else "local"


class Call(Requester):
    """Who is calling and how. Without a gRPC context, it is a call from within this process."""

    __slots__ = ("_headers", "_user", "before_reply", "context")

    def __init__(
        self, context: Context | None = None, user: str | None = None, identity: Identity | None = None
    ) -> None:
        self.context = context
        self.identity = identity
        self.before_reply: Callable[[], None] | None = None  # Raises if the caller has lost its access meanwhile.
        self._user = user
        self._headers: dict[str, Any] | None = None

    def header(self, name: str) -> Any:
        """The value of one metadata key (bytes if it ends in `-bin`), or None."""
        if self._headers is None:
            self._headers = dict(self.context.invocation_metadata() or ()) if self.context else {}  # type: ignore[arg-type,unused-ignore]
        return self._headers.get(name)

    @property
    def user(self) -> str:
        """The identity's name. Without authentication, it is the name that our client gives, or the peer's address."""
        if self.identity:
            return self.identity.name
        if self._user is None:
            if named := self.header(dialect.USER_HEADER):
                self._user = named.decode(errors="replace")[:NAME_CHARS_MAX]
            else:
                self._user = _host_of(self.context.peer() if self.context else "")
        return self._user

    @property
    def seconds_left(self) -> float | None:
        return self.context.time_remaining() if self.context else None

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None:
        if self.context:
            self.context.set_trailing_metadata(tuple(trailers))


# Runs before each RPC. It raises to refuse the call, and may set `call.identity`.
Guard = Callable[[Method, Call], Awaitable[None]]
