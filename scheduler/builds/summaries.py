"""Makes the summary of a build, from its row or from its jobs alone."""

import time

from ...protos import jobs_pb2
from ...protos.build_records_pb2 import BuildRecord
from ...protos.builds_pb2 import Build
from ..database.builds.rows import BuildRow

_BY_WORST_JOB = {
    "PENDING": Build.RUNNING,
    "RUNNING": Build.RUNNING,
    "FAILED": Build.FAILED,
    "CANCELLED": Build.INTERRUPTED,
}


def from_row(row: BuildRow) -> Build:
    build = BuildRecord.FromString(row.record).build
    if build.status == Build.RUNNING and row.heard_until < time.time():
        build.status = Build.DISCONNECTED
    return build


def from_jobs(group: jobs_pb2.Group, instance: str) -> Build:
    return Build(
        id=group.name,
        instance_name=instance,
        status=next((status for state, status in _BY_WORST_JOB.items() if state in group.jobs), Build.SUCCEEDED),
        user=group.user,
        started_at=group.submitted_at,
        ended_at=group.ended_at,
        jobs=group.jobs,
    )
