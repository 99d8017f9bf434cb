"""The things that the core keeps track of, and the words for them.

An *action* is what a client uploads. A *job* is the scheduler's promise to run one. An *operation*
(`Caller`) is one client's handle on a job. A *lease* is one *attempt* at a job on one bot.
A *shape* is a distinct demand, and a *class* a distinct kind of host.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from ...common.errors import Code
from ...common.limits import ACTION_TIMEOUT_DEFAULT_SECONDS
from ...common.needs.clauses import Properties
from ...common.needs.language import Needs
from .offers import DEFAULT_FUNCTION, Offer, Runtime
from .scaling.entries import Progress

if TYPE_CHECKING:
    from google.rpc.status_pb2 import Status

    from ...protos.remote_execution_pb2 import ActionResult
    from ...storage.digests import Digest

CLASH_SHOWN_SECONDS = 15 * 60.0

# The numbers of these enums are those of the wire and of the database.


class State(IntEnum):
    PENDING = 1
    RUNNING = 2
    COMPLETED = 3
    FAILED = 4
    CANCELLED = 5


NEXT_STATES = {
    State.PENDING: {State.RUNNING, State.COMPLETED, State.FAILED, State.CANCELLED},  # COMPLETED: from the cache.
    State.RUNNING: {State.PENDING, State.COMPLETED, State.FAILED, State.CANCELLED},
}


class Reason(IntEnum):
    NoReason = 0
    WaitingForScheduling = 1
    NoMatchingBot = 2
    Dependency = 3
    DependencyNeverSatisfied = 4
    NonZeroExitCode = 5
    JobLaunchFailure = 6
    Timeout = 7
    Deadline = 8
    BotLost = 9


class BotStatus(IntEnum):
    OK = 1
    UNHEALTHY = 2
    HOST_REBOOTING = 3
    BOT_TERMINATING = 4
    INITIALIZING = 5


class LeaseState(IntEnum):
    PENDING = 1
    ACTIVE = 2
    COMPLETED = 4
    CANCELLED = 5


class Availability(IntEnum):
    IDLE = 1
    BUSY = 2
    DRAINING = 3
    QUARANTINED = 4
    DEAD = 5


Place = tuple[str, str]  # A bot's id, and a device's handle or "" for the whole bot.


class Demand(NamedTuple):
    """Everything that decides where a job may run."""

    needs: Needs = Needs()
    instance: str = ""
    function: str = DEFAULT_FUNCTION
    exclusive: bool = False
    reservation: str = ""
    # Bots that have failed to launch this job, and places where its command has failed.
    avoid: frozenset[str | Place] = frozenset()
    # Like `avoid`, these two are set only in the demand that a job is queued with. See `placement/expected_memory.py`.
    expected_memory: int = 0  # In bytes, and one of the steps of `matching/memory_steps.py`.
    takes_small_bot: bool = False  # Even one with less memory than that.


class Usage(NamedTuple):
    """What the processes of one attempt used together, as far as its bot has said."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    killer: str = ""  # Who killed it for its memory, in the words of `dialect.MEMORY_KILL`.


UNMEASURED = Usage()
EstimateKey = tuple[str, str, str]  # An instance, a target and a mnemonic.


class Estimate(NamedTuple):
    seconds: float = 0.0
    memory_bytes: int = 0
    learned_at: float = 0.0


class Logs(NamedTuple):
    """Where the storage has what one attempt printed. The core does not read it."""

    stdout: "Digest"
    stderr: "Digest"


class Outcome(NamedTuple):
    """How an attempt or a job ended. The core reads neither `result` nor `status`."""

    code: int = Code.OK
    message: str = ""
    exit_code: int | None = None
    result: "ActionResult | None" = None
    status: "Status | None" = None
    cached: bool = False
    is_pretended: bool = False  # A dummy bot ran nothing, so the result must not be cached.
    instance_message: str = ""  # If `message` describes the fleet: the same, as the job's own instance sees it.
    logs: "Logs | None" = None  # If the job may run again.


class Request(NamedTuple):
    """What a client asked for. The core reads only `cacheable`. Only laying in other jobs' outputs replaces it."""

    action: "Digest"
    cacheable: bool
    origin: bytes  # A JobOrigin message, as it is stored. Parsed, it would take several times the memory.


class Report(NamedTuple):
    """What a bot says about one lease."""

    lease_id: str
    state: int
    outcome: Outcome = Outcome()
    handed_back: bool = False
    running_seconds: float = 0.0  # How long the command has run, while it does and if the bot says.
    grace_seconds: float = 0.0
    is_put_off: bool = False  # The command has ended, and its result waits for the storage.
    lacks_outputs: bool = False  # It was put off until the bot has uploaded its outputs again.
    holdup: str = ""  # What the lease waits for.
    usage: Usage = UNMEASURED


