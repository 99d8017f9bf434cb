"""What a service is given with each request: who is calling, their headers and their deadline."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

from ...common.budget import SMALL_MESSAGE_BYTES_MAX, Budget, Holder, NoRoom, Room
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

    def connection(self) -> str:
        """A name that tells the call's connection from others, as far as the transport can."""

    def certificate_name(self) -> str:
        """The common name of the caller's certificate, or else its first alternative name. It is empty without one."""

    def seconds_left(self) -> float | None: ...

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None: ...

    async def read(self, call: "Call") -> bytes | None:
        """The next message, or None after the last. If the call has a budget, a large one waits for `request_room`."""

    async def write(self, message: bytes) -> None:
        """Returns once the message has left, so it waits while the caller does not read."""


class Call(Requester):
    """Who is calling and how. Without a wire, it is a call from within this process."""

    __slots__ = (
        "_holder",
        "_origin",
        "_reply_room",
        "_request_room",
        "_user",
        "added_headers",
        "before_reply",
        "budget",
        "wire",
    )

    def __init__(
        self,
        wire: Wire | None = None,
        user: str | None = None,
        identity: Identity | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.wire, self.budget = wire, budget
        # A small call needs none of these, so they are made on demand.
        self._holder: Holder | None = None
        self._origin: tuple[str, str] | None = None
        self._request_room: Room | None = None
        self._reply_room: Room | None = None
        self.identity = identity
        self.before_reply: Callable[[], None] | None = None  # Raises if the caller has lost its access meanwhile.
        self.added_headers: dict[str, str] | None = None  # These replace the caller's own.
        self._user = user

    def header(self, name: str) -> Any:
        """The value of one metadata key (bytes if it ends in `-bin`), or None."""
        if self.added_headers and name in self.added_headers:
            return self.added_headers[name]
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
    def connection(self) -> str:
        return self.wire.connection() if self.wire and self.wire.host() != "local" else ""

    @property
    def seconds_left(self) -> float | None:
        return self.wire.seconds_left() if self.wire else None

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None:
        if self.wire:
            self.wire.set_trailers(trailers)

    # The budget

    @property
    def origin(self) -> tuple[str, str]:
        """The user and the host."""
        if self._origin is None:
            self._origin = self.user, self.wire.host() if self.wire else "local"
        return self._origin

    @property
    def holder(self) -> Holder:
        if self._holder is None:
            self._holder = Holder(self.user, self.wire.connection() if self.wire else "")
        return self._holder

    @property
    def request_room(self) -> Room:
        if self._request_room is None:
            assert self.budget
            self._request_room = Room(self.budget.requests, self.holder)
        return self._request_room

    def free_request(self) -> None:
        if self._request_room:
            self._request_room.set(0)

    def _room_for_reply(self, size: int) -> Room | None:
        if size <= SMALL_MESSAGE_BYTES_MAX or not self.budget:
            return None
        if self._reply_room is None:
            self._reply_room = Room(self.budget.replies, self.holder)
        return self._reply_room

    async def reserve(self, size: int) -> None:
        if room := self._room_for_reply(size):
            await room.wait(size)

    def charge(self, size: int) -> None:
        if (room := self._room_for_reply(size)) and not room.take(size):
            raise NoRoom(size)

    def count_reply(self, size: int) -> None:
        """Makes the call hold what a finished reply takes, whether or not there is room for it."""
        if room := self._room_for_reply(size):
            room.set(size)
        else:
            self.free_reply()

    @property
    def reply_bytes(self) -> int:
        """The room that the call holds for its reply."""
        return self._reply_room.size if self._reply_room else 0

    def free_reply(self) -> None:
        if self._reply_room:
            self._reply_room.set(0)


# Runs before each RPC. It raises to refuse the call, and may set `call.identity`.
Guard = Callable[[Method, Call], Awaitable[None]]
