"""Gathers jobs for one SubmitJobs call, which the server accepts whole or not at all."""

import secrets
from collections.abc import Iterable
from hashlib import sha256
from typing import TypedDict

from ..common.errors import BadRequest
from ..common.limits import JOBS_PER_REQUEST_MAX, PRIORITY_MAX, PRIORITY_MIN
from ..common.text import checked_text
from ..protos import jobs_pb2
from .command import Command, Upload, check_seconds
from .connection import Connection
from .dependencies import JOB_ID_MAX, Dependencies, InputFrom, dependency_ids, input_lists
from .durations import Duration
from .features import require
from .logs import JOBS
from .needs import several
from .request_ids import naming_unknown_outcome, request_id_or_new

COUNT_MAX = 2**32 - 1
# The fields of a job that the first release would ignore, each with its feature and its flag.
_NEWER_FIELDS = {
    "input_from": ("pipelines", "--input-from"),
    "retries": ("retries", "--retries"),
    "max_running": ("throttles", "--max-running"),
    "preemptible": ("preemption", "--preemptible"),
    "await_restart_seconds": ("await-restart", "--await-restart"),
}


class JobOptions(TypedDict, total=False):
    """These options say how a job is labelled and scheduled, and which other jobs it depends on."""

    name: str
    group: str
    tags: str | Iterable[str]
    account: str
    # A lower number runs sooner.
    priority: int
    # The job has to start within this many seconds from now.
    deadline: Duration | None
    max_attempts: int | None
    # A command that fails or times out runs again this often, on another device or bot if there is one.
    retries: int
    # At most this many jobs of the group run at once.
    max_running: int | None
    # The job is stopped and queued again if that lets a more urgent one start.
    preemptible: bool
    reservation: str
    # The job may run on any one of these bots.
    bots: str | Iterable[str]
    exclusive: bool
    # These jobs have to succeed first.
    after: Dependencies
    # These jobs have to end first, in any way.
    after_any: Dependencies
    # These jobs have to succeed first, and the server then lays their outputs into the job's inputs.
    input_from: Dependencies | InputFrom | Iterable[InputFrom]
    # A submission that repeats this gets the jobs of the first, and queues no more.
    request_id: str


def check_range(number: int, low: int, high: int, what: str) -> int:
    if not low <= number <= high:
        raise BadRequest(f"{what} is from {low:,} to {high:,}, not {number}")
    return number


def check_priority(priority: int) -> int:
    return check_range(priority, PRIORITY_MIN, PRIORITY_MAX, "a priority")


def job_ids(ids: int | Iterable[int]) -> list[int]:
    """Turns one id or many into a list without repeats."""
    unique = [ids] if isinstance(ids, int) else dict.fromkeys(ids)
    return [check_range(job_id, 1, JOB_ID_MAX, "a job id") for job_id in unique]


def check_keywords(given: Iterable[str], known: Iterable[str]) -> None:
    """Refuses unknown keywords. Otherwise a misspelt filter would be ignored, and would match every job."""
    if unknown := sorted(set(given).difference(known)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}: the keywords are {', '.join(known)}")


def check_job_count(number: int) -> None:
    if number > JOBS_PER_REQUEST_MAX:
        raise BadRequest(f"that makes {number:,} jobs; one submission holds at most {JOBS_PER_REQUEST_MAX:,}")


def new_group(prefix: str, request_id: str = "") -> str:
    """Makes up a name, which is the same for the same request."""
    return f"{prefix}-{sha256(request_id.encode()).hexdigest()[:8] if request_id else secrets.token_hex(4)}"


def job_spec(options: JobOptions, submission: "Submission | None" = None) -> jobs_pb2.JobSpec:
    """The options may name the steps of `submission`."""
    check_keywords(options, JobOptions.__annotations__)
    deadline, max_attempts = options.get("deadline"), options.get("max_attempts")
    max_running = options.get("max_running")
    return jobs_pb2.JobSpec(
        name=checked_text(options.get("name", "")),
        group=checked_text(options.get("group", "")),
        tags=several(options.get("tags", ())),
        account=checked_text(options.get("account", "")),
        priority=check_priority(options.get("priority", 0)),
        start_within_seconds=0 if deadline is None else check_seconds(deadline, "a deadline"),
        max_attempts=0 if max_attempts is None else check_range(max_attempts, 1, COUNT_MAX, "the number of attempts"),
        retries=check_range(options.get("retries", 0), 0, COUNT_MAX, "the number of retries"),
        max_running=0 if max_running is None else check_range(max_running, 1, COUNT_MAX, "the limit on running jobs"),
        preemptible=options.get("preemptible", False),
        reservation=checked_text(options.get("reservation", "")),
        bots=several(options.get("bots", ())),
        exclusive=options.get("exclusive", False),
        after=dependency_ids(options.get("after", ()), submission),
        after_any=dependency_ids(options.get("after_any", ()), submission),
        input_from=input_lists(options.get("input_from", ()), submission),
    )


class Submission:
    def __init__(self, connection: Connection, request_id: str = "") -> None:
        self._connection = connection
        self._upload = Upload(connection)
        # The id makes it safe to send the request again when its answer was lost.
        self._request = jobs_pb2.SubmitJobsRequest(
            instance_name=connection.instance_name, request_id=request_id_or_new(request_id)
        )

    def group_name(self, prefix: str) -> str:
        return new_group(prefix, self._request.request_id)

    def template(self, command: Command, options: jobs_pb2.JobSpec) -> jobs_pb2.JobSpec:
        """Returns a copy of `options` that runs `command`, ready for `add`."""
        action = self._upload.add(command)
        spec = jobs_pb2.JobSpec(action_digest=action.to_proto(), digest_function=action.function)
        spec.MergeFrom(options)
        return spec

    def add(self, *parts: jobs_pb2.JobSpec) -> int:
        """Adds one job, merged from `parts`. Returns the number by which later jobs name it."""
        spec = self._request.jobs.add()
        for part in parts:
            spec.MergeFrom(part)
        return -len(self._request.jobs)

    def send(self) -> list[int]:
        for field, (feature, flag) in _NEWER_FIELDS.items():
            if any(getattr(spec, field) for spec in self._request.jobs):
                require(self._connection, feature, flag)
        self._upload.send()
        with naming_unknown_outcome(self._connection, self._request.request_id):
            return list(self._connection.call(JOBS, "SubmitJobs", self._request).ids)