class Hold(NamedTuple):
    kind: Availability  # DRAINING or QUARANTINED.
    reason: str = ""


class Reservation(NamedTuple):
    name: str
    until: float


class DeviceReservation(NamedTuple):
    name: str
    until: float
    user: str  # Who made it.


class AwaitedRestart(NamedTuple):
    """What a job keeps of its command's success while it waits for the bot to start again."""

    session: str
    result: "ActionResult | None"


class MissingDevice(NamedTuple):
    """A device that its bot no longer lists, as it was when it last did."""

    properties: Properties
    hardware_id: str
    instance: str
    last_seen: float


@dataclass(slots=True)
class Holds:
    """What operators have decided about one bot id, and its missing devices. It outlives the bot's sessions."""

    bot: Hold | None = None
    devices: dict[str, Hold] = field(default_factory=dict)
    reservation: Reservation | None = None
    instance: str = ""  # The one that the bot served when all of this was decided, if there is just one.
    missing: dict[str, MissingDevice] = field(default_factory=dict)  # By handle. See `inventory.py`.
    reserved_devices: dict[str, DeviceReservation] = field(default_factory=dict)  # By handle.

    def __bool__(self) -> bool:
        return bool(self.bot or self.devices or self.missing or self.reservation or self.reserved_devices)

    def drop_device(self, handle: str) -> None:
        self.devices.pop(handle, None)
        self.missing.pop(handle, None)
        self.reserved_devices.pop(handle, None)


@dataclass(slots=True)
class Attempt:
    bot_id: str
    lease_id: str
    started_at: float
    devices: Mapping[str, str]  # Handles by label.
    ended_at: float = 0.0
    cause: str = ""
    handed_back: bool = False
    launch_failed: bool = False
    usage: Usage = UNMEASURED
    expected_memory: int = 0  # The estimate that it was placed by.
    retried: bool = False  # Its command failed, and that used up one of the job's retries.
    preempted_for: int = 0  # The job that it gave way to, or is being stopped for.
    logs: Logs | None = None  # After either of those. The last attempt's are in the job's result.
    awaited_restart: bool = False  # Its command succeeded, and the job went on to wait for the bot to start again.
    server_back_at: float = 0.0  # If the server restarted or was frozen meanwhile: when it came back.


@dataclass(slots=True, eq=False)
class Caller:
    token: str
    user: str = ""
    detached: bool = False  # Needs no watcher.
    watchers: int = 0
    unwatched_since: float = 0.0
    polled_until: float = 0.0  # Until then, its last poll counts as watching.
    cancelled: str = ""  # Why it was cancelled, or empty.
    deleted: bool = False
    inline: bytes = b""  # Which outputs it wants inlined; only the engine reads this.


