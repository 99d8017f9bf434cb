"""Holds what the core has yet to do: effects to hand over, and timers to run."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from .effects import Effect

T = TypeVar("T")

STALLS_REMEMBERED_MAX = 1000
TIMERS_SIFTED_PER_STEP = 2000

_Timer = tuple[float, int, Callable[[Any, float], None], Any]


class Agenda:
    """The effects that the engine has not taken yet, and one heap of timers.

    A timer is not cancelled. Its callback checks whether it still applies.
    """

    def __init__(self) -> None:
        self._effects: list[Effect] = []
        self.emit: Callable[[Effect], None] = self._effects.append
        self._away_until = 0.0
        self.back_at = 0.0  # When the server last came back, from a restart, an outage or a stall.
        # Each one's end and length, and whether it was long.
        self._stalls: deque[tuple[float, float, bool]] = deque(maxlen=STALLS_REMEMBERED_MAX)
        self._timers: list[_Timer] = []
        self._unsifted: list[_Timer] = []  # A second heap, which `drop_timers` empties into the first.
        self._is_needed: Callable[[_Timer], bool] = bool
        self._order = count()

    def take_effects(self) -> list[Effect]:
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def at(self, when: float, callback: Callable[[T, float], None], subject: T) -> None:
        heapq.heappush(self._timers, (when, next(self._order), callback, subject))

    def run_due(self, now: float, steps_max: int) -> bool:
        """Runs up to `steps_max` timers, and returns whether more may be due."""
        for _ in range(steps_max):
            heap, other = self._timers, self._unsifted
            if other and not (heap and heap[0] < other[0]):
                heap = other
            if not heap or heap[0][0] > now:
                self._sift()
                return False
            _, _, callback, subject = heapq.heappop(heap)
            callback(subject, now)
        return True

    @property
    def timers(self) -> int:
        return len(self._timers) + len(self._unsifted)

    def drop_timers(self, callback: Callable[[T, float], None], is_needed: Callable[[T], bool]) -> None:
        """Forgets those timers of one kind that no longer apply: some now, and more with each `run_due`."""
        if not self._unsifted:
            self._timers, self._unsifted = [], self._timers
            self._is_needed = lambda timer: timer[2] != callback or is_needed(timer[3])
        self._sift()

    def _sift(self) -> None:
        # A heap that loses its last members is still a heap.
        for timer in filter(self._is_needed, self._unsifted[-TIMERS_SIFTED_PER_STEP:]):
            heapq.heappush(self._timers, timer)
        del self._unsifted[-TIMERS_SIFTED_PER_STEP:]

    # Time in which the server could hear nobody

    def note_outage(self, now: float) -> None:
        self._away_until = self.back_at = now
        self._stalls.clear()

    def note_stall(self, now: float, seconds: float, *, is_long: bool) -> None:
        self.back_at = now
        self._stalls.append((now, seconds, is_long))

    def counted_from(self, since: float) -> float:
        """When a wait that began at `since` counts as having begun.

        That is after the last outage and the wait's first long stall, and later by the length of each stall since.
        """
        start = since = max(since, self._away_until)
        stalled = stalled_since_start = 0.0
        for ended_at, seconds, is_long in reversed(self._stalls):
            if ended_at <= since:
                break
            if is_long:
                start, stalled_since_start = ended_at, stalled
            stalled += min(seconds, ended_at - since)
        return start + (stalled if start == since else stalled_since_start)
