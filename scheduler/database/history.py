"""Queries over stored jobs and bots' events. Each runs in a database thread, on folded tables."""

from collections.abc import Collection
from typing import NamedTuple

from ...protos import jobs_pb2, records_pb2
from .connections import Session, listed
from .job_index import label, retry_label
from .large_results import RESULT

# Enough to tell a rare label from a common one.
COUNTED_MAX = 5000
ID_MAX = 2**63 - 1
EVENTS_PER_HOLD_KEPT = 5

BotEvent = records_pb2.JournalEntry.BotEvent


class JobRow(NamedTuple):
    id: int
    origin: bytes  # A JobOrigin.
    progress: bytes  # A JobProgress.
    result: bytes | None  # An ActionResult.


def get_jobs(session: Session, ids: Collection[int], *, with_results: bool = True) -> list[JobRow]:
    result = RESULT if with_results else "NULL"
    rows = session.execute(f"SELECT id, origin, progress, {result} FROM jobs WHERE id IN {listed(ids)}")
    return list(map(JobRow._make, rows))


def get_states(session: Session, ids: Collection[int]) -> dict[int, int]:
    return dict(session.execute(f"SELECT id, state FROM jobs WHERE id IN {listed(ids)}"))


def labelled(session: Session, wanted: int) -> list[int]:
    return [job for (job,) in session.execute("SELECT job FROM job_labels WHERE label = ? ORDER BY job", [wanted])]


def latest_copies(session: Session, originals: Collection[int]) -> dict[int, int]:
    """The id of the newest copy of each job that has been retried."""
    by_label = {retry_label(job_id): job_id for job_id in originals}
    rows = session.execute(f"SELECT label, max(job) FROM job_labels WHERE label IN {listed(by_label)} GROUP BY label")
    return {by_label[one]: job_id for one, job_id in rows}


def _label_sets(chosen: jobs_pb2.JobFilter) -> list[set[int]]:
    """A job has to have one label of each set."""
    by_kind = {
        "name": chosen.names,
        "user": chosen.users,
        "account": chosen.accounts,
        "group": chosen.groups,
        "pool": chosen.pools,
        "reservation": chosen.reservations,
        "instance": chosen.instance_names,
    }
    sets = [{label(kind, value) for value in values} for kind, values in by_kind.items()]
    sets.append({label(kind, bot) for bot in chosen.bots for kind in ("bot", "pinned")})
    return [labels for labels in sets if labels] + [{label("tag", tag)} for tag in set(chosen.tags)]


def _count(session: Session, table_and_column: tuple[str, str], values: Collection[int]) -> int:
    table, column = table_and_column
    matching = f"SELECT 1 FROM {table} WHERE {column} IN {listed(values)} LIMIT {COUNTED_MAX}"
    return int(session.execute(f"SELECT count(*) FROM ({matching}) AS some_rows")[0][0])


def _has_label(labels: Collection[int]) -> str:
    return f"EXISTS (SELECT 1 FROM job_labels AS l WHERE l.label IN {listed(labels)} AND l.job = jobs.id)"


def find_ids(session: Session, chosen: jobs_pb2.JobFilter, before: int, limit: int) -> list[int]:
    """Newest first. Walks the index of the filter that fewest jobs pass, and tests the others on each."""
    sets, states = _label_sets(chosen), set[int](chosen.states)
    low, high, since, until = 0, before - 1, chosen.since, chosen.until or float("inf")
    if chosen.since or chosen.until:
        bounds = "SELECT min(id + 0), max(id + 0) FROM jobs WHERE submitted_at BETWEEN ? AND ?"
        [(low, last)] = session.execute(bounds, [since, until])
        if low is None:
            return []
        high = min(high, last)

    # `+ 0` keeps the planner from choosing another index than ours.
    walks, order = ["jobs WHERE TRUE"], "id"
    if chosen.ids:
        walks = [f"jobs WHERE id IN {listed(chosen.ids)}"]
    elif sets or states:
        counts = [_count(session, ("job_labels", "label"), labels) for labels in sets]
        if states and _count(session, ("jobs", "state"), states) < min(counts, default=ID_MAX):
            walks = [f"jobs WHERE state = {state:d}" for state in states]
        else:
            labels = sets.pop(counts.index(min(counts)))
            walks = [
                f"job_labels AS walked CROSS JOIN jobs WHERE walked.label = {one:d} AND id = job" for one in labels
            ]
            order = "job"
    tests = [f"{order} BETWEEN {low:d} AND {high:d}", "submitted_at + 0 BETWEEN ? AND ?"]
    tests += [f"state + 0 IN {listed(states)}"] if states else []
    tests += map(_has_label, sets)
    rest = f"AND {' AND '.join(tests)} ORDER BY {order} DESC LIMIT {limit:d}"
    found = {job for walk in walks for (job,) in session.execute(f"SELECT id FROM {walk} {rest}", [since, until])}
    return sorted(found, reverse=True)[:limit]