@dataclass(slots=True, eq=False)
class Batch:
    """Jobs submitted together that stop after some number of failures."""

    id: int
    failures: int = 0
    members: dict[int, "Job"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Job:
    id: int
    demand: Demand
    submitted_at: float = 0.0
    user: str = ""
    group: str = ""
    priority: int = 0
    submitted: bool = False  # It came by SubmitJobs, so it needs no watcher, and waits even if no bot fits.
    target: str = ""  # With `mnemonic`, what estimates and affinity are learned from.
    mnemonic: str = ""
    worker_key: str = ""  # Names the persistent worker that it could use, if any.
    merge_key: str = ""  # Equal for Executes that may share one run.
    attempts_max: int = 0  # 0 stands for the policy's number.
    deadline: float = 0.0
    timeout: float = ACTION_TIMEOUT_DEFAULT_SECONDS
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    follows: int = 0
    batch_id: int = 0
    stop_after_failures: int = 0
    rollout: int = 0
    retries: int = 0  # How often its command runs again after failing.
    max_running: int = 0  # Of the jobs with its user, instance and group that state the same number. 0 is no limit.
    preemptible: bool = False
    restart_seconds: float = 0.0  # How long it waits for its bot to start again, after its command has succeeded.
    request: Request = field(kw_only=True)

    state: State = State.PENDING
    attempts: tuple[Attempt, ...] = ()
    callers: tuple[Caller, ...] = ()
    end_reason: Reason = Reason.NoReason
    outcome: Outcome | None = None
    ended_at: float = 0.0
    awaited_restart: AwaitedRestart | None = None  # During that wait, in which it is RUNNING without a lease.
    ready_at: float = 0.0  # When the last of the jobs that it waited for ended.
    input_from: tuple[int, ...] = ()  # The jobs whose outputs have yet to be laid into its inputs.

    # The rest is derived, and never stored.
    blockers: int = 0
    shape: "Shape | None" = None  # While it is in the queue.
    ticket: "tuple[float, int, Job] | None" = None  # Its place in the queue.
    queued_at: float = 0.0
    is_set_aside: bool = False  # Out of the queue for as long as nobody watches it.
    retry_at: float = 0.0  # While it backs off, it is out of the queue until then.
    lease: "Lease | None" = None
    is_stopping: bool = False  # Cancelled, but its command may still be writing.

    def move(self, state: State) -> None:
        if state not in NEXT_STATES.get(self.state, ()):
            raise AssertionError(f"job {self.id}: {self.state.name} -> {state.name} after {self.attempts}")
        self.state = state

    @property
    def reason(self) -> Reason:
        if self.state != State.PENDING:
            return self.end_reason
        if self.shape is None:
            return Reason.WaitingForScheduling if self.is_set_aside or self.retry_at else Reason.Dependency
        return Reason.WaitingForScheduling if self.shape.witness else Reason.NoMatchingBot

    @property
    def start_by(self) -> float:
        return start_by(self.deadline, self.submitted_at, self.attempts, self.ended_at)

    @property
    def waiting_since(self) -> float:
        """When its present wait for a bot began. Unlike `queued_at`, this lasts through a restart."""
        return self.attempts[-1].ended_at if self.attempts else self.ready_at or self.submitted_at

    @property
    def instance(self) -> str:
        return self.demand.instance

    @property
    def notes(self) -> tuple[str, ...]:
        return self.demand.needs.notes

    @property
    def attempts_counted(self) -> int:
        return sum(not (one.handed_back or one.retried or one.preempted_for) for one in self.attempts)

    @property
    def retries_used(self) -> int:
        return sum(attempt.retried for attempt in self.attempts)


def find_caller(callers: Iterable[Caller], token: str) -> Caller | None:
    return next((caller for caller in callers if caller.token == token and not caller.deleted), None)


def start_by(deadline: float, submitted_at: float, attempts: Iterable[Attempt], ended_at: float) -> float:
    """The deadline of a job's latest wait, or 0. After a lost attempt, the job may wait as long again."""
    if not deadline:
        return 0.0
    # An attempt that still runs, or that ended the job, has the job's own `ended_at`.
    lost = (
        one.ended_at for one in attempts if not (one.handed_back or one.awaited_restart or one.ended_at == ended_at)
    )
    return deadline + (max(lost, default=submitted_at) - submitted_at)


@dataclass(slots=True, eq=False)
class Lease:
    """Holds a slot, resources and devices until the bot says that the process is gone."""

    id: str
    job: Job
    bot: "Bot"
    devices: Mapping[str, str]
    resources: tuple[tuple[str, int], ...]  # Those that the job stated, and the memory that it is expected to use.
    is_exclusive: bool
    state: LeaseState = LeaseState.PENDING
    told: LeaseState | None = None  # The state in our last reply.
    omitted: bool = False  # The bot's last update left it out.
    holdup: str = ""  # What it waits for, if anything.
    resends: int = 0  # How often the bot was asked to upload its outputs again.
    message: bytes = b""  # As it was sent, if the bot needs it again in each reply. The core does not read this.


@dataclass(slots=True, eq=False)
class Shape:
    number: int
    demand: Demand
    pinned: tuple[str, ...] | None  # The only bots that it can run on, if it names them.
    by_identity: bool  # Whether it can tell two bots apart by their ids or device handles.
    classes: "set[BotClass]" = field(default_factory=set)  # Those that fit; empty if pinned.
    jobs: dict[int, Job] = field(default_factory=dict)  # Queued, in order of arrival.
    witness: "Bot | None" = None  # Some known bot that could run it.
    unmatched_since: float = 0.0
    savers: "dict[Bot, None]" = field(default_factory=dict)  # The bots that are saving room for it.
    moved_at: float = 0.0  # When a job last left it, or it last stopped being empty.


@dataclass(slots=True, eq=False)
class BotClass:
    number: int
    key: tuple[object, ...]
    instance: str
    functions: frozenset[str]
    forbids_network: bool
    runtime: Runtime
    properties: Properties  # Only the keys that some shape names.
    bots: "dict[Bot, None]" = field(default_factory=dict)
    shapes: set[Shape] = field(default_factory=set)  # The unpinned ones that fit.


@dataclass(slots=True, eq=False)
class Bot:
    id: str
    instance: str
    offer: Offer
    session: str = ""  # Empty once it is dead.
    status: BotStatus = BotStatus.OK
    version: str = ""
    owner: str = ""  # The identity that opened the session.
    last_seen: float = 0.0
    clashed_at: float = 0.0  # When another bot with this id was last refused.
    on_demand: bool = False  # Declared in the configuration; never connected.
    holds: Holds = field(default_factory=Holds)

    # The rest is derived, and never stored.
    bot_class: BotClass = field(init=False)
    silent_since: float = 0.0  # Like `last_seen`, but it starts afresh when the scheduler does.
    heard_at: float = 0.0  # When its latest update arrived.
    listening: bool = False  # It has an update open, so a lease would reach it now.
    leases: dict[str, Lease] = field(default_factory=dict)
    strays: tuple[str, ...] = ()  # Leases that it runs but the server does not know. It must stop them first.
    used: dict[str, int] = field(default_factory=dict)
    busy_devices: dict[str, Lease] = field(default_factory=dict)
    exclusive: bool = False
    # See `placement/large_jobs.py` for these three.
    saving_for: Shape | None = None
    saving_priority: int = 0
    saved_leases: int = 0  # How many have ended since it began to save.
    promises: dict[Job, Lease] = field(default_factory=dict)  # See `placement/promises.py`.
    rarity: float = 0.0
    witnessed: dict[Shape, None] = field(default_factory=dict)
    strikes: int = 0
    last_success_at: float = 0.0
    is_retiring: bool = False  # The server has drained it, to stop it. Unlike a hold, this ends with the stop.
    progress: Progress | None = None  # Of one that is declared on demand, if the server starts such bots.

    def has_clash(self, now: float) -> bool:
        return bool(self.clashed_at) and now < self.clashed_at + CLASH_SHOWN_SECONDS

    def fault_of(self, handle: str = "") -> str:
        """Why the bot has taken itself, or that device, out of service. No operator can lift that."""
        if not self.session:
            return ""
        if handle:
            return device.fault if (device := self.offer.devices.get(handle)) else ""
        if self.status == BotStatus.UNHEALTHY:
            return self.offer.unhealthy_reason or "it reports itself unhealthy"
        return ""

    @property
    def is_leaving(self) -> bool:
        return self.status in (BotStatus.BOT_TERMINATING, BotStatus.HOST_REBOOTING)

    @property
    def availability(self) -> tuple[Availability, str]:
        """Its state, with the reason if it is neither idle nor busy."""
        if not self.session or (self.is_leaving and not self.leases):
            return Availability.DEAD, "stopped" if self.is_leaving else "silent for too long"
        if self.holds.bot:
            return self.holds.bot
        if self.status == BotStatus.UNHEALTHY:
            return Availability.QUARANTINED, self.fault_of()
        if self.is_leaving:
            return Availability.DRAINING, "stopping"
        if self.is_retiring:
            return Availability.DRAINING, "scaling down"
        busy = self.leases or self.strays or self.status == BotStatus.INITIALIZING
        return Availability.BUSY if busy else Availability.IDLE, ""

    @property
    def in_service(self) -> bool:
        return bool(self.session) and self.status == BotStatus.OK and not self.holds.bot and not self.is_retiring

    @property
    def has_slot(self) -> bool:
        return len(self.leases) < self.offer.slots and not self.exclusive and not self.strays


@dataclass(frozen=True, slots=True)
class UserLimits:
    running: int | None = None
    queued: int | None = None


@dataclass(frozen=True, slots=True)
class Policy:
    unmatched_timeout: float = 60.0
    unwatched_timeout: float = 60.0
    bot_timeout: float = 30.0
    bot_memory: float = 15 * 60.0  # How long a dead bot still counts as able to run jobs.
    # Added to an action's timeout on bots that do not say when its command runs, for moving inputs and outputs.
    transfer_allowance: float = 30 * 60.0
    attempts: int = 3
    quarantine_strikes: int = 3  # 0 turns automatic quarantine off.
    jobs_max: int = 2_000_000  # Unfinished ones.
    has_limited_readers: bool = False  # Whether anyone may be limited to some instances.
    client_devices: int = 0  # How many devices each client may have reserved at once.
    client_reservation_seconds: float = 3600.0  # How far ahead those reservations may end.
    default_user: UserLimits = UserLimits()
    users: Mapping[str, UserLimits] = field(default_factory=dict)

    def limits(self, user: str) -> UserLimits:
        return self.users.get(user, self.default_user)
