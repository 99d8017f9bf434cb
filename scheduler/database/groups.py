"""Sums up whole groups of jobs, without reading the record of each job."""

from collections.abc import Collection, Sequence

from ...protos import jobs_pb2, records_pb2
from .connections import Session, listed
from .job_index import label

# No further group is begun once this many jobs have been counted.
JOBS_COUNTED_MAX = 100_000


def sum_up(session: Session, names: Sequence[str], instances: Collection[str] | None) -> jobs_pb2.GroupList:
    """Counts only the jobs of `instances`, unless that is None."""
    within = ""
    if instances is not None:
        labels = listed(label("instance", name) for name in instances)
        within = f"AND EXISTS (SELECT 1 FROM job_labels AS l WHERE l.label IN {labels} AND l.job = jobs.id)"
    query = (
        "SELECT state, count(*), min(id), max(id), min(submitted_at), max(ended_at) FROM job_labels AS walked "
        f"CROSS JOIN jobs WHERE walked.label = ? AND id = walked.job {within} GROUP BY state + 0, state"
    )
    reply, counted = jobs_pb2.GroupList(), 0
    for name in names:
        if counted >= JOBS_COUNTED_MAX:
            break
        reply.names_covered += 1
        if rows := session.execute(query, [label("group", name)]):
            states, numbers, first_ids, last_ids, starts, ends = zip(*rows, strict=True)
            first = session.execute("SELECT origin FROM jobs WHERE id = ?", [min(first_ids)])
            reply.groups.add(
                name=name,
                user=records_pb2.JobOrigin.FromString(first[0][0]).user if first else "",
                jobs=dict(zip(map(jobs_pb2.JobState.Name, states), numbers, strict=True)),
                submitted_at=min(starts),
                ended_at=max(ends) if all(ends) else 0,
                last_job_id=max(last_ids),
            )
            counted += sum(numbers)
    return reply
