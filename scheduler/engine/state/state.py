"""The engine's one transaction, and everything that acts on the core's effects.

The scheduler decides in memory, and acknowledges a change only after it is committed. So nobody is promised anything
that a kill could undo. Every change goes through `apply`, and its reply through `confirmed`. `transact` does both.
"""

import asyncio
import gc
import logging
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import TypeVar

from ....common.errors import MatchyardError, Unavailable
from ....common.needs.language import Needs, parse_needs
from ....protos import remote_execution_pb2 as re_pb
from ....storage.server import Pin
from ...core.backlog import Work
from ...core.effects import (
    AnswerBot,
    BotEvent,
    Effect,
    HandoverEffect,
    InputsDue,
    JobAccepted,
    JobChanged,
    JobEnded,
    LeaseGranted,
    OutputsUnwanted,
    OutputsWanted,
    RequestReplaced,
    ResultAdded,
    RunBotCommand,
)
from ...core.matching.fleet_dependent_needs import check_new
from ...core.model import Job, State
from ...core.scheduler import Scheduler
from ...database import history
from ...database.connections import Database, Session
from ...database.journal import Commit, Journal
from .changes import JOBS_ENCODED_AT_ONCE, Changes
from .clock import Clock, Jump
from .encoding import decode_record
from .intake import Arrival, Intake, job_of
from .job_record import AnyJob, JobRecord
from .pacing import PAUSE_SECONDS, paced
from .requests import Requests
from .resources import Resources, StorageCalls
from .signals import Polls, Signals
from .suspects import Suspects

log = logging.getLogger(__name__)
T = TypeVar("T")

TICK_SECONDS = 0.1
TICK_WORK_SECONDS_MAX = 0.5  # What is left then waits for the next tick.
PINS_RELEASED_AT_ONCE = 500
# A tick this late means that the server was frozen or overloaded, and could not hear anyone.
STALL_SECONDS = 2.0
# Bots wait for commits, so a write that takes longer than this must not count as their silence.
STALLED_WRITE_SECONDS = 10.0
# Longer platforms are parsed each time, which bounds the memory of the cache.
CACHED_PLATFORM_BYTES_MAX = 4096

RECOVERING = "the scheduler hit a bug, and is starting again from its journal: its log has the details"
RECONFIGURING = "the scheduler is taking on a new configuration: try again"

_random = random.Random()


def random_id() -> str:
    """Unique, but not secret. It has the form of a UUID, because some bots put it in the names of headers."""
    digits = f"{_random.getrandbits(128):032x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


class CoreBroken(Exception):
    """A call hit a bug that may have left the core half changed. The bug is its `__cause__`."""


class Reconfigured(Exception):
    """The configuration has been reloaded, and the core was built on the one before."""


class ClockJumped(Exception):
    def __init__(self, jump: Jump) -> None:
        super().__init__(f"the system's clock has been set {'ahead' if jump.seconds > 0 else 'back'}")
        self.jump = jump


