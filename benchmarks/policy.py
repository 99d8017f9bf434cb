"""Whether each scheduling policy earns its place, on a simulated mixed fleet with a build-like workload.

The real core runs in virtual time, so the figures do not depend on the machine. The baseline is first fit in
priority order: the same core with every policy off. The workload is a model. In particular, an action is taken to
spend FETCH_SECONDS on its inputs unless its bot has run that target before; affinity is worth that and no more.
"""

import argparse
import heapq
import random
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

from benchmarks import bursty_day, hungry_actions
from benchmarks.core import NO_REQUEST
from benchmarks.reports import report_success
from matchyard.common.needs.language import parse_needs
from matchyard.common.needs.vocabulary import Vocabulary
from matchyard.scheduler.core.effects import LeaseGranted
from matchyard.scheduler.core.matching.fleet import Fleet
from matchyard.scheduler.core.model import Bot, Demand, Job, Policy
from matchyard.scheduler.core.offers import parse_offer
from matchyard.scheduler.core.placement.large_jobs import RoomSaving
from matchyard.scheduler.core.placement.run_history import RunHistory
from matchyard.scheduler.core.scheduler import Scheduler

FETCH_SECONDS = 1.0
WORKDAY_SECONDS = 3600

PLAIN_HOST, GPU_HOST = "os=linux resources:cpu=8", "os=linux resources:cpu=8 gpu=a100 resources:gpu=1"
MAC_HOST = "os=macos resources:cpu=4"
# How many bots, their properties, and their slots.
PACKED = [(12, PLAIN_HOST, 8), (2, GPU_HOST, 8), (2, MAC_HOST, 4)]
SINGLE = [(110, PLAIN_HOST, 1), (2, GPU_HOST, 1), (8, MAC_HOST, 1)]
# The bots, and how many actions one build keeps in flight, like Bazel's --jobs. At 500, one build fills the farm.
FLEETS = {
    "16 packed bots, --jobs 500": (PACKED, 500),
    "120 one-slot bots, --jobs 500": (SINGLE, 500),
    "120 one-slot bots, --jobs 32": (SINGLE, 32),
}
LINUX, MAC = "os=linux resources:cpu=1", "os=macos resources:cpu=1"
WHOLE_HOST, GPU = "os=linux resources:cpu=8", "gpu=a100 resources:gpu=1 resources:cpu=4"

# Each policy, and the method that has to give a constant answer for it to be off.
SWITCHES = {
    "longest first": (RunHistory, "expected_seconds", 0.0),
    "sparing rare bots": (Fleet, "rarity", 0.0),
    "affinity": (RunHistory, "last_bot", None),
    "saving for large jobs": (RoomSaving, "start", False),
}
FAIR_SHARE = "fair share"  # Off when all jobs have the same user and invocation.
POLICIES = [FAIR_SHARE, *SWITCHES]


class Action(NamedTuple):
    target: str
    needs: str
    seconds: float


@dataclass
class Build:
    kind: str
    user: str
    starts_at: float
    stages: deque[deque[Action]]  # Each waits for the one before.
    in_flight: int = 0
    ends_at: float = 0.0
    waits: list[float] = field(default_factory=list)


def _pairs(text: str) -> list[tuple[str, str]]:
    return [(key, value) for key, _, value in (word.partition("=") for word in text.split())]


@cache
def _demand(needs: str) -> Demand:
    return Demand(parse_needs(_pairs(needs), Vocabulary()))


def workload(seed: int) -> Iterator[Build]:
    """An hour of full builds from CI, developers' small rebuilds, GPU tests and jobs that take a whole host."""
    rng = random.Random(seed)

    def targets(name: str, number: int, needs: str, median: float, spread: float) -> list[Action]:
        return [Action(f"//{name}:{i}", needs, min(median * rng.lognormvariate(0, spread), 180)) for i in range(number)]

    def build(kind: str, user: str, at: float, *stages: Sequence[Action]) -> Build:
        varied = ([one._replace(seconds=one.seconds * rng.uniform(0.8, 1.2)) for one in stage] for stage in stages)
        return Build(kind, user, at, deque(deque(rng.sample(stage, len(stage))) for stage in varied))

    def arrivals(mean_gap: float) -> list[float]:
        return sorted(rng.uniform(0, WORKDAY_SECONDS) for _ in range(int(WORKDAY_SECONDS / mean_gap)))

    compiles = targets("compile", 1500, LINUX, 5, 0.8) + targets("mac", 60, MAC, 5, 0.8)
    links, tests = targets("link", 40, LINUX, 6, 0.5), targets("test", 400, LINUX, 12, 1.1)
    for at in arrivals(450):
        yield build("full", "ci", at, compiles, links, tests)
    for developer in range(20):
        edited = targets(f"edit{developer}", 10, LINUX, 2, 0.5)
        for at in arrivals(400):
            yield build("small", f"developer-{developer}", at, edited[:9], edited[9:])
    for kind, needs, mean_gap in [("gpu", GPU, 90), ("whole", WHOLE_HOST, 180)]:
        actions = targets(kind, 5, needs, 20, 0.3)
        for at in arrivals(mean_gap):
            yield build(kind, f"{kind}-team", at, [rng.choice(actions)])


