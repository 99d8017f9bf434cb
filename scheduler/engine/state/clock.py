"""Provides the time that the core is told, and decides when to believe a system clock that has jumped."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

# Unlike `time.monotonic`, this counts while a laptop sleeps. On macOS, CLOCK_MONOTONIC does.
_steady = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

DRIFT_SECONDS_MAX = 5.0  # A larger difference from the system's clock is a jump.
SLOWED_SECONDS_PER_LOOK = 0.01
JUMP_IGNORED_SECONDS = 300.0
DAY_SECONDS = 86400.0
# After a start this far from the last stored date, either the server was away or the clock is wrong.
DOUBTED_GAP_SECONDS = 7 * DAY_SECONDS
DOUBTED_FOR_SECONDS = 3600.0


class Jump(NamedTuple):
    """A jump that the clock is about to follow. Stored dates move with it, so that no timeout is changed."""

    seconds: float
    since: float = 0.0  # Only dates after this one move.
    wrong_since: float | None = None  # If the jump is a correction, the jobs that ended after this move too.


class Clock:
    """Seconds since the epoch. It runs steadily whatever is done to the system's clock, until `follow` is called."""

    def __init__(self) -> None:
        self._offset = _system_offset()
        self._earlier_offset: float | None = None
        self._latest = self._set_at = time.time()
        self._jumped_at: float | None = None
        self._doubted_until = self._trims_from = self._moves_since = 0.0

    def __call__(self) -> float:
        return max(_steady() + self._offset, self._latest)

    async def settled(self) -> None:
        """Returns once the clock can be trusted to say what is old enough to delete."""
        await asyncio.sleep(max(self._trims_from - _steady(), 0))

    def note_gap(self, seconds: float) -> None:
        """Takes in how long before the start the last date was stored. It is negative if that date has yet to come."""
        if not -JUMP_IGNORED_SECONDS < seconds < DOUBTED_GAP_SECONDS:
            self._doubted_until = self._trims_from = _steady() + DOUBTED_FOR_SECONDS
            self._moves_since = self._set_at if seconds > 0 else 0.0

    def look(self) -> Jump | None:
        """Follows the system's clock through small changes. Returns a jump once it has to be followed too."""
        now, offset, self._latest = _steady(), _system_offset(), self()
        seconds = offset - self._offset
        if abs(seconds) <= DRIFT_SECONDS_MAX:
            self._offset += max(seconds, -SLOWED_SECONDS_PER_LOOK)
            self._jumped_at = None
            return None
        if self._jumped_at is None:  # One reading proves nothing: the process may have been stopped within it.
            self._jumped_at = now
            return None
        is_undone = self._earlier_offset is not None and abs(offset - self._earlier_offset) < abs(seconds) / 10
        if is_undone or now < self._doubted_until:
            return Jump(seconds, self._moves_since, self._set_at if seconds < 0 else None)
        return Jump(seconds) if now - self._jumped_at > JUMP_IGNORED_SECONDS else None

    def follow(self, jump: Jump) -> None:
        """Call this only between one core and the next, because the time may run backwards."""
        self._earlier_offset, self._offset = self._offset, self._offset + jump.seconds
        self._latest = self._set_at = _steady() + self._offset
        self._jumped_at, self._doubted_until, self._moves_since = None, 0.0, 0.0
        self._trims_from = _steady() + min(max(jump.seconds, 0), DAY_SECONDS)


def _system_offset() -> float:
    return time.time() - _steady()
