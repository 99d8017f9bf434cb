"""What one scheduling decision costs as the queue, the fleet and the number of invocations grow.

A decision is one action's whole way through the core: it is submitted, leased, and reported done.
Each farm lives in its own process, with the garbage collector on. They take turns, and CPU time is counted.
Exits with 1 if a target is missed.
"""

import argparse
import gc
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import count, product
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from matchyard.common.needs.language import parse_needs
from matchyard.common.needs.vocabulary import Vocabulary
from matchyard.protos import records_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.explain import explain
from matchyard.scheduler.core.model import Bot, Caller, Demand, Job, LeaseState, Outcome, Policy, Report, Request
from matchyard.scheduler.core.offers import parse_offer
from matchyard.scheduler.core.scheduler import Scheduler
from matchyard.scheduler.engine.state.encoding import new_job
from matchyard.storage.digests import Digest

NO_REQUEST = Request(Digest.of(b""), False, b"")
RATIO_MAX = 2.0
BYTES_PER_JOB_MAX = 1500
DECISIONS_PER_ROUND = 2000
NOW = 1000.0

VOCABULARY = Vocabulary()
SYSTEMS, POOLS, SDKS = ("linux", "macos"), range(5), range(5)
HOSTS = [
    [("os", os), ("pool", f"p{pool}"), ("sdk", f"{20 + sdk}.1")] for os, pool, sdk in product(SYSTEMS, POOLS, SDKS)
]
# 1,000 distinct sets of needs, each of which fits between 1 and 5 of the 50 kinds of host.
NEEDS = [
    parse_needs([("os", os), ("pool", f"p{pool}"), ("sdk", f">={20 + sdk}"), ("gpu", f"!g{gpu}")], VOCABULARY)
    for os, pool, sdk, gpu in product(SYSTEMS, POOLS, SDKS, range(20))
]


class Size(NamedTuple):
    jobs: int  # Queued. With none, every bot is idle, and each job has to find one.
    bots: int
    invocations: int = 10
    stuck: int = 0  # More invocations, first in line, whose jobs fit no bot.
    absent_devices: int = 0  # More jobs, first in line, each of which needs another device that no bot has.
    has_records: bool = False  # Each job also has what the server keeps outside the core.
    is_questioned: bool = False  # Somebody has asked about a key in which every bot differs.


class Farm:
    """In a steady state: each job that starts is replaced by one just like it."""

    def __init__(self, size: Size) -> None:
        self._size, self._random, self._ids = size, random.Random(1), count(1)
        leases = count()
        self.core = Scheduler(Policy(), lambda: f"lease-{next(leases)}")
        self._bots = []
        for i in range(size.bots):
            offer = parse_offer([*HOSTS[i % len(HOSTS)], ("hostname", f"bot-{i}")], VOCABULARY)
            self._bots.append(self.core.sessions.register(Bot(f"bot-{i}", "", offer, f"session-{i}"), NOW))
            self.core.sessions.update(self._bots[-1], None, None, (), NOW)
        self.core.settle(NOW)
        for i in range(size.stuck):
            demand = Demand(parse_needs([("pool", f"absent-{i % 100}")], VOCABULARY))
            self.core.jobs.submit(
                [Job(next(self._ids), demand, user=f"stuck-{i}", submitted=True, request=NO_REQUEST)], NOW
            )
        for i in range(size.absent_devices):
            demand = Demand(parse_needs([("device:phone:model", f"absent-{i}")], VOCABULARY))
            self.core.jobs.submit([Job(next(self._ids), demand, priority=-1, submitted=True, request=NO_REQUEST)], NOW)
        if size.is_questioned:
            explain(self.core.placement, Demand(parse_needs([("hostname", "bot-1")], VOCABULARY)))
        self.submit(size.bots if size.jobs else 0)

    def _new_job(self) -> Job:
        """A build tool's action. Invocations share no shapes, so a bot has to pass over most of them."""
        job_id = next(self._ids)
        shape = job_id * 919 % len(NEEDS)
        invocation = shape % self._size.invocations
        origin = records_pb2.JobOrigin(
            user=f"user-{invocation // 2}",
            target=f"//some/package:target_{job_id % 10_000}",
            mnemonic="CppCompile",
            action=re_pb.Action(salt=bytes(200)).SerializeToString(),
            cacheable=True,
        )
        origin.needs.properties.add(name="OSFamily", value="linux")
        origin.spec.group = f"{invocation:036}"
        origin.spec.action_digest.hash, origin.spec.action_digest.size_bytes = f"{job_id:064x}", 200
        job = new_job(job_id, origin, NEEDS[shape])
        job.callers = (Caller(f"{job_id:016x}", job.user, watchers=1),)
        if not self._size.has_records:
            job.request = NO_REQUEST
        return job

    def submit(self, jobs: int) -> None:
        for start in range(0, jobs, 1000):
            self.core.jobs.submit([self._new_job() for _ in range(min(1000, jobs - start))], NOW)
            self.core.settle(NOW)

    def _report(self, bot: Bot) -> None:
        done = [
            Report(lease.id, LeaseState.COMPLETED, Outcome(exit_code=0))
            for lease in self.core.sessions.answer(bot, NOW)
        ]
        self.core.sessions.update(bot, None, None, done, NOW)
        self.core.settle(NOW)

    def seconds_per_decision(self) -> float:
        core, jobs = self.core, [self._new_job() for _ in range(DECISIONS_PER_ROUND)]
        bots = self._random.choices([bot for bot in self._bots if bot.leases] or self._bots, k=len(jobs))
        queued, decisions, started = core.queue.size, 0, time.process_time()
        for bot in bots:
            job = jobs.pop()
            if bot.leases:
                done = next(iter(bot.leases.values())).job
                job.demand, job.user, job.group = done.demand, done.user, done.group
                core.jobs.submit([job], NOW)
                core.settle(NOW)
            elif self._size.jobs:
                continue
            else:
                core.jobs.submit([job], NOW)
                core.settle(NOW)
                assert job.lease
                bot = job.lease.bot
            self._report(bot)
            decisions += 1
        seconds = time.process_time() - started
        assert abs(core.queue.size - queued) <= self._size.bots / 10, "the farm has left its steady state"
        return seconds / decisions


