"""Keeps a row for each invocation that has sent actions, so that a build without events can be listed too.

Only the journal's fold adds to this table. So it never waits for the transaction of a stream of events.
"""

from collections.abc import Iterable

from ....protos import records_pb2
from ..connections import Session, insert
from ..job_index import label
from .rows import build_key

COLUMNS = "key, name, instance, user_label, started_at, build_id, instance_name"
JOBS_PER_STEP = 2000


def note_builds(session: Session, origins: Iterable[records_pb2.JobOrigin]) -> None:
    firsts: dict[tuple[str, str], records_pb2.JobOrigin] = {}
    for origin in origins:
        if not origin.submitted and (build_id := origin.spec.group):
            firsts.setdefault((origin.instance_name, build_id), origin)
    rows = [
        (
            *(build_key(instance, build_id), label("group", build_id), label("instance", instance)),
            *(label("user", origin.user), origin.submitted_at, build_id.encode(), instance.encode()),
        )
        for (instance, build_id), origin in firsts.items()
    ]
    insert(session, f"job_builds ({COLUMNS})", rows, "ON CONFLICT DO NOTHING")


def note_stored_builds(session: Session) -> None:
    """Fills the new table from the jobs of the first format."""
    last_id = 0
    while rows := session.execute(
        f"SELECT id, origin FROM jobs WHERE id > ? ORDER BY id LIMIT {JOBS_PER_STEP}", [last_id]
    ):
        note_builds(session, (records_pb2.JobOrigin.FromString(origin) for _, origin in rows))
        last_id = rows[-1][0]


def forget_if_empty(session: Session, origins: Iterable[records_pb2.JobOrigin]) -> None:
    """Call this once these jobs have been deleted."""
    for instance, build_id in {(origin.instance_name, origin.spec.group) for origin in origins if origin.spec.group}:
        has_instance = "EXISTS (SELECT 1 FROM job_labels AS l WHERE l.label = job_builds.instance AND l.job = own.job)"
        has_jobs = f"EXISTS (SELECT 1 FROM job_labels AS own WHERE own.label = job_builds.name AND {has_instance})"
        session.execute(f"DELETE FROM job_builds WHERE key = ? AND NOT {has_jobs}", [build_key(instance, build_id)])
