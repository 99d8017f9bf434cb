"""Makes work on builds give way to the server's other work."""

import asyncio
import time

_PAUSE_SECONDS = 0.002
# The event loop is busy if it has worked for more than this share of a pause.
_BUSY_SHARE = 0.3
# While it is busy, builds wait this many times as long as they work.
_WAITS_PER_WORK = 19


class IdleTurns:
    """All who share one take turns, so that together they get a twentieth of a busy server, and most of an idle one."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self, work_seconds: float) -> None:
        """Call this after each short step, with the CPU time that it took."""
        async with self._lock:
            give_up_at = time.monotonic() + work_seconds * _WAITS_PER_WORK
            while (started := time.monotonic()) < give_up_at:
                worked = time.thread_time()
                await asyncio.sleep(_PAUSE_SECONDS)
                if time.thread_time() - worked < _BUSY_SHARE * (time.monotonic() - started):
                    return
