"""The server's budget for bytes in flight. `docs/limits.md` describes it as users meet it.

The budget has one pool for each stage of a call. A call waits for them only in the order requests, replies, windows,
and gives up what it has of a pool before it waits for more of the same. Nothing waits for `streams` or `parked`: a
call that gets no room there takes a slower way. A download waits for its turn before it holds anything. So calls
cannot wait for each other in a circle.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .errors import Unavailable
from .limits import GIB, KIB, MIB

# A message up to this size is not counted, and never waits.
SMALL_MESSAGE_BYTES_MAX = 128 * KIB
# A stream that has no room moves this much at a time.
SMALL_PIECE_BYTES = 64 * KIB
DOWNLOADS_MAX = 1800
# An open upload or a waiting request holds a receive window, which only a refusal frees. A cold build opens hundreds.
UPLOADS_MAX = 8000
WAITING_PER_CONNECTION_MAX = 2000

# A stream asks this whether it may hold so many bytes. If not, it moves small pieces.
HasRoom = Callable[[int], bool]


def any_room(size: int) -> bool:
    return True


def no_room(size: int) -> bool:
    return False


class Holder(NamedTuple):
    user: str
    connection: str


class NoRoom(Exception):
    """A reply has outgrown its room. The call is made again once there is room for `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size


class Pool:
    """Of what others leave, a user may hold a half and a connection a quarter, or else one amount of any size.

    Each connection has a queue of its own, and the queues take turns.
    """

    def __init__(self, limit: int, waiting_max: int | None = None) -> None:
        self.limit, self.waiting_max = limit, waiting_max
        self.used = self.peak = 0
        self._held: Counter[str | Holder] = Counter()
        self._queues: dict[Holder, deque[tuple[Room, int, asyncio.Future[None]]]] = {}

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def _fits(self, room: "Room", size: int) -> bool:
        free = self.limit - self.used + room.size
        of_user, of_connection = self._held[room.holder.user] - room.size, self._held[room.holder] - room.size
        return (
            size <= free
            and (not of_user or of_user + size <= (of_user + free) // 2)
            and (not of_connection or of_connection + size <= (of_connection + free) // 4)
        )

    def _set(self, room: "Room", size: int) -> None:
        change, room.size = size - room.size, size
        self.used += change
        self.peak = max(self.peak, self.used)
        for key in (room.holder.user, room.holder):
            self._held[key] += change
            if not self._held[key]:
                del self._held[key]

    def _serve_queues(self) -> None:
        turns = deque(self._queues)
        while turns:
            holder = turns.popleft()
            room, size, granted = self._queues[holder][0]
            if not granted.cancelled():
                if not self._fits(room, size):
                    continue
                self._set(room, size)
                granted.set_result(None)
            queue = self._queues.pop(holder)
            queue.popleft()
            if queue:
                self._queues[holder] = queue
                turns.append(holder)


class Room:
    """What one call holds of one pool. Each method takes the whole size that the call needs, not an increase."""

    __slots__ = ("_pool", "holder", "size")

    def __init__(self, pool: Pool, holder: Holder) -> None:
        self._pool, self.holder, self.size = pool, holder, 0

    def take(self, size: int) -> bool:
        """Takes the room if it is free now, and says whether the call has it."""
        pool = self._pool
        if size > self.size:
            if (not self.size and self.holder in pool._queues) or not pool._fits(self, size):
                return False
            pool._set(self, size)
        return True

    async def wait(self, size: int) -> None:
        pool, size = self._pool, min(size, self._pool.limit)
        if self.take(size):
            return
        if pool.waiting_max is not None and len(pool._queues.get(self.holder, ())) >= pool.waiting_max:
            raise Unavailable(f"{pool.waiting_max:,} large requests are waiting on this connection: try again")
        entry = self, size, asyncio.get_running_loop().create_future()
        pool._set(self, 0)
        pool._queues.setdefault(self.holder, deque()).append(entry)
        pool._serve_queues()
        try:
            await entry[2]
        except asyncio.CancelledError:
            if entry in (queue := pool._queues.get(self.holder, deque())) and queue[0] is not entry:
                queue.remove(entry)
            self.set(0)
            raise

    def set(self, size: int) -> None:
        """Gives room back, or counts bytes that are in memory already, whether or not they fit."""
        self._pool._set(self, size)
        self._pool._serve_queues()


class Budget:
    def __init__(self, folder: Path | None = None) -> None:
        # Each pool is twice the largest message, so that one user's half never keeps out another's message.
        self.requests = Pool(128 * MIB, WAITING_PER_CONNECTION_MAX)
        self.replies = Pool(128 * MIB)
        self.streams = Pool(128 * MIB)  # The buffers of uploads and downloads.
        self.windows = Pool(128 * MIB)  # The zstd windows of uploads that are decoded after their last byte.
        self.parked = Pool(4 * GIB)  # Requests that wait in files, in `folder`.
        self.folder = folder
        # This counts downloads and not bytes. Each holds a file and some buffers even if `streams` has no room for it.
        self.downloads = Pool(DOWNLOADS_MAX)
        self.uploads = Pool(UPLOADS_MAX)

    def pools(self) -> dict[str, Pool]:
        """Those that count bytes."""
        return {name: getattr(self, name) for name in ("requests", "replies", "streams", "windows", "parked")}
