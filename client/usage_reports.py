"""Defines `client.usage`, and the report that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ..common.text import checked_text
from ..protos import usage_pb2
from .connection import Connection
from .decode import _time
from .jobs import _timestamp
from .newer_calls import NewerService
from .submission import COUNT_MAX, check_range

_USAGE = usage_pb2.DESCRIPTOR.services_by_name["Usage"]


@dataclass(frozen=True, slots=True)
class UsageRow:
    """What the ended jobs of one user, account, pool, bot, device or mnemonic came to."""

    name: str  # It is empty for the jobs that have no account, pool or mnemonic. A device is named BOT/HANDLE.
    jobs: int
    failed: int  # This and `cached` are among `jobs`.
    cached: int
    slot_seconds: float
    cpu_seconds: float
    wait_seconds: float


@dataclass(frozen=True, slots=True)
class UsageReport:
    by: str
    since: datetime | None  # These two are the period that was asked for, widened to whole hours or days.
    until: datetime | None
    rows: tuple[UsageRow, ...]  # The most slot time comes first.
    rows_left_out: int
    total: UsageRow  # It counts every job of the period once.


def _row(row: usage_pb2.UsageReport.Row) -> UsageRow:
    return UsageRow(row.name, row.jobs, row.failed, row.cached, row.slot_seconds, row.cpu_seconds, row.wait_seconds)


def usage_report(
    connection: Connection,
    by: str,
    since: datetime | timedelta | None,
    until: datetime | timedelta | None,
    instances: Sequence[str],
    limit: int | None,
) -> UsageReport:
    request = usage_pb2.GetUsageReportRequest(
        by=checked_text(by),
        since=_timestamp(since),
        until=_timestamp(until),
        instance_names=instances,
        limit=0 if limit is None else check_range(limit, 1, COUNT_MAX, "the limit"),
    )
    reply = NewerService(connection, _USAGE, "usage reports").call("GetUsageReport", request)
    rows = tuple(map(_row, reply.rows))
    return UsageReport(by, _time(reply.since), _time(reply.until), rows, reply.rows_left_out, _row(reply.total))
