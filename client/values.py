"""These are the values that the API returns. The CLI's `--json` prints the same fields under the same names.

A time is an aware `datetime`, or None if it has not come yet. Text that is not set is empty.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from ..storage.digests import Digest
from .dependencies import InputFrom

# This maps each key to its values, both for what a job needs and for what a bot or device has.
Properties: TypeAlias = Mapping[str, tuple[str, ...]]
Stream: TypeAlias = Literal["stdout", "stderr"]

# This is the exit code that timeout(1) uses.
EXIT_TIMED_OUT = 124


class _OpenEnum(StrEnum):
    """A newer server may send a value that this client does not know. It becomes `UNKNOWN_7`, after its number.

    Such a value is an instance of the enum like any other, but iterating over the enum does not list it.
    """

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not (isinstance(value, str) and re.fullmatch(r"UNKNOWN_-?[0-9]+", value)):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = value
        return unknown

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.value,)  # Early releases of Python 3.11 would look it up by name.

    @property
    def is_known(self) -> bool:
        return self.name in type(self).__members__


class JobState(_OpenEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


class Reason(_OpenEnum):
    """Why a job is PENDING or FAILED."""

    WAITING_FOR_SCHEDULING = "WaitingForScheduling"
    NO_MATCHING_BOT = "NoMatchingBot"
    DEPENDENCY = "Dependency"
    DEPENDENCY_NEVER_SATISFIED = "DependencyNeverSatisfied"
    NON_ZERO_EXIT_CODE = "NonZeroExitCode"
    JOB_LAUNCH_FAILURE = "JobLaunchFailure"
    TIMEOUT = "Timeout"
    DEADLINE = "Deadline"
    BOT_LOST = "BotLost"


class Availability(_OpenEnum):
    """The state of a bot or of a device."""

    IDLE = "idle"
    BUSY = "busy"
    DRAINING = "draining"
    QUARANTINED = "quarantined"
    DEAD = "dead"
    # Only a device has this state, and only among a bot's `missing_devices`.
    MISSING = "missing"

    @property
    def takes_work(self) -> bool:
        return self in (Availability.IDLE, Availability.BUSY)


def _exit_status(exit_code: int | None, timed_out: bool) -> int:
    if exit_code is None:
        return EXIT_TIMED_OUT if timed_out else 1
    if -128 < exit_code < 0:
        return 128 - exit_code  # Some bots report a signal as a negative code.
    # A shell keeps only the low eight bits, so a code such as 256 would look like success.
    return exit_code if 0 <= exit_code <= 255 else 255


@dataclass(frozen=True, slots=True)
class Output:
    """A file, directory or symlink that a command left. `cas download-…` takes the digest."""

    path: str
    kind: Literal["file", "directory", "symlink"]
    digest: Digest | None = None
    executable: bool = False
    target: str = ""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One lease of a job to a bot. An attempt that the bot handed back does not count towards the limit."""

    bot: str
    started_at: datetime | None
    ended_at: datetime | None
    cause: str
    devices: Mapping[str, str]
    handed_back: bool
    # These two cover all of its processes. They are None until it has ended, and if the bot did not measure it.
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    # If this is true, `cause` says whether it passed its own cap or the bot ran out.
    killed_for_memory: bool = False
    # If it stated no memory, this is how much was kept for it because of earlier runs.
    expected_memory_bytes: int | None = None
    # Its command failed, and that used up one of the job's `retries`.
    retried: bool = False
    # It gave way to a more urgent job, or is being stopped to do so.
    preempted: bool = False


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    name: str
    state: JobState
    reason: Reason | None
    # This says what went wrong, if the system failed to run the command or stopped it.
    message: str
    # This is None unless the command ran to its end.
    exit_code: int | None
    command: tuple[str, ...]
    needs: Properties
    # This is the bot of the latest attempt.
    bot: str
    attempts: tuple[Attempt, ...]
    user: str
    account: str
    group: str
    tags: tuple[str, ...]
    priority: int
    reservation: str
    allowed_bots: tuple[str, ...]
    exclusive: bool
    after: tuple[int, ...]
    after_any: tuple[int, ...]
    follows: int | None
    instance_name: str
    # This is False for a build tool's action.
    submitted: bool
    cached: bool
    submitted_at: datetime | None
    deadline_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    action_digest: Digest
    # These three are filled by `get` and `wait`, and not in listings.
    outputs: tuple[Output, ...]
    stdout_digest: Digest | None
    stderr_digest: Digest | None
    # These say which of other servers' keys in `needs` were translated or ignored, and warn of an image's tag.
    notes: tuple[str, ...] = ()
    # This is the image that a bot pulled for the result, as REGISTRY/PATH@DIGEST.
    image: str = ""
    # These four are filled by `get` and `wait`, and `env` only while the store still has the command.
    env: Mapping[str, str] = field(default_factory=dict)
    # It may run for this many seconds.
    timeout: float | None = None
    input_digest: Digest | None = None
    # These are the seconds so far in "queued", "fetch", "run", "upload" and "lost", which is earlier attempts.
    phases: Mapping[str, float] = field(default_factory=dict, compare=False)
    # These are the options that it was submitted with. `await_restart` is in seconds.
    retries: int = 0
    max_running: int | None = None
    preemptible: bool = False
    await_restart: float | None = None
    input_from: tuple[InputFrom, ...] = ()
    # In a sweep, this has the job's own value of each need and variable that is swept.
    sweep: Mapping[str, str] = field(default_factory=dict)
    # If `retry` made this job, this is the first job of those that it is a copy of.
    retry_of: int | None = None
    # The command declared these outputs, and did not make them. This is filled whenever `env` is.
    missing_outputs: tuple[str, ...] = ()

    @property
    def has_ended(self) -> bool:
        """In a state that this client does not know, a job has ended if it has a time of ending."""
        if self.state in (JobState.COMPLETED, JobState.FAILED, JobState.CANCELLED):
            return True
        return self.state not in (JobState.PENDING, JobState.RUNNING) and self.ended_at is not None

    @property
    def exit_status(self) -> int:
        """The status for a shell, once the job has ended: the command's exit code, 124 after a timeout, or else 1."""
        status = _exit_status(self.exit_code, self.reason is Reason.TIMEOUT)
        return status if self.state is JobState.COMPLETED else status or 1


