"""Makes timers cheap that are set for many seconds, and nearly always cancelled at once, such as a call's deadline."""

import asyncio
from collections.abc import Callable

# A timer is handed to the event loop within this time, unless it has been cancelled by then.
DEFERRED_SECONDS_MAX = 0.5


class DeferredTimer:
    __slots__ = ("_deferred", "handle")

    def __init__(self, deferred: dict["DeferredTimer", tuple[float, Callable[[], object]]]) -> None:
        self._deferred = deferred
        self.handle: asyncio.TimerHandle | None = None

    def cancel(self) -> None:
        if self.handle:
            self.handle.cancel()
        else:
            self._deferred.pop(self, None)


Timer = DeferredTimer | asyncio.TimerHandle


class Timers:
    """Its timers fire when the event loop's own would. It serves one loop."""

    def __init__(self) -> None:
        self._deferred: dict[DeferredTimer, tuple[float, Callable[[], object]]] = {}
        self._is_handover_due = False

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        loop = asyncio.get_running_loop()
        if seconds <= DEFERRED_SECONDS_MAX:
            return loop.call_later(seconds, callback)
        if not self._is_handover_due:
            self._is_handover_due = True
            loop.call_later(DEFERRED_SECONDS_MAX, self._hand_over)
        self._deferred[timer := DeferredTimer(self._deferred)] = loop.time() + seconds, callback
        return timer

    def _hand_over(self) -> None:
        self._is_handover_due, loop = False, asyncio.get_running_loop()
        for timer, (due_at, callback) in self._deferred.items():
            timer.handle = loop.call_at(due_at, callback)
        self._deferred.clear()
