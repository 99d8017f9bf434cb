"""Makes work on builds give way to the server's other work."""

import asyncio
import time

_PAUSE_SECONDS = 0.002
# Between these shares of the event loop's time in other work, builds go from never waiting to waiting the most.
_IDLE_SHARE, _BUSY_SHARE = 0.2, 0.5
_WAITS_PER_WORK_MAX = 29
# A busy server is idle now and then, so each pause counts only this much.
_PAUSE_WEIGHT = 0.1


class IdleTurns:
    """All who share one take turns, so that together they get a thirtieth of a busy server, and most of an idle one."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._others_share = 0.0

    def _waits_per_work(self) -> float:
        busyness = (self._others_share - _IDLE_SHARE) / (_BUSY_SHARE - _IDLE_SHARE)
        return _WAITS_PER_WORK_MAX * min(max(busyness, 0), 1) ** 2

    async def wait(self, work_seconds: float) -> None:
        """Call this after each short step, with the CPU time that it took."""
        async with self._lock:
            began = now = time.monotonic()
            while now == began or now - began < work_seconds * self._waits_per_work():
                paused_at, worked = now, time.thread_time()
                await asyncio.sleep(_PAUSE_SECONDS)
                now = time.monotonic()
                share = (time.thread_time() - worked) / max(now - paused_at, _PAUSE_SECONDS)
                self._others_share += _PAUSE_WEIGHT * (share - self._others_share)