def worst_exit_status(jobs: Iterable[Job]) -> int:
    """Returns the highest status. A cancelled job counts as 1, so it never hides a real failure's code."""
    return max((job.exit_status for job in jobs), default=0)


@dataclass(frozen=True, slots=True)
class JobPage:
    jobs: tuple[Job, ...]
    # This is empty on the last page.
    next_page: str


@dataclass(frozen=True, slots=True)
class LogChunk:
    stream: Stream
    data: bytes
    # Attempts count from 1. When the number rises, the job has started again and so has its output.
    attempt: int


@dataclass(frozen=True, slots=True)
class Verdict:
    """Bots that could start a job now, could later, or never could, for one reason."""

    # "unknown" stands for any verdict that a newer server has added.
    verdict: Literal["fits", "busy", "unfit", "unknown"]
    count: int
    # The text follows the count, as in "3 have xcode=15.0, need >=15.2".
    text: str
    key: str
    example_bots: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Explanation:
    summary: str
    rows: tuple[Verdict, ...]
    hints: tuple[str, ...]
    jobs_ahead: int
    # These three are None for a dry run.
    job_id: int | None
    state: JobState | None
    reason: Reason | None
    # These are the same notes as in `Job`.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Result:
    """How `Client.execute` ended."""

    # This is None if the command timed out.
    exit_code: int | None
    timed_out: bool
    # These two are empty if the output went to `on_output`.
    stdout: bytes
    stderr: bytes
    outputs: tuple[Output, ...]
    downloaded: tuple[Path, ...]
    bot: str
    cached: bool
    # This is None if the server is not Matchyard.
    job_id: int | None
    operation: str
    action_digest: Digest

    @property
    def exit_status(self) -> int:
        """The status for a shell: the command's exit code, or 124 after a timeout."""
        return _exit_status(self.exit_code, self.timed_out)


@dataclass(frozen=True, slots=True)
class Operation:
    """A dummy action, as last seen."""

    name: str
    done: bool
    bot: str
    error: str


@dataclass(frozen=True, slots=True)
class Device:
    handle: str
    bot: str
    state: Availability
    reason: str
    job_id: int | None
    properties: Properties
    # This is a phone's hardware serial or a GPU's UUID, if it has one that tells it from all others.
    hardware_id: str = ""
    # This is set only if the device is missing.
    last_seen_at: datetime | None = None
    # These are set only if the device itself is reserved, and not its whole bot.
    reservation: str = ""
    reserved_until: datetime | None = None


@dataclass(frozen=True, slots=True)
class Resource:
    total: float
    used: float


@dataclass(frozen=True, slots=True)
class Bot:
    id: str
    state: Availability
    # This says why the bot is draining, quarantined or dead.
    reason: str
    slots: int
    job_ids: tuple[int, ...]
    properties: Properties
    resources: Mapping[str, Resource]
    devices: tuple[Device, ...]
    reservation: str
    reserved_until: datetime | None
    # This is empty if the bot serves every instance.
    instance_name: str
    last_seen_at: datetime | None
    version: str
    # This is when another bot with this id was last refused, if that was in the last 15 minutes.
    clashed_at: datetime | None = None
    # These are the values of its `--pull-images`.
    pull_images: tuple[str, ...] = ()
    # The bot no longer lists these, and they have not turned up elsewhere.
    missing_devices: tuple[Device, ...] = ()


@dataclass(frozen=True, slots=True)
class BotEvent:
    at: datetime | None
    kind: str
    detail: str


@dataclass(frozen=True, slots=True)
class History:
    """The jobs that ran on a bot and the events that happened to it, both oldest first."""

    jobs: tuple[Job, ...]
    events: tuple[BotEvent, ...]


@dataclass(frozen=True, slots=True)
class OnDemandEntry:
    """An `[on-demand.NAME]` entry of the server's configuration, and its bots."""

    name: str
    instance_name: str
    # This is false if an outside scaler starts the bots. Of the four phases, only `running` is then counted.
    has_commands: bool
    min: int
    max: int
    wanted: int
    starting: int
    running: int
    draining: int
    stopping: int
    # This is what `job why` says about the entry.
    progress: str
    is_failing: bool


@dataclass(frozen=True, slots=True)
class Rollout:
    """What `fleet.run` submitted. With no bot to run on, it has no jobs."""

    group: str
    job_ids: tuple[int, ...]
    bots: tuple[Bot, ...]
    # These bots match, but are draining, quarantined, dead or reserved for others, or have no working device that fits.
    skipped: tuple[Bot, ...]
