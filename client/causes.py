"""Asks why actions ran, and defines the answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..protos import causes_pb2
from .connection import Connection
from .newer_calls import NewerService, value_of


@dataclass(frozen=True, slots=True)
class CauseStep:
    """An input that changed, with the jobs that made its new and its old content."""

    path: str
    target: str
    job_id: int
    other_id: int


@dataclass(frozen=True, slots=True)
class Cause:
    kind: str  # Such as INPUT, ARGUMENTS, ENVIRONMENT, NOT_REPRODUCIBLE or EVICTED.
    subject: str
    text: str  # It completes "it ran because …".
    steps: tuple[CauseStep, ...]


@dataclass(frozen=True, slots=True)
class Difference:
    part: str  # INPUT, ARGUMENTS, ENVIRONMENT, PLATFORM or SETTING.
    change: str  # CHANGED, ADDED or REMOVED.
    name: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class JobDiff:
    job_id: int
    other_id: int | None
    causes: tuple[Cause, ...]  # There is at least one.
    differences: tuple[Difference, ...]
    has_more: bool


@dataclass(frozen=True, slots=True)
class CauseGroup:
    cause: Cause
    actions: int
    examples: tuple[tuple[int, str], ...]  # These are the ids and targets of its first jobs.


@dataclass(frozen=True, slots=True)
class BuildCauses:
    groups: tuple[CauseGroup, ...]  # The largest comes first.
    executed: int
    unlisted: int  # So many of those are in groups too small to be listed.
    is_cut: bool  # The build has more jobs than are explained.


def _service(connection: Connection) -> NewerService:
    return NewerService(connection, causes_pb2.DESCRIPTOR.services_by_name["Causes"], "saying why actions ran")


def _cause(message: causes_pb2.Cause) -> Cause:
    return value_of(Cause, message, steps=tuple(value_of(CauseStep, step) for step in message.steps))


def diff_job(connection: Connection, job_id: int, other_id: int, with_values: bool) -> JobDiff:
    request = causes_pb2.DiffJobRequest(id=job_id, other_id=other_id, with_values=with_values)
    reply = _service(connection).call("DiffJob", request)
    differences = tuple(value_of(Difference, one) for one in reply.differences)
    return JobDiff(job_id, reply.other_id or None, tuple(map(_cause, reply.causes)), differences, reply.has_more)


def explain_build(connection: Connection, build_id: str, instances: Sequence[str]) -> BuildCauses:
    """Each call explains some more jobs. This stops once it no longer gains on a build that is still running."""
    request, remaining = causes_pb2.ExplainBuildRequest(id=build_id, instance_names=instances), float("inf")
    while 0 < (reply := _service(connection).call("ExplainBuild", request)).remaining < remaining:
        remaining = reply.remaining
    groups = tuple(
        CauseGroup(_cause(group.cause), group.actions, tuple((one.job_id, one.target) for one in group.examples))
        for group in reply.groups
    )
    return value_of(BuildCauses, reply, groups=groups)