class Simulation:
    def __init__(self, fleet: str, seed: int, is_fair: bool) -> None:
        self.builds = list(workload(seed))
        self._is_fair, self._now, self._numbers = is_fair, 0.0, count(1)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._core = Scheduler(Policy(), lambda: str(next(self._numbers)))
        self._origins: dict[int, tuple[Build, Action]] = {}
        self._warm: set[tuple[str, str]] = set()
        kinds, self._in_flight_max = FLEETS[fleet]
        hosts = [(properties, slots) for number, properties, slots in kinds for _ in range(number)]
        for i, (properties, slots) in enumerate(random.Random(seed).sample(hosts, len(hosts))):
            offer = parse_offer(_pairs(properties), Vocabulary(), configs=[("capacity", str(slots))])
            bot = self._core.sessions.register(Bot(f"bot-{i}", "", offer, f"session-{i}"), 0)
            self._core.sessions.update(bot, None, None, (), 0)
        for build in self.builds:
            self._at(build.starts_at, partial(self._advance, build))

    def run(self) -> None:
        while self._events:
            self._now, _, event = heapq.heappop(self._events)
            event()
        assert not any(build.stages for build in self.builds), "some build never ended"

    def _at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._numbers), event))

    def _settle(self) -> None:
        for effect in self._core.settle(self._now):
            if isinstance(effect, LeaseGranted):
                job = effect.job
                build, action = self._origins[job.id]
                build.waits.append(self._now - job.submitted_at)
                place = (job.lease.bot.id, action.target)
                seconds = action.seconds + (0 if place in self._warm else FETCH_SECONDS)
                self._warm.add(place)
                self._at(self._now + seconds, partial(self._finish, job))

    def _advance(self, build: Build) -> None:
        if not (build.in_flight or build.stages[0]):
            build.stages.popleft()
            build.ends_at = self._now
        while build.stages and build.stages[0] and build.in_flight < self._in_flight_max:
            action = build.stages[0].popleft()
            job = Job(next(self._numbers), _demand(action.needs), target=action.target, request=NO_REQUEST)
            self._origins[job.id] = build, action
            if self._is_fair:
                job.user, job.group = build.user, str(build.starts_at)
            build.in_flight += 1
            self._core.jobs.submit([job], self._now)
            self._settle()

    def _finish(self, job: Job) -> None:
        report_success(self._core, job, self._now)
        self._settle()
        build, _ = self._origins.pop(job.id)
        build.in_flight -= 1
        self._advance(build)


def measure(fleet: str, off: Collection[str], seeds: int) -> dict[str, float]:
    """Seconds, over all the seeds' builds."""
    times, waits = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        for name, (owner, method, answer) in SWITCHES.items():
            if name in off:
                stack.enter_context(patch.object(owner, method, lambda *_, answer=answer: answer))
        for seed in range(seeds):
            simulation = Simulation(fleet, seed, FAIR_SHARE not in off)
            simulation.run()
            for build in simulation.builds:
                times[build.kind].append(build.ends_at - build.starts_at)
                waits[build.kind] += build.waits
    return {
        "full build": statistics.mean(times["full"]),
        "small build": statistics.mean(times["small"]),
        "small wait": statistics.mean(waits["small"]),
        "small wait p95": statistics.quantiles(waits["small"], n=20)[-1],
        "GPU wait": statistics.mean(waits["gpu"]),
        "8-core wait": statistics.mean(waits["whole"]),
    }


def _print_table(title: str, rows: Iterator[tuple[str, dict[str, float]]]) -> None:
    for row, (name, figures) in enumerate(rows):
        if not row:
            print(f"\n{title:32}" + "".join(f"{column:>16}" for column in figures))
        print(f"{name:32}" + "".join(f"{figure:16.2f}" for figure in figures.values()), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5, help="how many simulated hours, builds or days")
    seeds = max(parser.parse_args(arguments).seeds, 1)
    variants = {"first fit": POLICIES, "Matchyard": [], **{f"  without {name}": [name] for name in POLICIES}}
    print("Simulated seconds: a build's mean total time, and an action's wait in the queue.")
    for fleet in FLEETS:
        _print_table(fleet, ((name, measure(fleet, off, seeds)) for name, off in variants.items()))
    rows = ((name, hungry_actions.measure(off, seeds)) for name, off in hungry_actions.VARIANTS.items())
    print("\nWith a few actions that need much memory: the kernel's kills, failed actions and seconds in each build.")
    _print_table(hungry_actions.TITLE, rows)
    print(f"\nA bursty day, on bots that take {bursty_day.BOOT_SECONDS} s to boot: bot-hours, and simulated seconds.")
    _print_table("Bots of 8 slots", ((name, bursty_day.measure(name, seeds)) for name in bursty_day.FLEETS))


if __name__ == "__main__":
    main()
