"""Folds the journal's entries into the tables, and reads the tables back after a restart."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...common.limits import MIB
from ...protos import jobs_pb2, records_pb2
from . import large_results
from .action_results import store_late_results
from .builds.from_jobs import note_builds
from .connections import Session, insert
from .job_index import event_label, origin_labels, progress_labels
from .usage.counting import count_endings

Entry = records_pb2.JournalEntry
_Fact = Entry.Fact
# Past this, another entry begins: a value in either database is limited to 1 GB, and a message to 2.
ENTRY_BYTES = 4 * MIB
# Sorting and freeing rows holds the GIL, and so holds up the event loop.
CHANGES_PER_STEP = 2000


def fold(session: Session, entries: Sequence[bytes], last_number: int) -> None:
    """Brings the tables up to date with the journal's entries, in order, and drops those entries."""
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += len(entry)
        if size > ENTRY_BYTES or end == len(entries):
            _fold_entry(session, Entry.FromString(b"".join(entries[start:end])))  # Joining messages joins their lists.
            start, size = end, 0
    session.execute("DELETE FROM journal WHERE number <= ?", [last_number])


def _fold_entry(session: Session, merged: Entry) -> None:
    starts = range(0, len(merged.jobs), CHANGES_PER_STEP)
    last_ids = [_fold_jobs(session, merged.jobs[start : start + CHANGES_PER_STEP]) for start in starts]
    facts = {(fact.kind, fact.key.encode()): fact.value if fact.HasField("value") else None for fact in merged.facts}
    if last_ids:
        # The last id is kept apart from the jobs, so that no id is given out twice after they are all pruned.
        facts[_Fact.LAST_JOB_ID, b""] = b"%d" % max(_last_job_id(session), *last_ids)
    kept = [(*key, value) for key, value in facts.items() if value is not None]
    insert(session, "facts", kept, "ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value")
    for key in (key for key, value in facts.items() if value is None):
        session.execute("DELETE FROM facts WHERE kind = ? AND key = ?", key)
    events = [(event_label(event), event.at, event.SerializeToString()) for event in merged.events]
    insert(session, "bot_events (bot, at, event)", events)


def _fold_jobs(session: Session, changes: Iterable[Entry.Job]) -> int:
    """Returns the highest of their ids."""
    origins, cache_keys, sources, latest = {}, {}, {}, {}
    for change in changes:
        latest[job_id := change.id] = change
        if origin := change.origin:
            origins[job_id] = origin
        if key := change.cache_key:
            cache_keys[job_id], sources[key] = key, change.cache_source or None
    rows, labels, cached, ended = [], set[tuple[int, int]](), {}, {}
    arrivals = []
    for job_id, change in latest.items():
        progress = records_pb2.JobProgress.FromString(change.progress)
        origin, arrived, submitted_at = origins.get(job_id, b""), None, 0.0
        if origin:
            arrived = records_pb2.JobOrigin.FromString(origin)
            submitted_at = arrived.submitted_at
            arrivals.append(arrived)
            if arrived.HasField("unmerged_action"):  # The only kind of origin that replaces an earlier one.
                session.execute("UPDATE jobs SET origin = ? WHERE id = ?", [origin, job_id])
            labels.update([(one, job_id) for one in origin_labels(arrived)])
        labels.update([(one, job_id) for one in progress_labels(progress)])
        if progress.ended_at:
            ended[job_id] = arrived, progress
        result = change.result if change.HasField("result") else None
        rows.append((job_id, progress.state, submitted_at, progress.ended_at, origin, change.progress, result))
        if job_id in cache_keys:
            cached[cache_keys[job_id]] = (cache_keys[job_id], progress.ended_at, result)
    count_endings(session, ended)
    note_builds(session, arrivals)
    changing = ("state", "ended_at", "progress", "result", "result_hash")
    updated = ", ".join(f"{column} = excluded.{column}" for column in changing)
    insert(session, "jobs", large_results.store(session, rows), f"ON CONFLICT (id) DO UPDATE SET {updated}")
    insert(session, "job_labels", sorted(labels), "ON CONFLICT DO NOTHING")
    store_late_results(session, sorted(cached.values()), sources)
    return max(latest)


def append_all(first_number: int, entries: Sequence[bytes], session: Session) -> None:
    """Commits several entries at once. It is safe to repeat."""
    for row in enumerate(entries, first_number):
        insert(session, "journal", [row], "ON CONFLICT (number) DO UPDATE SET entry = excluded.entry")


def _last_job_id(session: Session) -> int:
    rows = session.execute("SELECT value FROM facts WHERE kind = ?", [_Fact.LAST_JOB_ID])
    return int(rows[0][0]) if rows else 0


def recover(session: Session) -> None:
    """Folds what the last scheduler left in the journal."""
    if rows := session.execute("SELECT number, entry FROM journal ORDER BY number"):
        fold(session, [entry for _, entry in rows], rows[-1][0])


class Stored(NamedTuple):
    unfinished_jobs: list[tuple[int, bytes, bytes]]  # The id, origin and progress of each, in order of id.
    bots: list[tuple[str, bytes]]
    holds: list[tuple[str, bytes]]
    batch_failures: dict[int, int]
    last_job_id: int
    estimates: list[bytes]
    started_bots: list[tuple[str, bytes]]


def load(session: Session) -> Stored:
    """All that a new scheduler needs. Call `recover` first."""

    def facts(kind: int) -> list[tuple[str, bytes]]:
        rows = session.execute("SELECT key, value FROM facts WHERE kind = ? ORDER BY key", [kind])
        return [(key.decode(), value) for key, value in rows]

    states = f"({jobs_pb2.PENDING:d}, {jobs_pb2.RUNNING:d})"
    return Stored(
        session.execute(f"SELECT id, origin, progress FROM jobs WHERE state IN {states} ORDER BY id"),
        facts(_Fact.BOT),
        facts(_Fact.HOLDS),
        {int(batch_id): int(value) for batch_id, value in facts(_Fact.BATCH_FAILURES)},
        _last_job_id(session),
        [value for _, value in facts(_Fact.ESTIMATE)],
        facts(_Fact.STARTED_BOT),
    )
