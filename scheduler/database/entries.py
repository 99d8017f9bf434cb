"""Journal entries: made from the core's effects, folded into the tables, and read back after a restart."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...common.limits import MIB
from ...common.needs.vocabulary import Vocabulary
from ...protos import records_pb2
from ...storage.server import cache_key
from ..core.effects import Effects
from ..core.model import Job, State
from ..core.scheduler import Snapshot
from ..engine.state import encoding as records
from .action_results import store_results
from .connections import Session, insert
from .labels import label, origin_labels, progress_labels

Entry = records_pb2.JournalEntry
_Fact = Entry.Fact
# Past this, another entry begins: a value in either database is limited to 1 GB, and a message to 2.
ENTRY_BYTES = 4 * MIB


def fills_cache(job: Job) -> bool:
    return job.state == State.COMPLETED and job.payload.cacheable and bool(job.attempts)


def encode(effects: Effects) -> Iterator[Entry]:
    """The state of everything that `effects` names, as it is now. Nearly always one entry."""
    entry, size = Entry(), 0
    for job in effects.jobs.values():
        if size > ENTRY_BYTES:
            yield entry
            entry, size = Entry(), 0
        work: records.Work = job.payload
        progress = records.progress_of(job).SerializeToString()
        row = entry.jobs.add(id=job.id, progress=progress)
        size += len(progress)
        if job.outcome and job.outcome.result is not None:
            row.result = result = job.outcome.result.SerializeToString()
            size += len(result)
            if fills_cache(job):
                row.cache_key = cache_key(job.demand.instance, work.digest)
        if not work.is_stored:
            row.origin, work.is_stored = work.origin, True
            size += len(work.origin)
    for bot_id, bot in effects.bots.items():
        if size > ENTRY_BYTES:
            yield entry
            entry, size = Entry(), 0
        size += len(bot.offer.source) if bot else 0
        entry.facts.add(kind=_Fact.BOT, key=bot_id, value=records.encode_bot(bot) if bot else None)
    for bot_id, holds in effects.holds.items():
        entry.facts.add(kind=_Fact.HOLDS, key=bot_id, value=records.encode_holds(holds) if holds else None)
    for batch_id, batch in effects.batches.items():
        entry.facts.add(kind=_Fact.BATCH_FAILURES, key=str(batch_id), value=b"%d" % batch.failures if batch else None)
    for event in effects.events:
        entry.events.add(bot=event.bot_id, at=event.at, kind=event.kind, detail=event.detail)
    yield entry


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
    _fold_jobs(session, merged.jobs)
    facts = {(fact.kind, fact.key.encode()): fact.value if fact.HasField("value") else None for fact in merged.facts}
    if merged.jobs:
        # Kept apart from the jobs, so that pruning them all gives no id out twice.
        facts[_Fact.LAST_JOB_ID, b""] = b"%d" % max(_last_job_id(session), *(row.id for row in merged.jobs))
    kept = [(*key, value) for key, value in facts.items() if value is not None]
    insert(session, "facts", kept, "ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value")
    for key in (key for key, value in facts.items() if value is None):
        session.execute("DELETE FROM facts WHERE kind = ? AND key = ?", key)
    events = [(label("bot", event.bot), event.at, event.SerializeToString()) for event in merged.events]
    insert(session, "bot_events (bot, at, event)", events)


def _fold_jobs(session: Session, changes: Iterable[Entry.Job]) -> None:
    origins, latest = {}, {}
    for change in changes:
        latest[job_id := change.id] = change
        if origin := change.origin:
            origins[job_id] = origin
    rows, labels, cached = [], set[tuple[int, int]](), {}
    for job_id, change in latest.items():
        progress = records_pb2.JobProgress.FromString(change.progress)
        origin, submitted_at = origins.get(job_id, b""), 0.0
        if origin:
            arrived = records_pb2.JobOrigin.FromString(origin)
            submitted_at = arrived.submitted_at
            labels.update([(one, job_id) for one in origin_labels(arrived)])
        labels.update([(one, job_id) for one in progress_labels(progress)])
        result = change.result if change.HasField("result") else None
        rows.append((job_id, progress.state, submitted_at, progress.ended_at, origin, change.progress, result))
        if key := change.cache_key:
            cached[key] = (key, progress.ended_at, result)
    updated = ", ".join(f"{column} = excluded.{column}" for column in ("state", "ended_at", "progress", "result"))
    insert(session, "jobs", rows, f"ON CONFLICT (id) DO UPDATE SET {updated}")
    insert(session, "job_labels", sorted(labels), "ON CONFLICT DO NOTHING")
    store_results(session, sorted(cached.values()))


def append_all(first_number: int, entries: Sequence[bytes], session: Session) -> None:
    """For a commit of several entries. Safe to repeat."""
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
    snapshot: Snapshot
    last_job_id: int


def load(session: Session, vocabulary: Vocabulary, read_needs: records.NeedsReader) -> Stored:
    """After `recover`."""

    def facts(kind: int) -> list[tuple[str, bytes]]:
        rows = session.execute("SELECT key, value FROM facts WHERE kind = ? ORDER BY key", [kind])
        return [(key.decode(), value) for key, value in rows]

    unfinished = session.execute(
        f"SELECT id, origin, progress FROM jobs WHERE state IN ({State.PENDING:d}, {State.RUNNING:d}) ORDER BY id"
    )
    snapshot = Snapshot(
        jobs=[
            records.decode_job(job_id, origin, progress, None, read_needs) for job_id, origin, progress in unfinished
        ],
        bots=[records.decode_bot(bot_id, value, vocabulary) for bot_id, value in facts(_Fact.BOT)],
        holds={bot_id: records.decode_holds(value) for bot_id, value in facts(_Fact.HOLDS)},
        batch_failures={int(batch_id): int(value) for batch_id, value in facts(_Fact.BATCH_FAILURES)},
    )
    return Stored(snapshot, _last_job_id(session))
