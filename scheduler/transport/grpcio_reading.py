"""Keeps grpcio's reading of requests within the budget.

grpcio tells a message's size only once it has all of it, and a read cannot be paused. So a caller may have only a few
reads under way for each RPC. A small message has arrived before it is read, and so is through at once. A large one
that finds no room waits in a file, so that it does not keep the small ones behind it from being read.
"""

import asyncio
import contextlib
import tempfile
import time
from collections import deque
from collections.abc import Callable

import psutil

from ...common.budget import Room
from ...common.limits import MIB
from .call import Call

READS_PER_CALLER_MAX = 2
# A read that has taken this long stops counting, unless the server's memory shows that much is arriving.
SLOW_SECONDS = 0.2
_ARRIVING_BYTES = 16 * MIB
# A read that has taken this long stops counting in any case.
STALLED_SECONDS = 5.0
_CHECK_EVERY_SECONDS = 0.05
_HUGE_BYTES = 8 * MIB


class ReadTurns:
    """Limits the reads of one RPC. Callers that share a token are told apart by their hosts."""

    def __init__(self) -> None:
        self._started: dict[Call, float] = {}
        self._queues: dict[tuple[str, str], deque[tuple[Call, asyncio.Future[None]]]] = {}
        self._newest_is_next = False
        self._memory: deque[int] = deque(maxlen=int(STALLED_SECONDS / _CHECK_EVERY_SECONDS))

    def take(self, call: Call) -> bool:
        if len(self._started) >= READS_PER_CALLER_MAX:
            origin = call.origin
            if sum(other.origin == origin for other in self._started) >= READS_PER_CALLER_MAX:
                return False
        self._started[call] = time.monotonic()
        return True

    async def wait(self, call: Call) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(call.origin, deque()).append((call, turn))
        if not self._memory:
            self._check()
        await turn

    def keep(self, call: Call) -> None:
        """Lets the turn last until `end`, however long that takes."""
        if call in self._started:
            self._started[call] = float("inf")

    def end(self, call: Call, size: int = 0) -> None:
        """`size` is that of the message that was read. A burst of huge ones goes on with one turn less."""
        if self._started.pop(call, None) is None or not self._queues or not (queue := self._queues.get(call.origin)):
            return
        if size > _HUGE_BYTES and any(other.origin == call.origin for other in self._started):
            return
        # Every other turn goes to the newest call, so that a small one does not wait for a whole burst of large ones.
        self._newest_is_next = not self._newest_is_next
        while queue:
            following, turn = queue.pop() if self._newest_is_next else queue.popleft()
            if not turn.cancelled():
                self._started[following] = time.monotonic()
                turn.set_result(None)
                break
        if not queue:
            del self._queues[call.origin]

    def _check(self) -> None:
        if not self._queues:
            self._memory.clear()
            return
        self._memory.append(psutil.Process().memory_info().rss)
        is_arriving = self._memory[-1] - min(self._memory) > _ARRIVING_BYTES
        too_old = time.monotonic() - (STALLED_SECONDS if is_arriving else SLOW_SECONDS)
        for call in [call for call, started in self._started.items() if started < too_old]:
            self.end(call)
        asyncio.get_running_loop().call_later(_CHECK_EVERY_SECONDS, self._check)


async def wait_for_room(message: list[bytes], call: Call, on_parked: Callable[[], None]) -> bytes:
    """Returns the one message in the list once it has room. If the disk cannot take it meanwhile, it stays in memory.

    The list has to be the only reference to the message.
    """
    assert call.budget
    size, folder, on_disk = len(message[0]), call.budget.folder, Room(call.budget.parked, call.holder)
    with contextlib.ExitStack() as stack:
        if on_disk.take(size):
            stack.callback(on_disk.set, 0)
            with contextlib.suppress(OSError):
                file = await asyncio.to_thread(lambda: tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
                stack.callback(asyncio.get_running_loop().run_in_executor, None, _close, file.close)
                await asyncio.to_thread(lambda: (file.write(message[0]), file.seek(0)))
                message.clear()
                on_parked()
        await call.request_room.wait(size)
        return message.pop() if message else await asyncio.to_thread(file.read, size)


def _close(close: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):  # A full disk refuses the last of the buffer once more.
        close()
