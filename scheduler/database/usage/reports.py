"""Adds up the hourly and daily sums of a period, and deletes those that are too old to keep."""

import math
from collections.abc import Collection
from typing import Any

from ....protos import usage_pb2
from ..connections import Session, listed
from ..job_index import label
from ..trimming import ROWS_PER_STEP, Deleted
from .counting import DAY, FIGURES, GROUPINGS, HOUR, KEY

HOURS_KEPT_SECONDS = 35 * DAY
DAYS_KEPT_SECONDS = 800 * DAY

_END_OF_TIME = 10**7 * DAY
_SUMS = ", ".join(f"sum({figure})" for figure in FIGURES)


def _period(since: float, until: float, now: float) -> tuple[int, int]:
    """Widens the period to the edges of the shortest sums that are still kept there."""
    first, last = (HOUR if at - HOUR > now - HOURS_KEPT_SECONDS else DAY for at in (since, until))
    return math.floor(since / first) * first, math.ceil(until / last) * last


def _rows(grouping: str, since: int, until: int, instances: Collection[str]) -> str:
    """Selects the period's whole days, and the hours before and after those."""
    first_day, last_day = math.ceil(since / DAY) * DAY, until // DAY * DAY
    parts = [(HOUR, since, first_day), (DAY, first_day, last_day), (HOUR, last_day, until)]
    within = f"AND instance IN {listed(label('instance', name) for name in instances)}" if instances else ""
    return " UNION ALL ".join(
        f"SELECT name, {', '.join(FIGURES)} FROM usage_sums WHERE kind = {GROUPINGS.index(grouping):d} "
        f"AND span = {span:d} AND start >= {start:d} AND start < {end:d} {within}"
        for span, start, end in (parts if first_day <= last_day else [(HOUR, since, until)])
    )


def _row(name: bytes, *sums: Any) -> usage_pb2.UsageReport.Row:
    """PostgreSQL sums whole numbers as decimals, and the sum of no rows is NULL."""
    figures: dict[str, Any] = {
        figure: value if figure.endswith("_seconds") else int(value or 0)
        for figure, value in zip(FIGURES, sums, strict=True)
    }
    return usage_pb2.UsageReport.Row(name=name.decode(), **figures)


def report(session: Session, request: usage_pb2.GetUsageReportRequest, now: float) -> usage_pb2.UsageReport:
    since, until = _period(min(request.since, _END_OF_TIME), min(request.until or _END_OF_TIME, _END_OF_TIME), now)
    named, users = (_rows(grouping, since, until, request.instance_names) for grouping in (request.by, "user"))
    rows = session.execute(
        f"SELECT name, {_SUMS}, count(*) OVER () FROM ({named}) AS sums GROUP BY name "
        f"ORDER BY sum(slot_seconds) DESC, sum(jobs) DESC, name LIMIT {request.limit:d}"
    )
    return usage_pb2.UsageReport(
        rows=[_row(*row[:-1]) for row in rows],
        rows_left_out=rows[0][-1] - len(rows) if rows else 0,
        total=_row(b"", *session.execute(f"SELECT {_SUMS} FROM ({users}) AS sums")[0]),
        since=since,
        until=until if until < _END_OF_TIME else 0,
    )


def delete_old_sums(session: Session, now: float, size_wanted: float = math.inf) -> Deleted:
    deleted = 0
    for span, kept in ((HOUR, HOURS_KEPT_SECONDS), (DAY, DAYS_KEPT_SECONDS)):
        # A period that ends within the hours that are kept reads them from the start of that day.
        old = f"kind IN {listed(range(len(GROUPINGS)))} AND span = {span:d} AND start < {int(now - kept - DAY):d}"
        some = f"SELECT {KEY} FROM usage_sums WHERE {old} LIMIT {ROWS_PER_STEP}"
        if count := session.execute(f"SELECT count(*) FROM ({some}) AS some_rows")[0][0]:
            session.execute(f"DELETE FROM usage_sums WHERE ({KEY}) IN ({some})")
            deleted += count
    return Deleted(deleted)
