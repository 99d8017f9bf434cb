"""Moves stored dates when the server's clock is set, so that waits and timeouts keep their lengths."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...protos import jobs_pb2, records_pb2
from .connections import Session, insert
from .history import get_jobs

ROWS_PER_STEP = 2000

_Fact = records_pb2.JournalEntry.Fact
_UNFINISHED = f"state IN ({jobs_pb2.PENDING:d}, {jobs_pb2.RUNNING:d})"


class LatestDates(NamedTuple):
    """Each is 0 if there is none."""

    in_use: float  # Of an unfinished job or a bot.
    of_all: float


def latest_dates(session: Session) -> LatestDates:
    dates = [session.execute(f"SELECT max(submitted_at + 0) FROM jobs WHERE {_UNFINISHED}")[0][0] or 0.0]
    for (progress,) in session.execute(f"SELECT progress FROM jobs WHERE state = {jobs_pb2.RUNNING:d}"):
        dates += [attempt.started_at for attempt in records_pb2.JobProgress.FromString(progress).attempts]
    dates += [records_pb2.Bot.FromString(value).last_seen for _, value in _facts(session, _Fact.BOT)]
    newest = session.execute("SELECT submitted_at FROM jobs ORDER BY id DESC LIMIT 1")
    return LatestDates(max(dates), max([*dates, *(date for (date,) in newest)]))


def move_dates(session: Session, name: str, seconds: float, since: float, wrong_since: float | None = None) -> None:
    """Moves the dates after `since` of unfinished jobs, bots and reservations. A repeated `name` moves nothing.

    With `wrong_since`, it also moves those of the jobs that ended after that, and of the bots' events.
    """
    if _facts(session, _Fact.LAST_CLOCK_JUMP) == [(b"", name.encode())]:
        return
    _store_fact(session, _Fact.LAST_CLOCK_JUMP, b"", name.encode())

    def move(message: Any, *fields: str) -> Any:
        for field in fields:
            if (date := getattr(message, field)) > since:
                setattr(message, field, max(date + seconds, 1.0))  # 0 would mean "not yet".
        return message

    ids = session.execute(f"SELECT id FROM jobs WHERE {_UNFINISHED}")
    if wrong_since is not None:
        ids += session.execute("SELECT id FROM jobs WHERE ended_at >= ?", [wrong_since])
        for event_id, data in session.execute("SELECT id, event FROM bot_events WHERE at >= ?", [wrong_since]):
            event = move(records_pb2.JournalEntry.BotEvent.FromString(data), "at")
            update = "UPDATE bot_events SET at = ?, event = ? WHERE id = ?"
            session.execute(update, [event.at, event.SerializeToString(), event_id])
    for start in range(0, len(ids), ROWS_PER_STEP):
        rows = list(_moved_jobs(session, [job_id for (job_id,) in ids[start : start + ROWS_PER_STEP]], move))
        columns = "submitted_at", "ended_at", "origin", "progress"
        updated = ", ".join(f"{column} = excluded.{column}" for column in columns)
        insert(session, f"jobs (id, state, {', '.join(columns)})", rows, f"ON CONFLICT (id) DO UPDATE SET {updated}")
    for key, value in _facts(session, _Fact.BOT):
        bot = move(records_pb2.Bot.FromString(value), "last_seen", "clashed_at")
        _store_fact(session, _Fact.BOT, key, bot.SerializeToString())
    for key, value in _facts(session, _Fact.HOLDS):
        holds = move(records_pb2.Holds.FromString(value), "reserved_until")
        for device in holds.missing.values():
            move(device, "last_seen")
        for reservation in holds.reserved_devices.values():
            move(reservation, "until")
        _store_fact(session, _Fact.HOLDS, key, holds.SerializeToString())


def _moved_jobs(session: Session, ids: list[int], move: Callable[..., Any]) -> Iterator[tuple[Any, ...]]:
    for row in get_jobs(session, ids, with_results=False):
        origin = move(records_pb2.JobOrigin.FromString(row.origin), "submitted_at")
        progress = move(records_pb2.JobProgress.FromString(row.progress), "ready_at", "ended_at")
        for attempt in progress.attempts:
            move(attempt, "started_at", "ended_at", "server_back_at")
        dates = origin.submitted_at, progress.ended_at
        yield row.id, progress.state, *dates, origin.SerializeToString(), progress.SerializeToString()


def _facts(session: Session, kind: int) -> list[tuple[bytes, bytes]]:
    return session.execute("SELECT key, value FROM facts WHERE kind = ?", [kind])


def _store_fact(session: Session, kind: int, key: bytes, value: bytes) -> None:
    insert(session, "facts", [(kind, key, value)], "ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value")
