"""What the core asks of the shell, and the deadlines that it keeps for itself."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeVar

from .model import Batch, Bot, Holds, Job

T = TypeVar("T")


class BotEvent(NamedTuple):
    bot_id: str
    at: float
    kind: str
    detail: str = ""


@dataclass(slots=True)
class Effects:
    """What changed since the last `Scheduler.settle`. None stands for something to delete."""

    jobs: dict[int, Job] = field(default_factory=dict)  # To store, and to tell watchers of.
    bots: dict[str, Bot | None] = field(default_factory=dict)
    holds: dict[str, Holds | None] = field(default_factory=dict)
    batches: dict[int, Batch | None] = field(default_factory=dict)
    events: list[BotEvent] = field(default_factory=list)
    woken: dict[str, None] = field(default_factory=dict)  # Ids of bots whose open update has news.


class Agenda:
    """The effects so far, and one heap of deadlines.

    A timer is never cancelled: its callback checks whether it still applies.
    """

    def __init__(self) -> None:
        self.effects = Effects()
        self._timers: list[tuple[float, int, Callable[[Any, float], None], Any]] = []
        self._order = count()

    def take_effects(self) -> Effects:
        effects, self.effects = self.effects, Effects()
        return effects

    def at(self, when: float, callback: Callable[[T, float], None], subject: T) -> None:
        heapq.heappush(self._timers, (when, next(self._order), callback, subject))

    def run_due(self, now: float, steps_max: int) -> bool:
        """Returns whether more is due."""
        for _ in range(steps_max):
            if not self._timers or self._timers[0][0] > now:
                return False
            _, _, callback, subject = heapq.heappop(self._timers)
            callback(subject, now)
        return True
