"""How long a usage report takes over a week of a million jobs, and what keeping its sums costs for each job."""

import asyncio
import random
import time
from functools import partial
from unittest import mock

from benchmarks import servers
from benchmarks.rows import Bound, interleaved
from matchyard.protos import jobs_pb2, records_pb2
from matchyard.scheduler.database import folding
from matchyard.scheduler.database.opening import open_database
from matchyard.scheduler.database.usage.counting import DAY, GROUPINGS
from tests.server.wire import Wire
from tests.services import Postgres

JOBS, JOBS_PER_FOLD, BOTS, USERS = 1_000_000, 1000, 1000, 200
REPORT_MS_MAX = 1000


def _entry(first_id, at, dice):
    """The jobs of ten users, on bots from all over the fleet. Every tenth bot has a device."""
    entry, users = records_pb2.JournalEntry(), dice.sample(range(USERS), 10)
    for job_id in range(first_id, first_id + JOBS_PER_FOLD):
        user, bot = dice.choice(users), dice.randrange(BOTS)
        origin = records_pb2.JobOrigin(user=f"user-{user}", submitted_at=at, mnemonic=f"Step{job_id % 8}")
        origin.needs.properties.add(name="pool", value=f"pool-{user % 5}")
        progress = records_pb2.JobProgress(state=jobs_pb2.COMPLETED, ended_at=at + 9)
        devices = None if bot % 10 else {"phone": "P8"}
        progress.attempts.add(bot=f"bot-{bot}", started_at=at + 1, ended_at=at + 9, cpu_seconds=7, devices=devices)
        entry.jobs.add(id=job_id, origin=origin.SerializeToString(), progress=progress.SerializeToString())
    return entry.SerializeToString()


async def _fill(folder, url, jobs):
    """Stores the jobs as the scheduler does. Returns the microseconds that the sums took, and the fold, for a job."""
    dice, began, counting, folds, count = random.Random(1), time.time() - 7 * DAY, 0.0, 0.0, folding.count_endings

    def timed_count(*arguments):
        nonlocal counting
        started = time.perf_counter()
        count(*arguments)
        counting += time.perf_counter() - started

    async with open_database(folder, url) as database:
        with mock.patch.object(folding, "count_endings", timed_count):
            for first in range(0, jobs, JOBS_PER_FOLD):
                entry, started = _entry(first + 1, began + 7 * DAY * first / jobs, dice), time.perf_counter()
                await database.write(partial(folding.fold, entries=[entry], last_number=0))
                folds += time.perf_counter() - started
    return 1e6 * counting / jobs, 1e6 * folds / jobs


def _reports(wire, jobs):
    figures = {}
    for by in GROUPINGS:
        started = time.perf_counter()
        report = wire.GetUsageReport(by=by, since=time.time() - 7 * DAY - 3600)
        figures[by] = 1000 * (time.perf_counter() - started)
        assert report.total.jobs == jobs and report.rows
    return figures


def _rows_on(name, url, options):
    jobs = JOBS // 10 if options.brief else JOBS
    with servers.farm() as farm:
        counting, fold = asyncio.run(_fill(farm.folder / "server", url, jobs))
        server = farm.start_server("--job-retention", "30d", *(["--store", url] if url else []))
        with Wire(server.address) as wire:
            values = interleaved(options.rounds, {name: partial(_reports, wire, jobs)})
    return [
        *(Bound(f"{name}: {jobs:,} jobs by {by}, ms", values[name, by], REPORT_MS_MAX) for by in GROUPINGS),
        Bound(f"{name}: adding a job to the sums, µs", [counting]),
        Bound(f"{name}: all of a job's fold, µs", [fold]),
    ]


def rows(options):
    with Postgres() as postgres:
        return _rows_on("SQLite", "", options) + _rows_on("PostgreSQL", postgres.new_database(), options)
