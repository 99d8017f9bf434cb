"""Measures the job history and the action cache, and deletes their oldest rows.

Each deletion is one short step, because commits wait for it. A size counts the stored messages, and an allowance for
what the database adds to each row.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...common.limits import MIB
from ...protos import records_pb2
from . import large_results
from .builds.from_jobs import forget_if_empty
from .connections import Database, Session, listed
from .job_index import origin_labels, progress_labels
from .large_results import IS_IN_HISTORY, IS_UNUSED, LARGE_BYTES

ROWS_PER_STEP = 500
BYTES_PER_STEP = 8 * MIB
ROWS_MEASURED_PER_QUERY = 10_000

_JOB_BYTES = "200 + length(origin) + length(progress) + coalesce(length(result), 0)"
_ENTRY_BYTES = f"120 + length(result) + coalesce(length(source), 0) + {LARGE_BYTES}"


class Deleted(NamedTuple):
    rows: int
    size: int = 0  # By how much the history or the cache has shrunk.
    lease_ids: Sequence[str] = ()  # Those of the jobs' attempts.


# Measuring


def _page(table: str, key: str, select: str, where: str, after: Any, session: Session) -> tuple[list[Any], Any]:
    """Queries the next rows in order of key. Also returns their last key, unless the table ends with them."""
    last = session.execute(
        f"SELECT {key} FROM {table} WHERE {key} > ? ORDER BY {key} LIMIT 1 OFFSET {ROWS_MEASURED_PER_QUERY - 1}",
        [after],
    )
    span, ends = (f"{key} > ? AND {key} <= ?", [after, last[0][0]]) if last else (f"{key} > ?", [after])
    return session.execute(f"SELECT {select} FROM {table} WHERE {span} AND {where}", ends), last[0][0] if last else None


async def _scan(database: Database, table: str, key: str, select: str, where: str) -> list[Any]:
    """The first column of each page's rows. No query is long, however large the table."""
    values, after = [], 0 if key == "id" else b""
    while after is not None:
        rows, after = await database.read(partial(_page, table, key, select, where, after))
        values += [value for (value,) in rows if value is not None]
    return values


async def cache_size(database: Database) -> int:
    return int(sum(await _scan(database, "action_cache", "key", f"sum({_ENTRY_BYTES})", "TRUE")))


async def history_size(database: Database) -> int:
    """That of the ended jobs. A large result counts once."""
    sizes = await _scan(database, "jobs", "id", f"sum({_JOB_BYTES})", "ended_at > 0")
    return int(sum(sizes + await _scan(database, "large_results", "hash", "sum(length(result))", IS_IN_HISTORY)))


async def unused_results(database: Database) -> list[bytes]:
    """The hashes of the large results that are left over from cache entries that have been replaced."""
    return await _scan(database, "large_results", "hash", "hash", IS_UNUSED)


# Deleting


def _first_step(rows: list[Any], size_wanted: float) -> list[Any]:
    """The first rows that make up that size, or else one step. Each row starts with its size."""
    room = min(size_wanted, BYTES_PER_STEP)
    for number, row in enumerate(rows, 1):
        room -= row[0]
        if room <= 0:
            return rows[:number]
    return rows


def delete_jobs(session: Session, before: float, size_wanted: float = math.inf, spared: Iterable[int] = ()) -> Deleted:
    """Deletes some of the oldest jobs that ended before then. Another thread may be changing `spared`."""
    is_not_spared = f"AND id NOT IN {listed(ids)} " if (ids := list(spared)) else ""
    oldest = session.execute(
        f"SELECT {_JOB_BYTES} + {LARGE_BYTES}, id FROM jobs WHERE submitted_at <= ? AND ended_at > 0 AND ended_at <= ? "
        f"{is_not_spared}ORDER BY submitted_at, id LIMIT {ROWS_PER_STEP}",
        [before, before],
    )
    if not oldest:
        return Deleted(0)
    chosen = listed(job_id for _, job_id in _first_step(oldest, size_wanted))
    rows = session.execute(f"SELECT id, origin, progress, result_hash, {_JOB_BYTES} FROM jobs WHERE id IN {chosen}")
    jobs_by_label: dict[int, list[int]] = {}
    origins = {row[0]: records_pb2.JobOrigin.FromString(row[1]) for row in rows}
    lease_ids, size = [], sum(row[-1] for row in rows)
    for job_id, _, stored, _, _ in rows:
        progress = records_pb2.JobProgress.FromString(stored)
        lease_ids += [attempt.lease_id for attempt in progress.attempts]
        for one in {*origin_labels(origins[job_id]), *progress_labels(progress)}:
            jobs_by_label.setdefault(one, []).append(job_id)
    for one, ids in jobs_by_label.items():
        session.execute(f"DELETE FROM job_labels WHERE label = ? AND job IN {listed(ids)}", [one])
    session.execute(f"DELETE FROM jobs WHERE id IN {chosen}")
    forget_if_empty(session, origins.values())
    if hashes := list({row[3] for row in rows if row[3]}):
        left = f"SELECT length(result) FROM large_results WHERE {large_results.among(hashes)} AND NOT {IS_IN_HISTORY}"
        size += sum(length for (length,) in session.execute(left, hashes))
        large_results.delete_unused(session, hashes)
    return Deleted(len(rows), size, lease_ids)


def delete_entries(session: Session, before: float, size_wanted: float = math.inf) -> Deleted:
    """Deletes some of the action cache's least recently used entries, of those last used before then."""
    oldest = session.execute(
        f"SELECT {_ENTRY_BYTES}, key, result_hash FROM action_cache WHERE used_at < ? "
        f"ORDER BY used_at LIMIT {ROWS_PER_STEP}",
        [before],
    )
    if rows := _first_step(oldest, size_wanted):
        keys = [key for _, key, _ in rows]
        session.execute(f"DELETE FROM action_cache WHERE key IN ({','.join('?' * len(keys))})", keys)
        large_results.delete_unused(session, (result_hash for _, _, result_hash in rows))
    return Deleted(len(rows), sum(size for size, _, _ in rows))


def delete_events(session: Session, before: float, size_wanted: float = math.inf) -> Deleted:
    oldest = session.execute(f"SELECT length(event), id FROM bot_events WHERE at < ? LIMIT {ROWS_PER_STEP}", [before])
    if rows := _first_step(oldest, size_wanted):
        session.execute(f"DELETE FROM bot_events WHERE id IN {listed(event_id for _, event_id in rows)}")
    return Deleted(len(rows), sum(size for size, _ in rows))
