"""Waiting time against bot-hours over one day, for fixed fleets and for bots on demand. `policy.py` prints it.

The real core runs in virtual time. A bot costs from its start command until its stop, and is ready BOOT_SECONDS after
the start. A new bot's empty cache costs nothing here.
"""

import heapq
import random
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from benchmarks.core import NO_REQUEST
from benchmarks.reports import report_success
from matchyard.common.needs.vocabulary import Vocabulary
from matchyard.scheduler.core.effects import LeaseGranted, RunBotCommand
from matchyard.scheduler.core.model import Bot, BotStatus, Demand, Job, Policy
from matchyard.scheduler.core.offers import parse_offer
from matchyard.scheduler.core.scaling.entries import OnDemand
from matchyard.scheduler.core.scheduler import Scheduler

HOUR, BOOT_SECONDS, IN_FLIGHT_MAX = 3600, 90, 200
OFFER = parse_offer([], Vocabulary(), configs=[("capacity", "8")])


def _on_demand(bots_min: int, idle_minutes: int) -> OnDemand:
    return OnDemand("", OFFER, ("start",), ("stop",), bots_min, 24, idle_minutes * 60)


# A number of fixed bots, or an entry.
FLEETS: dict[str, int | OnDemand] = {
    "fixed, 4": 4,
    "fixed, 24": 24,
    "0 to 24, idle 2m": _on_demand(0, 2),
    "0 to 24, idle 10m": _on_demand(0, 10),
    "2 to 24, idle 2m": _on_demand(2, 2),
}
# The hour at which each burst of large builds begins, and how many begin within a quarter of an hour.
BURSTS = [(2, 4), (9.5, 3), (11, 5), (14, 3), (15.5, 4), (17, 6)]
SMALL_BUILDS, OFFICE_HOURS = 200, (9, 18)


@dataclass
class Build:
    kind: str
    starts_at: float
    actions: deque[float]  # The seconds of those that have yet to be submitted.
    in_flight: int = 0
    ends_at: float = 0.0


def workload(seed: int) -> Iterator[Build]:
    rng = random.Random(seed)

    def actions(number: int, median: float) -> deque[float]:
        return deque(min(median * rng.lognormvariate(0, 0.8), 120) for _ in range(number))

    for hour, number in BURSTS:
        for _ in range(number):
            yield Build("large", (hour + rng.uniform(0, 0.25)) * HOUR, actions(1000, 12))
    for _ in range(SMALL_BUILDS):
        yield Build("small", rng.uniform(*OFFICE_HOURS) * HOUR, actions(10, 3))


class Day:
    def __init__(self, fleet: int | OnDemand, seed: int, hours: float) -> None:
        self.builds = [build for build in workload(seed) if build.starts_at < hours * HOUR]
        self.waits: list[float] = []
        self.bot_seconds = 0.0
        self._now, self._end, self._numbers = 0.0, hours * HOUR, count(1)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._origins: dict[int, tuple[Build, float]] = {}
        entries = {"burst": fleet} if isinstance(fleet, OnDemand) else {}
        self._core = Scheduler(Policy(bot_timeout=100 * HOUR), lambda: str(next(self._numbers)), entries)
        if entries:
            self._at(0, self._tick)
        for number in range(fleet if isinstance(fleet, int) else 0):
            self.bot_seconds += self._end
            self._connect(f"bot-{number}")
        for build in self.builds:
            self._at(build.starts_at, partial(self._advance, build))

    def run(self) -> None:
        while self._events:
            self._now, _, event = heapq.heappop(self._events)
            event()
        assert all(build.starts_at < build.ends_at <= self._end for build in self.builds), "some build did not end"

    def _at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._numbers), event))

    def _tick(self) -> None:
        self._core.tick(self._now)
        self._settle()
        if self._now + 1 < self._end:
            self._at(self._now + 1, self._tick)

    def _settle(self) -> None:
        for effect in self._core.settle(self._now):
            if isinstance(effect, LeaseGranted):
                self.waits.append(self._now - effect.job.submitted_at)
                self._at(self._now + self._origins[effect.job.id][1], partial(self._finish, effect.job))
            elif isinstance(effect, RunBotCommand):
                self._at(self._now, partial(self._stop if effect.is_stop else self._start, effect.bot_id))

    def _start(self, bot_id: str) -> None:
        self.bot_seconds += self._end - self._now
        self._core.scaler.lifecycle.start_ended(bot_id, None, self._now)
        self._at(self._now + BOOT_SECONDS, partial(self._connect, bot_id))

    def _connect(self, bot_id: str) -> None:
        bot = self._core.sessions.register(Bot(bot_id, "", OFFER, f"session-{next(self._numbers)}"), self._now)
        self._core.sessions.update(bot, None, None, (), self._now)
        self._settle()

    def _stop(self, bot_id: str) -> None:
        bot = self._core.fleet.bots[bot_id]
        assert not bot.leases, "a busy bot was stopped"
        self.bot_seconds -= self._end - self._now
        self._core.sessions.update(bot, BotStatus.BOT_TERMINATING, None, (), self._now)
        self._core.scaler.lifecycle.stop_ended(bot_id, None, self._now)

    def _advance(self, build: Build) -> None:
        if not (build.in_flight or build.actions):
            build.ends_at = self._now
        while build.actions and build.in_flight < IN_FLIGHT_MAX:
            job = Job(next(self._numbers), Demand(), group=str(build.starts_at), request=NO_REQUEST)
            self._origins[job.id] = build, build.actions.popleft()
            build.in_flight += 1
            self._core.jobs.submit([job], self._now)
            self._settle()

    def _finish(self, job: Job) -> None:
        report_success(self._core, job, self._now)
        self._settle()
        build, _ = self._origins.pop(job.id)
        build.in_flight -= 1
        self._advance(build)


def measure(fleet: str, seeds: int, hours: float = 24) -> dict[str, float]:
    """Means over the seeds' days, from midnight until `hours`."""
    times, waits, bot_hours = defaultdict(list), [], []
    for seed in range(seeds):
        day = Day(FLEETS[fleet], seed, hours)
        day.run()
        waits += day.waits
        bot_hours.append(day.bot_seconds / HOUR)
        for build in day.builds:
            times[build.kind].append(build.ends_at - build.starts_at)
    return {
        "bot-hours": statistics.mean(bot_hours),
        "wait": statistics.mean(waits),
        "wait p95": statistics.quantiles(waits, n=20)[-1],
        **{f"{kind} build": statistics.mean(seconds) for kind, seconds in times.items()},
    }
