"""Makes the large uploads of one connection take turns, because h2corn 2.0 cannot let many advance at once.

It queues a WINDOW_UPDATE whenever a call has taken another 256 KiB, and closes the connection if more than 64 of them
are queued. Bazel sends up to 100 files in step on one connection, so they would all reach that mark together.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from ...common.limits import KIB

T = TypeVar("T")

# A call that has taken no more than this cannot reach the mark with its next piece.
UNPACED_BYTES_MAX = 128 * KIB
_UNPACED_UPLOADS_MAX = 16
# Turns start this far apart, and overlap. One is long enough to take all that a caller may send ahead.
_GAP_SECONDS, _TURN_SECONDS = 0.001, 0.01


class _Connection:
    def __init__(self) -> None:
        self.uploads = 0
        self.starting = asyncio.Lock()


_connections: WeakValueDictionary[Hashable, _Connection] = WeakValueDictionary()


class Upload(Generic[T]):
    def __init__(self, connection: Hashable, receive: Callable[[], Awaitable[T]]) -> None:
        self._connection = _connections.setdefault(connection, _Connection())
        self._connection.uploads += 1
        self._receive = receive
        self._turn_ends_at = 0.0

    def close(self) -> None:
        self._connection.uploads -= 1

    async def receive(self) -> T:
        loop, connection = asyncio.get_running_loop(), self._connection
        while connection.uploads > _UNPACED_UPLOADS_MAX:
            if loop.time() >= self._turn_ends_at:
                await connection.starting.acquire()
                loop.call_later(_GAP_SECONDS, connection.starting.release)
                self._turn_ends_at = loop.time() + _TURN_SECONDS
            # h2corn loses nothing when a wait for a piece is cancelled.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._turn_ends_at):
                    return await self._receive()
        return await self._receive()