class EngineState:
    def __init__(
        self, resources: Resources, database: Database, clock: Clock, new_id: Callable[[], str], suspects: Suspects
    ) -> None:
        self.suspects = suspects
        self.resources = resources
        self.storage: StorageCalls = resources.storage
        self.database = database
        self.clock = clock
        self.new_id = new_id
        self.core = Scheduler(resources.policy, new_id, resources.on_demand)
        self.signals = Signals()
        self.polls = Polls()
        self.requests = Requests(self.query)
        self.pins: dict[int, Pin] = {}  # On the inputs of unfinished jobs, by job id.
        self.output_pins: dict[int, Pin] = {}  # On the outputs that unfinished jobs wait for, by their maker's id.
        self.handover_effects: asyncio.Queue[HandoverEffect] = asyncio.Queue()
        self.bot_commands: asyncio.Queue[RunBotCommand] = asyncio.Queue()
        self.last_job_id = 0
        self._changes = Changes()
        self._commit = Commit()  # The next one, as far as it is encoded. `_changes` has the rest.
        self._journal = Journal(database, resources.cache.results, self._take_commit, resources.commit_gather_seconds)
        # Jobs whose watchers have not been told yet: those that changed since the last tick, and in the tick before.
        self._untold: dict[int, Job] = {}
        self._untold_earlier: dict[int, Job] = {}
        # A platform of two properties takes 60 µs to parse, and 0.1 µs to look up.
        self._cached_needs = lru_cache(maxsize=2048)(self._parse_needs)

    # The transaction

    def apply(self, change: Callable[[float], T]) -> T:
        """Gives the core an event, and acts on the effects. It refuses if they could not be stored.

        `change` gets the time. It cannot await, so nothing else ever sees the core halfway through a change.
        To refuse, it raises a `MatchyardError` before it has changed anything. Any other exception is a bug.
        """
        self._journal.check()
        now, last_job_id, is_made = self.clock(), self.last_job_id, False
        try:
            result, is_made = change(now), True
            self.settle(now)
        except Exception as error:
            if isinstance(error, MatchyardError) and not is_made:
                raise
            raise self._break(error, last_job_id) from None
        return result

    def touch(self, change: Callable[..., T], *arguments: object) -> T:
        """Calls the core with the arguments and the time, for a change that is not stored, such as who is listening."""
        try:
            return change(*arguments, self.clock())
        except Exception as bug:
            raise self._break(bug, self.last_job_id) from None

    def _break(self, bug: Exception, last_job_id: int) -> MatchyardError:
        """Drops all that is not being committed yet. Returns the error for the caller."""
        broken = CoreBroken()
        broken.__cause__ = bug
        has_suspect = self._journal.has_ended or self.suspects.blame(bug, last_job_id)
        self._journal.end(broken, Unavailable(RECOVERING))
        # Without a suspect to shut out, a repeat would hit the same bug for ever.
        cause = "the request hit a bug in the scheduler, and changed nothing: the server's log has the details"
        return Unavailable(RECOVERING) if has_suspect else MatchyardError(cause)

    async def confirmed(self, reply: T, can_wait: bool = False) -> T:
        """Returns `reply` once every change so far would survive a kill. Build the reply first."""
        await self._journal.committed(can_wait)
        return reply

    async def transact(self, change: Callable[[float], T]) -> T:
        return await self.confirmed(self.apply(change))

    async def query(self, work: Callable[[Session], T]) -> T:
        """Reads tables that show every change so far."""
        await self._journal.folded()
        return await self.database.read(work)

    async def erase(self, work: Callable[[Session], T]) -> T:
        """Deletes rows that the core no longer has. It does not wait for the journal: `catch_up` does that."""
        return await self.database.write(work)

    async def catch_up(self) -> None:
        """Returns once the tables show every change so far."""
        await self._journal.folded()

    def check(self) -> None:
        """Raises if a change could not be stored just now."""
        self._journal.check()

    def trouble(self) -> str:
        return str(self._journal.failure or "")

    # Jobs

    def add_jobs(self, arrivals: Sequence[Arrival], now: float, ended: Mapping[int, State] | None = None) -> list[Job]:
        """Within `apply`. It gives the jobs their ids, and accepts all, with their pins, or none."""
        first_id = self.last_job_id + 1
        jobs = [job_of(arrival, job_id, first_id, now) for job_id, arrival in enumerate(arrivals, first_id)]
        self.suspects.check_jobs(jobs)
        self.core.jobs.submit(jobs, now, ended)
        self.last_job_id += len(jobs)
        for job, arrival in zip(jobs, arrivals, strict=True):
            if arrival.pin is not None:
                self.pins[job.id] = arrival.pin
        return jobs

    def reserve_ids(self, count: int) -> range:
        """For an `Intake`. If that is refused, its ids stay unused."""
        self.last_job_id += count
        return range(self.last_job_id - count + 1, self.last_job_id + 1)

    def add_intake(self, intake: Intake, ended: Mapping[int, State]) -> Work:
        """Within `apply`. Accepts all, into one commit, or none. Returns the work that queues them."""
        self.suspects.check_jobs(intake.unfinished)
        work = self.core.jobs.submit_many(intake.unfinished, {**ended, **intake.hits}, intake.failures)
        self.pins |= intake.pins
        self._commit.entries += intake.commit.entries  # A new job has no result for the action cache.
        self._journal.note_changes()
        for (state, reason), number in intake.endings.items():
            self.resources.counters.ended[state.name.lower(), reason.name if reason else ""] += number
        return work

    async def work_off(self, work: Work | None = None) -> None:
        """Helps with the core's backlog until that piece is done, or else all of it, or until nothing can be stored."""
        backlog = self.core.jobs.backlog
        async for _ in paced(repeat(None), self.clock):
            if self._journal.failure or not (work in backlog if work else backlog):
                return
            self.apply(self.core.work_off)

    def turn_away(self, arrivals: Sequence[Arrival]) -> None:
        """Releases the pins of arrivals that have not become jobs."""
        if rest := arrivals[PINS_RELEASED_AT_ONCE:]:
            asyncio.get_running_loop().call_later(PAUSE_SECONDS, self.turn_away, rest)
        for arrival in arrivals[:PINS_RELEASED_AT_ONCE]:
            if arrival.pin is not None:
                self.storage.release(arrival.pin)

    def amend(self, record: JobRecord) -> None:
        """Within `apply`. Stores a changed copy of an ended job's record."""
        self._changes.add_whole(record)
        self._journal.note_changes()

    def store(self, effects: Iterable[Effect]) -> None:
        """Stores changes that were made without the core."""
        for effect in effects:
            self._changes.add(effect)
            self._journal.note_changes()

    async def find_jobs(self, ids: Collection[int], *, with_results: bool = True) -> dict[int, AnyJob]:
        """Those that exist. For an unfinished or stopping job, that is the core's own object."""
        live, stopping = self.core.jobs.live, self.core.jobs.stopping
        found: dict[int, AnyJob] = {job_id: live[job_id] for job_id in ids if job_id in live}
        if ended := [job_id for job_id in ids if job_id not in found and 0 < job_id <= self.last_job_id]:
            changing = {job_id: stopping[job_id] for job_id in ended if job_id in stopping}
            records = await self.query(
                lambda session: list(map(decode_record, history.get_jobs(session, ended, with_results=with_results)))
            )
            found |= {record.id: changing.get(record.id, record) for record in records}
        return found

    def needs(self, platform: re_pb.Platform) -> Needs:
        """The needs of a new job, or of a question about one."""
        return check_new(self.core.fleet, self.read_needs(platform))

    def read_needs(self, platform: re_pb.Platform) -> Needs:
        """The same without a look at the fleet, for a job that was accepted before."""
        data = platform.SerializeToString()
        return self._cached_needs(data) if len(data) <= CACHED_PLATFORM_BYTES_MAX else self._parse_needs(data)

    def _parse_needs(self, platform: bytes) -> Needs:
        pairs = [(need.name, need.value) for need in re_pb.Platform.FromString(platform).properties]
        return parse_needs(pairs, self.resources.vocabulary)

    # Effects

    def settle(self, now: float) -> None:
        for effect in self.core.settle(now):
            match effect:
                case AnswerBot():
                    self.polls.answer(effect.bot_id)
                    continue
                case JobAccepted():
                    self._changes.add(effect)
                    self._journal.note_changes_that_can_wait()
                    continue
                case LeaseGranted():
                    self._on_lease(effect)
                case JobEnded():
                    self._on_end(effect.job)
                case JobChanged() | ResultAdded() | RequestReplaced():
                    self._on_change(effect.job)
                case OutputsWanted() | OutputsUnwanted() | InputsDue():
                    self.handover_effects.put_nowait(effect)
                    continue
                case RunBotCommand():
                    self.bot_commands.put_nowait(effect)
                    continue
                case BotEvent():
                    log.info(
                        "bot %s%s", effect.kind, effect.detail and f": {effect.detail}", extra={"bot": effect.bot_id}
                    )
            self._changes.add(effect)
            self._journal.note_changes()
        if len(self._changes.jobs) >= JOBS_ENCODED_AT_ONCE:
            self._encode_changes()

    def _on_change(self, job: Job) -> None:
        if job.outcome is None:
            # Watchers are told a whole tick later. A short job has ended by then, which saves its client a message.
            self._untold[job.id] = job
        else:
            self.signals.notify(job.id, job)

    def _on_lease(self, lease: LeaseGranted) -> None:
        job, previous = lease.job, lease.previous_attempt
        self._untold[job.id] = job
        self.resources.counters.count_lease(lease.waited_seconds, previous is not None)
        if previous:
            log.info("job tried again: %s", previous.cause, extra={"job": job.id, "bot": previous.bot_id})

    def _on_end(self, job: Job) -> None:
        assert job.outcome
        self._untold.pop(job.id, None)
        self.signals.notify(job.id, job)
        self.resources.counters.ended[job.state.name.lower(), job.end_reason.name if job.end_reason else ""] += 1
        if (pin := self.pins.pop(job.id, None)) is not None:
            self.storage.release(pin)
        for attempt in job.attempts:
            if attempt.logs or (job.outcome.result is not None and attempt is job.attempts[-1]):
                self.resources.live_logs.discard(attempt.lease_id)
        if job.state != State.COMPLETED:
            cause = job.outcome.message or f"exit code {job.outcome.exit_code}"
            log.info("job %s: %s", job.state.name.lower(), cause, extra={"job": job.id})
        elif log.isEnabledFor(logging.DEBUG):
            log.debug("job completed", extra={"job": job.id})

    def _encode_changes(self) -> None:
        changes, self._changes = self._changes, Changes()
        changes.encode_into(self._commit)

    def _take_commit(self) -> Commit:
        self._encode_changes()
        commit, self._commit = self._commit, Commit()
        return commit

    # Running and stopping

    async def run_commits(self) -> None:
        await self._journal.run()

    async def keep_time(self) -> None:
        last = self.clock()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if jump := self.clock.look():
                jumped = ClockJumped(jump)
                self._journal.end(jumped, Unavailable(f"{jumped}, and the scheduler is following it: try again"))
            if self.resources.newest() is not self.resources:
                self._journal.end(Reconfigured(), Unavailable(RECONFIGURING))
            self._journal.note_if_stalled(min(STALLED_WRITE_SECONDS, self.resources.policy.bot_timeout / 2))
            now = self.clock()
            if self._journal.failure:
                self.core.forgive_silence(now)
            elif now - last > min(STALL_SECONDS, self.resources.policy.bot_timeout / 2):
                self.core.note_stall(now, now - last - TICK_SECONDS)
            last = now
            await self.tick()

    async def tick(self) -> None:
        """Runs the core's timers that are due, and tells watchers of earlier changes."""
        is_more_due, until = True, self.clock() + TICK_WORK_SECONDS_MAX
        async for _ in paced(repeat(None), self.clock):
            if not is_more_due or self._journal.failure or self.clock() > until:
                break
            try:
                is_more_due = self.core.tick(now := self.clock())
                self.settle(now)
            except Exception as bug:
                self._journal.end(bug, Unavailable(RECOVERING))  # At once, so that no commit can come in between.
        for job in self._untold_earlier.values():
            self.signals.notify(job.id, job)
        self._untold_earlier, self._untold = self._untold, {}

    def trust_until(self, monotonic_time: float) -> None:
        self._journal.trusted_until = monotonic_time

    async def drain(self) -> None:
        await self._journal.drain()

    def close(self, refusal: MatchyardError) -> None:
        """Wakes every open call, which then finds that nothing more can be stored."""
        self._journal.close(refusal)
        self.signals.notify_all()
        self.polls.answer_all()

    def release_all(self) -> None:
        gc.unfreeze()  # The core is full of cycles, which would otherwise outlast it.
        self.storage.stop_evicting()
        for pins in (self.pins, self.output_pins):
            while pins:
                self.storage.release(pins.popitem()[1])
