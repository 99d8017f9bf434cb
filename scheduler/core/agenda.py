"""Holds what the core has yet to do: effects to hand over, and timers to run."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from .effects import Effect

T = TypeVar("T")

STALLS_REMEMBERED_MAX = 1000


class Agenda:
    """The effects that the engine has not taken yet, and one heap of timers.

    A timer is not cancelled. Its callback checks whether it still applies.
    """

    def __init__(self) -> None:
        self._effects: list[Effect] = []
        self.emit: Callable[[Effect], None] = self._effects.append
        self._away_until = 0.0
        self._stalls: deque[tuple[float, float]] = deque(maxlen=STALLS_REMEMBERED_MAX)  # Each one's end and length.
        self._timers: list[tuple[float, int, Callable[[Any, float], None], Any]] = []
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
            if not self._timers or self._timers[0][0] > now:
                return False
            _, _, callback, subject = heapq.heappop(self._timers)
            callback(subject, now)
        return True

    @property
    def timers(self) -> int:
        return len(self._timers)

    def drop_timers(self, callback: Callable[[T, float], None], is_needed: Callable[[T], bool]) -> None:
        """Forgets those timers of one kind that no longer apply. It looks at every timer."""
        self._timers = [timer for timer in self._timers if timer[2] != callback or is_needed(timer[3])]
        heapq.heapify(self._timers)

    # Time in which the server could hear nobody

    def note_outage(self, now: float) -> None:
        self._away_until = now
        self._stalls.clear()

    def note_stall(self, now: float, seconds: float) -> None:
        self._stalls.append((now, seconds))

    def counted_from(self, since: float) -> float:
        """When a wait that began at `since` counts as having begun: after the last outage, and later by each stall."""
        start = since = max(since, self._away_until)
        for ended_at, seconds in reversed(self._stalls):
            if ended_at <= since:
                break
            start += min(seconds, ended_at - since)
        return start