def _serve(size: Size, pipe: Connection) -> None:
    farm = Farm(size)
    before = psutil.Process().memory_info().rss
    farm.submit(size.jobs)
    memory = psutil.Process().memory_info().rss - before
    started = time.process_time()
    gc.collect()
    collection_seconds = time.process_time() - started
    farm.seconds_per_decision()
    pipe.send((memory / max(size.jobs, 1), collection_seconds))
    while True:
        pipe.recv()
        pipe.send(farm.seconds_per_decision())


class Measure(NamedTuple):
    size: Size
    seconds: float
    ratio: float  # To the first of the sizes: the median over the rounds.
    bytes_per_job: float
    collection_seconds: float


def compare(sizes: Sequence[Size], rounds: int) -> Iterator[Measure]:
    context = multiprocessing.get_context("spawn")
    pipes, processes, footprints = [], [], []
    try:
        for size in sizes:
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(size, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
            footprints.append(ours.recv())
        times: list[list[float]] = [[] for _ in sizes]
        for _ in range(rounds):
            for pipe, seconds in zip(pipes, times, strict=True):
                pipe.send(None)
                seconds.append(pipe.recv())
    finally:
        for process in processes:
            process.kill()
            process.join()
    for size, seconds, footprint in zip(sizes, times, footprints, strict=True):
        ratio = statistics.median(own / first for own, first in zip(seconds, times[0], strict=True))
        yield Measure(size, statistics.median(seconds), ratio, *footprint)


def show(title: str, sizes: Sequence[Size], rounds: int) -> Measure:
    """Returns the last size's measure."""
    print(f"\n{title}\n{'queued jobs':>12} {'bots':>7} {'invocations':>12} {'µs/decision':>12} {'ratio':>6}")
    for measure in compare(sizes, rounds):
        jobs, bots, invocations = measure.size.jobs, measure.size.bots, measure.size.invocations + measure.size.stuck
        print(f"{jobs:12,} {bots:7,} {invocations:12,} {measure.seconds * 1e6:12.1f} {measure.ratio:6.2f}", flush=True)
    return measure


def show_bystanders(rounds: int) -> float:
    """What jobs and questions that concern no bot cost the other jobs. Returns the highest ratio."""
    busy, idle = Size(5000, 100), Size(0, 3000)
    comparisons = {
        "10,000 distinct needs for absent devices": (busy, busy._replace(absent_devices=10_000)),
        "The same, on 3,000 idle bots": (idle, idle._replace(absent_devices=10_000)),
        "One `explain hostname=bot-1`, on 3,000 idle bots": (idle, idle._replace(is_questioned=True)),
    }
    print(f"\n{'µs/decision':50} {'without':>8} {'with':>8} {'ratio':>6}")
    highest = 0.0
    for title, sizes in comparisons.items():
        without, beside = compare(sizes, rounds)
        print(f"{title:50} {without.seconds * 1e6:8.1f} {beside.seconds * 1e6:8.1f} {beside.ratio:6.2f}", flush=True)
        highest = max(highest, beside.ratio)
    return highest


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="queued in the large farm")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(arguments)
    jobs, bots, rounds = max(options.jobs, 1000), max(options.jobs // 100, 100), max(options.rounds, 1)
    large = show("A busy farm, 1,000 shapes", [Size(1000, 100), Size(jobs, bots)], rounds)
    print(f"ratio {large.ratio:.2f} (target: at most {RATIO_MAX:g})")
    print(f"{large.bytes_per_job:,.0f} bytes of resident memory per queued job (target: at most {BYTES_PER_JOB_MAX:,})")
    [whole] = compare([Size(max(jobs // 10, 1000), 100, has_records=True)], 1)
    print(f"{whole.bytes_per_job:,.0f} with the action and the stored record, which the server keeps beside the core")
    print(f"a full garbage collection of the large farm takes {large.collection_seconds:.2f} s")
    show("An idle farm", [Size(0, 100), Size(0, bots)], rounds)
    medium = Size(max(jobs // 20, 1000), max(bots // 10, 100))
    show("More invocations", [medium._replace(invocations=number) for number in (1, 10, 100, 1000)], rounds)
    stuck = [Size(5000, 100, invocations=1, stuck=number - 1) for number in (1, 10, 100, 1000, 10_000)]
    show("The worst case: all invocations but one are first in line and fit no bot", stuck, rounds)
    return max(large.ratio, show_bystanders(rounds)) > RATIO_MAX or large.bytes_per_job > BYTES_PER_JOB_MAX


if __name__ == "__main__":
    sys.exit(main())
