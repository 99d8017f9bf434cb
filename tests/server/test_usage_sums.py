"""The sums behind usage reports, in both databases, with endings whose times the test chooses."""

import asyncio
import random
from functools import partial

import pytest

from matchyard.protos import jobs_pb2, records_pb2, usage_pb2
from matchyard.scheduler.database import folding
from matchyard.scheduler.database.opening import open_database
from matchyard.scheduler.database.usage import reports
from matchyard.scheduler.database.usage.counting import DAY, HOUR

pytestmark = pytest.mark.xdist_group("server-replicas")  # Shares its PostgreSQL.

NOW = 22_000 * DAY + 12 * HOUR


class Store:
    def __init__(self, runner, database):
        self._runner, self._database = runner, database

    def write(self, work):
        async def written():
            return await self._database.write(work)

        return self._runner.run(written())

    def fold(self, *changes):
        entry = records_pb2.JournalEntry(jobs=changes).SerializeToString()
        self.write(partial(folding.fold, entries=[entry], last_number=0))

    def report(self, by="user", limit=100, **fields):
        request = usage_pb2.GetUsageReportRequest(by=by, limit=limit, **fields)
        return self.write(partial(reports.report, request=request, now=NOW))

    def rows(self, by="user", **fields):
        return {row.name: figures(row) for row in self.report(by, **fields).rows}


def figures(row):
    return row.jobs, row.failed, row.cached, row.slot_seconds, row.cpu_seconds, row.wait_seconds


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else ""
    with asyncio.Runner() as runner:
        opening = open_database(tmp_path, url)
        yield Store(runner, runner.run(opening.__aenter__()))
        runner.run(opening.__aexit__(None, None, None))


def change(job_id, origin=None, state=jobs_pb2.COMPLETED, **progress):
    return {
        "id": job_id,
        "origin": records_pb2.JobOrigin(**origin).SerializeToString() if origin else b"",
        "progress": records_pb2.JobProgress(state=state, **progress).SerializeToString(),
    }


def attempt(bot, started, ended, **fields):
    return {"bot": bot, "started_at": NOW + started, "ended_at": NOW + ended, **fields}


def test_each_attempt_counts_for_its_own_bot_and_devices(store):
    needs = {"properties": [{"name": "Pool", "value": "=lab"}]}
    origin = {"user": "ada", "submitted_at": NOW, "spec": {"account": "é\0"}, "needs": needs, "mnemonic": "Javac"}
    attempts = [
        attempt("one", 1, 3, devices={"phone": "P8", "watch": "W1"}),
        attempt("one", 7, 15, devices={"phone": "P8"}, cpu_seconds=5),
        attempt("two", 31, 63, cpu_seconds=20),
    ]
    store.fold(change(1, origin, jobs_pb2.RUNNING, attempts=attempts[:1]))
    assert store.rows() == {}
    store.fold(
        change(1, None, jobs_pb2.FAILED, attempts=attempts, ended_at=NOW + 63),
        change(2, {"user": "bob", "submitted_at": NOW}, cached=True, ended_at=NOW),
        change(3, {"user": "bob", "submitted_at": NOW}, jobs_pb2.CANCELLED, ended_at=NOW + 100),
    )
    ran, others = (1, 1, 0, 42, 25, 21), (2, 0, 1, 0, 0, 100)
    assert list(store.rows().items()) == [("ada", ran), ("bob", others)]
    for by, name in {"account": "é\0", "pool": "lab", "mnemonic": "Javac"}.items():
        assert store.rows(by) == {name: ran, "": others}
    assert store.rows("bot") == {"two": (1, 1, 0, 32, 20, 16), "one": (1, 0, 0, 10, 5, 5)}
    assert store.rows("device") == {"one/P8": (1, 0, 0, 10, 5, 5), "one/W1": (1, 0, 0, 2, 0, 1)}
    first = store.report("device", limit=1)
    assert (len(first.rows), first.rows_left_out, figures(first.total)) == (1, 1, (3, 1, 1, 42, 25, 121))


def test_an_ending_that_is_stored_again_adds_only_its_late_cpu_time(store):
    origin = {"user": "ada", "submitted_at": NOW}
    for usage in ({}, {}, {"cpu_seconds": 3}, {"cpu_seconds": 3}):
        store.fold(change(1, origin, jobs_pb2.CANCELLED, attempts=[attempt("one", 1, 5, **usage)], ended_at=NOW + 5))
    assert store.rows()["ada"] == store.rows("bot")["one"] == (1, 0, 0, 4, 3, 1)


def test_the_highest_id_is_remembered_whichever_step_of_a_fold_has_it(store, monkeypatch):
    monkeypatch.setattr(folding, "CHANGES_PER_STEP", 2)
    store.fold(*(change(job_id, {"user": "ann"}, ended_at=NOW) for job_id in (1, 2, 9, 3, 4)))
    assert store.write(folding.load).last_job_id == 9


def test_time_spent_on_dependencies_is_not_waiting(store):
    def job(job_id, user, started, ended, **spec):
        origin = {"user": user, "submitted": True, "submitted_at": NOW, "spec": spec}
        return change(job_id, origin, attempts=[attempt("one", started, ended)], ended_at=NOW + ended)

    store.fold(job(1, "first", 1, 10), change(4, {"submitted_at": NOW}, jobs_pb2.PENDING))
    never = {"user": "never", "submitted": True, "submitted_at": NOW, "spec": {"after": [4]}}
    store.fold(
        job(2, "second", 12, 20, after=[1]),
        job(3, "third", 23, 30, after=[1], after_any=[2]),
        change(5, never, jobs_pb2.CANCELLED, ended_at=NOW + 50),
    )
    assert {name: row[-1] for name, row in store.rows().items()} == {"first": 1, "second": 2, "third": 3, "never": 0}


def test_any_period_has_the_jobs_that_ended_in_it_even_after_old_sums_are_deleted(store):
    dice = random.Random(1)
    ends = [NOW - dice.uniform(0, days * DAY) for days in (2, 40, 900) for _ in range(300)]
    store.fold(
        *(
            change(number, {"submitted_at": end, "instance_name": "ab"[number % 2]}, ended_at=end)
            for number, end in enumerate(ends, 1)
        )
    )
    assert store.report().total.jobs == len(ends)
    while store.write(partial(reports.delete_old_sums, now=NOW)).rows:
        pass
    assert store.report().total.jobs == sum(end // DAY * DAY >= NOW - 801 * DAY for end in ends) < len(ends)
    assert store.write(lambda session: session.execute(f"SELECT min(start) FROM usage_sums WHERE span = {HOUR}")) >= [
        (NOW - 36 * DAY,)
    ]
    for days in (1, 3, 37, 800):
        for _ in range(15):
            since, until = sorted(NOW - dice.uniform(0, days * DAY) for _ in range(2))
            report = store.report(since=since, until=until, instance_names=["b"])
            slack = HOUR if days < 35 else DAY
            assert 0 <= since - report.since < slack and 0 <= report.until - until < slack
            assert report.total.jobs == sum(report.since <= end < report.until for end in ends[::2])
