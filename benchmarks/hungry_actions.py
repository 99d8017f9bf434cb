"""The policy benchmark's second workload: what learning gains when a few actions need much memory and state none.

The real core runs in virtual time. The kernel is a model: an action takes all of its memory a third of the way through,
and if its bot then has too little, the largest action there is killed. Nothing slows down beforehand, as it would on a
real host. The client submits a failed action again at once, which is kinder than starting the build again.
"""

import heapq
import random
import statistics
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.core import NO_REQUEST
from matchyard.common.limits import GIB, MIB
from matchyard.common.needs.vocabulary import MEMORY, Vocabulary
from matchyard.protos.dialect import KILLED_BY_KERNEL
from matchyard.scheduler.core.effects import JobEnded, LeaseGranted
from matchyard.scheduler.core.model import Bot, Demand, Job, Lease, LeaseState, Outcome, Policy, Report, State, Usage
from matchyard.scheduler.core.offers import parse_offer
from matchyard.scheduler.core.placement.expected_memory import ExpectedMemory
from matchyard.scheduler.core.placement.run_history import RunHistory
from matchyard.scheduler.core.scheduler import Scheduler

BOTS, SLOTS, BOT_BYTES = 4, 8, 16 * GIB
BUILDS = 6
TITLE = f"{BOTS} bots of {BOT_BYTES // GIB} GiB, {BUILDS} builds"

# The methods that have to give a constant answer for a policy to be off.
_LEARNING, _RERUNNING = (RunHistory, "expected_memory_bytes", 0), (ExpectedMemory, "may_run_again", False)
VARIANTS = {"memory unknown": [_LEARNING, _RERUNNING], "running again only": [_LEARNING], "Matchyard": []}


class Action(NamedTuple):
    target: str
    seconds: float
    memory_bytes: int


def stages(rng: random.Random) -> list[list[Action]]:
    """Compiles, then links of which 12 need a third to a half of a bot, then tests."""

    def targets(name: str, number: int, seconds: float, least: int, most: int) -> list[Action]:
        return [
            Action(f"//{name}:{i}", seconds * rng.lognormvariate(0, 0.4), rng.randint(least, most))
            for i in range(number)
        ]

    return [
        targets("compile", 500, 5, 100 * MIB, 600 * MIB),
        targets("link", 28, 6, 200 * MIB, GIB) + targets("large-link", 12, 40, BOT_BYTES // 3, BOT_BYTES // 2),
        targets("test", 100, 10, 50 * MIB, 500 * MIB),
    ]


class Simulation:
    """Runs one build after another, with nothing cached."""

    def __init__(self, seed: int) -> None:
        self._rng, self._now, self._numbers = random.Random(seed), 0.0, count(1)
        self._stages = stages(self._rng)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._core = Scheduler(Policy(), lambda: str(next(self._numbers)))
        self._actions: dict[int, Action] = {}
        self._grown: dict[Bot, dict[Lease, int]] = {}
        self._tally: Counter[str] = Counter()
        offer = parse_offer([(MEMORY, str(BOT_BYTES))], Vocabulary(), configs=[("capacity", str(SLOTS))])
        for i in range(BOTS):
            bot = self._core.sessions.register(Bot(f"bot-{i}", "", offer, f"session-{i}"), 0)
            self._core.sessions.update(bot, None, None, (), 0)
            self._grown[bot] = {}

    def build(self) -> dict[str, float]:
        started, self._tally = self._now, Counter(kills=0, failures=0)
        for stage in self._stages:
            for action in self._rng.sample(stage, len(stage)):
                seconds, size = (one * self._rng.uniform(0.95, 1.05) for one in action[1:])
                self._submit(Action(action.target, seconds, int(size)))
            while self._core.jobs.live:
                self._now, _, event = heapq.heappop(self._events)
                event()
        return {"seconds": self._now - started, **self._tally}

    def _submit(self, action: Action) -> None:
        job = Job(next(self._numbers), Demand(), target=action.target, request=NO_REQUEST)
        self._actions[job.id] = action
        self._core.jobs.submit([job], self._now)
        self._settle()

    def _settle(self) -> None:
        for effect in self._core.settle(self._now):
            if isinstance(effect, LeaseGranted):
                lease, seconds = effect.job.lease, self._actions[effect.job.id].seconds
                for share, event in ((1 / 3, self._grow), (1, self._finish)):
                    heapq.heappush(
                        self._events, (self._now + share * seconds, next(self._numbers), partial(event, lease))
                    )
            elif isinstance(effect, JobEnded):
                action = self._actions.pop(effect.job.id)
                if effect.job.state == State.FAILED:
                    self._tally["failures"] += 1
                    self._submit(action)

    def _grow(self, lease: Lease) -> None:
        grown = self._grown[lease.bot]
        grown[lease] = self._actions[lease.job.id].memory_bytes
        if (excess := sum(grown.values()) - BOT_BYTES) > 0:
            # The one that was growing had not got all that it wanted.
            reached = grown | {lease: grown[lease] - excess}
            victim = max(reached, key=reached.__getitem__)
            self._tally["kills"] += 1
            del grown[victim]
            self._report(victim, 137, Usage(0.0, reached[victim], KILLED_BY_KERNEL))
            if victim is not lease:
                self._grow(lease)

    def _finish(self, lease: Lease) -> None:
        if size := self._grown[lease.bot].pop(lease, 0):
            self._report(lease, 0, Usage(0.0, size))

    def _report(self, ended: Lease, exit_code: int, usage: Usage) -> None:
        sessions = self._core.sessions
        others = [
            Report(one.id, LeaseState.ACTIVE) for one in sessions.answer(ended.bot, self._now) if one is not ended
        ]
        report = Report(ended.id, LeaseState.COMPLETED, Outcome(exit_code=exit_code), usage=usage)
        sessions.update(ended.bot, None, None, [report, *others], self._now)
        self._settle()


def measure(off: Collection[tuple[type, str, object]], seeds: int) -> dict[str, float]:
    """The means for a farm's first build, when nothing is known, and for each later one."""
    first, later = [], []
    with ExitStack() as stack:
        for owner, method, answer in off:
            stack.enter_context(patch.object(owner, method, lambda *_, answer=answer: answer))
        for seed in range(seeds):
            simulation = Simulation(seed)
            first.append(simulation.build())
            later += [simulation.build() for _ in range(BUILDS - 1)]
    return {
        f"{name} {figure}": statistics.mean(build[figure] for build in builds)
        for name, builds in (("first", first), ("later", later))
        for figure in ("kills", "failures", "seconds")
    }
