"""What the core tells the engine, and the timers that the core keeps for itself.

The core never stores, sends or waits. Each decision becomes an effect, and the engine acts on the effects in order.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from .model import Attempt, Batch, Bot, Holds, Job

T = TypeVar("T")


@dataclass(slots=True)
class JobAccepted:
    job: Job


@dataclass(slots=True)
class JobChanged:
    """The job's callers, priority or place have changed, or it waits again after an attempt."""

    job: Job


@dataclass(slots=True)
class LeaseGranted:
    job: Job
    waited_seconds: float
    previous_attempt: Attempt | None


@dataclass(slots=True)
class JobEnded:
    """This comes exactly once for each job."""

    job: Job
    fills_cache: bool


@dataclass(slots=True)
class ResultAdded:
    """A cancelled job has gained what its command wrote before it was gone."""

    job: Job


@dataclass(slots=True)
class BatchChanged:
    batch_id: int
    batch: Batch | None  # None once its last job has ended.


@dataclass(slots=True)
class BotChanged:
    bot_id: str
    bot: Bot | None  # None once it has been dead for so long that it is forgotten.


@dataclass(slots=True)
class HoldsChanged:
    bot_id: str
    holds: Holds | None  # None if nothing is held any more.


@dataclass(slots=True)
class BotEvent:
    """A line for the bot's history."""

    bot_id: str
    at: float
    kind: str
    detail: str = ""


@dataclass(slots=True)
class AnswerBot:
    """If the bot has an update open, it has to be answered now."""

    bot_id: str


Effect = (
    JobAccepted
    | JobChanged
    | LeaseGranted
    | JobEnded
    | ResultAdded
    | BatchChanged
    | BotChanged
    | HoldsChanged
    | BotEvent
    | AnswerBot
)


class Agenda:
    """The effects that the engine has not taken yet, and one heap of timers.

    A timer is never cancelled. Its callback checks whether it still applies.
    """

    def __init__(self) -> None:
        self._effects: list[Effect] = []
        self.emit: Callable[[Effect], None] = self._effects.append
        self.timeouts_count_from = 0.0  # The server was away until then, so no timeout counts the time before.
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
