"""Finds builds, and the runs of tests across builds. `instances` is None where any instance will do."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ....protos import builds_pb2
from ..connections import Session, listed
from ..job_index import label
from .rows import COLUMNS, BuildRow, Kind

Position = tuple[float, int]  # A build's start and key, by which listings are ordered.
_Status = builds_pb2.Build
_Test = builds_pb2.Test


class JobBuild(NamedTuple):
    started_at: float
    key: int
    id: str
    instance: str


def _among(column: str, kind: str, values: Iterable[str] | None) -> str:
    return f" AND {column} IN {listed(label(kind, value) for value in values)}" if values else ""


def named(session: Session, build_id: str, instances: Collection[str] | None) -> BuildRow | None:
    within = _among("instance", "instance", instances)
    select = f"SELECT {COLUMNS} FROM builds WHERE name = ?{within} ORDER BY started_at + 0 LIMIT 1"
    return next(map(BuildRow._make, session.execute(select, [label("group", build_id)])), None)


def _shared_tests(chosen: builds_pb2.BuildFilter, before: Position) -> tuple[str, list[Any]]:
    tests = "started_at >= ? AND started_at <= ? AND (started_at < ? OR key < ?)"
    tests += _among("user_label", "user", chosen.users) + _among("instance", "instance", chosen.instance_names)
    return tests, [chosen.since, min(chosen.until or before[0], before[0]), *before]


def with_events(
    session: Session, chosen: builds_pb2.BuildFilter, before: Position, now: float, limit: int
) -> list[BuildRow]:
    tests, values = _shared_tests(chosen, before)
    tests += _among("branch", "branch", chosen.branches)
    if chosen.commits:
        tests += f" AND ({' OR '.join(['commit_id BETWEEN ? AND ?'] * len(chosen.commits))})"
        values += [commit.lower().encode() + end for commit in chosen.commits for end in (b"", b"\xff")]
    if chosen.statuses:
        is_cut = f"status = {_Status.RUNNING:d} AND heard_until < ?"
        tests += f" AND CASE WHEN {is_cut} THEN {_Status.DISCONNECTED:d} ELSE status END IN {listed(chosen.statuses)}"
        values.append(now)
    select = f"SELECT {COLUMNS} FROM builds WHERE {tests} ORDER BY started_at DESC, key DESC LIMIT {limit:d}"
    return list(map(BuildRow._make, session.execute(select, values)))


def without_events(session: Session, chosen: builds_pb2.BuildFilter, before: Position, limit: int) -> list[JobBuild]:
    """Their statuses are not known here. Events under another of the chosen instances count too."""
    if chosen.branches or chosen.commits:
        return []
    tests, values = _shared_tests(chosen, before)
    within = _among("builds.instance", "instance", chosen.instance_names)
    rows = session.execute(
        f"SELECT started_at, key, build_id, instance_name FROM job_builds WHERE {tests} "
        f"AND NOT EXISTS (SELECT 1 FROM builds WHERE builds.name = job_builds.name{within}) "
        f"ORDER BY started_at DESC, key DESC LIMIT {limit:d}",
        values,
    )
    return [JobBuild(at, key, build_id.decode(), instance.decode()) for at, key, build_id, instance in rows]


def flaky_tests(
    session: Session, since: float, instances: Collection[str] | None, limit: int
) -> list[tuple[bytes, int]]:
    """The label and the instance of each, with the most flaky runs first."""
    within = _among("instance", "instance", instances)
    return session.execute(
        "SELECT items.name, instance FROM build_items AS items CROSS JOIN builds "
        f"WHERE ran_at >= ? AND items.status = {_Test.FLAKY:d} AND key = build{within} "
        f"GROUP BY items.name, instance ORDER BY count(*) DESC, max(ran_at) DESC, items.name LIMIT {limit:d}",
        [since],
    )


class TestRuns(NamedTuple):
    by_status: list[tuple[int, int, float]]  # Each status, how often it came, and when it last did.
    recent: list[tuple[int, float, bytes, bytes]]  # The status, the time, the TestList and the BuildRecord.


def runs_of_test(session: Session, name: bytes, instance: int, since: float, limit: int) -> TestRuns:
    runs = (
        "FROM build_items AS items CROSS JOIN builds "
        f"WHERE items.name = ? AND ran_at >= ? AND kind + 0 = {Kind.TEST:d} AND key = build AND instance = ?"
    )
    values = [name, since, instance]
    return TestRuns(
        session.execute(
            f"SELECT items.status, count(*), max(ran_at) {runs} GROUP BY items.status + 0, items.status", values
        ),
        session.execute(
            f"SELECT items.status, ran_at, items.record, builds.record {runs} ORDER BY ran_at DESC LIMIT {limit:d}",
            values,
        ),
    )