def ran_on(
    session: Session, bot_id: str, since: float, until: float, limit: int, instances: Collection[str] | None = None
) -> list[JobRow]:
    """The newest jobs that started an attempt on the bot within those times, oldest first."""
    within = "" if instances is None else f"AND {_has_label({label('instance', name) for name in instances})}"
    ids = session.execute(
        f"SELECT id FROM job_labels CROSS JOIN jobs WHERE label = ? AND id = job {within} "
        "AND submitted_at + 0 <= ? AND (ended_at = 0 OR ended_at >= ?) ORDER BY job DESC LIMIT ?",
        [label("bot", bot_id), until, since, 2 * limit],
    )
    starts = []
    for row in get_jobs(session, [job_id for (job_id,) in ids], with_results=False):
        attempts = records_pb2.JobProgress.FromString(row.progress).attempts
        if times := [one.started_at for one in attempts if one.bot == bot_id and _is_within(one, since, until)]:
            starts.append((max(times), row))
    return [row for _, row in sorted(starts)[-limit:]]


def _is_within(attempt: jobs_pb2.Attempt, since: float, until: float) -> bool:
    """A bot's next job starts at the very moment that the last one ends, and so did not run beside it."""
    return since <= attempt.started_at < until or attempt.started_at == attempt.ended_at == until


def bot_events(session: Session, bot_id: str, since: float, until: float, limit: int) -> list[BotEvent]:
    """The newest events, oldest first. A share of the places is kept for changes of holds, however old they are."""
    holds, others = (
        session.execute(
            "SELECT at, id, event FROM bot_events WHERE bot = ? AND at BETWEEN ? AND ? "
            "ORDER BY at DESC, id DESC LIMIT ?",
            [label(kind, bot_id), since, until, limit],
        )
        for kind in ("holds", "bot")
    )
    kept = limit // EVENTS_PER_HOLD_KEPT
    rows = (holds[:kept] + sorted(holds[kept:] + others, reverse=True))[:limit]
    return [BotEvent.FromString(event) for _, _, event in sorted(rows)]


def _within(instances: Collection[str], job: str) -> str:
    labels = listed(label("instance", name) for name in instances)
    return (
        f"AND EXISTS (SELECT 1 FROM job_labels AS l WHERE l.label IN {labels} AND l.job = {job})" if instances else ""
    )


def latest_labelled(
    session: Session, wanted: Collection[int], before: int, instances: Collection[str], limit: int
) -> list[int]:
    """The newest jobs that have one of the labels. They may be of any instance if none is given."""
    rest = f"AND job < {before:d} {_within(instances, 'walked.job')} ORDER BY job DESC LIMIT {limit:d}"
    walks = (
        f"SELECT * FROM (SELECT job FROM job_labels AS walked WHERE label = {one:d} {rest}) AS w" for one in wanted
    )
    return sorted({job for (job,) in session.execute(" UNION ALL ".join(walks))}, reverse=True)[:limit]


def first_of_group(session: Session, name: str, instances: Collection[str], limit: int) -> list[tuple[int, int]]:
    return session.execute(
        "SELECT id, state FROM job_labels AS walked CROSS JOIN jobs WHERE walked.label = ? AND id = walked.job "
        f"{_within(instances, 'id')} ORDER BY walked.job LIMIT {limit:d}",
        [label("group", name)],
    )
