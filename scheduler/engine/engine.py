"""One term of scheduling: the core restored from the store, its journal, and its timers.

A service calls `begin`, gives the core an event, calls `settle`, builds its reply, and awaits
`journal.committed()` before sending it. So nobody hears of a decision that a kill could undo.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Collection, Iterable
from functools import lru_cache

from ...common.errors import BadRequest, MatchyardError, NotFound, Unavailable
from ...common.needs.language import Needs, parse_needs
from ...common.text import count
from ...protos import remote_execution_pb2 as re_pb
from ...storage.server import OpenAction
from ..core.matching.interpretation import check_new
from ..core.model import Job, State
from ..core.scheduler import Scheduler
from ..database import entries, history
from ..database.connections import Database
from ..database.journal import Journal
from .state.clock import Clock
from .state.encoding import Work
from .state.masking import is_masked
from .state.resources import Resources
from .state.signals import Signals

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# A tick this late means that the server was frozen or overloaded, and could not hear anyone.
STALL_SECONDS = 2.0
# Longer platforms are parsed each time, which bounds the memory of the cache.
CACHED_PLATFORM_BYTES_MAX = 4096

_random = random.Random()


def new_id() -> str:
    """Unique, not secret. In the form of a UUID, which some bots put in the names of headers."""
    digits = f"{_random.getrandbits(128):032x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def platform_of(opened: OpenAction) -> re_pb.Platform:
    return opened.action.platform if opened.action.platform.properties else opened.command.platform


class Engine:
    def __init__(self, parts: Resources, database: Database) -> None:
        self.parts = parts
        self.database = database
        self.clock = Clock()
        self.core = Scheduler(parts.policy, new_id, parts.config.on_demand_bots())
        self.journal = Journal(database, parts.cache.results)
        self.signals = Signals()
        self.polls: dict[str, asyncio.Future[None]] = {}  # The bots' open updates.
        self.last_job_id = 0
        # Whose watchers are still to be told: changed since the last tick, and in the tick before.
        self._changed_jobs: dict[int, Job] = {}
        self._changed_earlier: dict[int, Job] = {}
        self._cached_needs = lru_cache(maxsize=2048)(self._parse_needs)

    async def restore(self) -> None:
        unreadable: dict[Needs, str] = {}
        masked: list[re_pb.Platform] = []

        def read_needs(platform: re_pb.Platform) -> Needs:
            if not masked and is_masked(platform):
                masked.append(platform)
            try:
                return self._read_needs(platform)
            except BadRequest as error:
                unreadable[needs := Needs().on_bots([f"\0{error}"])] = str(error)
                return needs

        await self.database.write(entries.recover)
        vocabulary = self.parts.config.vocabulary
        snapshot, self.last_job_id = await self.database.read(lambda db: entries.load(db, vocabulary, read_needs))
        if masked:
            await self._unmask_needs(snapshot.jobs)
        self.core.restore(snapshot, now := self.clock())
        for job in snapshot.jobs:
            job.payload.leases_counted = len(job.attempts)
            if unreadable and (
                fault := unreadable.get(job.demand.needs._replace(identity=job.demand.needs.identity[:1]))
            ):
                self.core.jobs.cancel(job, f"the server's configuration changed: {fault}", now)
        self.settle(now)
        if self.core.jobs.live or self.core.fleet.bots:
            log.info(
                "restored %s and %s", count(len(self.core.jobs.live), "job"), count(len(self.core.fleet.bots), "bot")
            )

    async def _unmask_needs(self, jobs: Iterable[Job]) -> None:
        """A stored job lacks the values of its passwords, and bots may be matched on them."""
        for job in jobs:
            if is_masked(job.payload.read_origin().needs):
                with contextlib.suppress(MatchyardError):
                    needs = self._read_needs(platform_of(await self.parts.storage.open_action(job.payload.digest)))
                    job.demand = job.demand._replace(needs=needs._replace(identity=job.demand.needs.identity))

    async def run(self) -> None:
        """Until cancelled, or deposed. Then every open call is woken, and finds the journal closed."""
        tasks = [asyncio.create_task(work) for work in (self.journal.run(), self._keep_time(), self._pin_restored())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            self.journal.close()
            self.signals.notify_all()
            for bot_id in self.polls:
                self.wake_bot(bot_id)

    def retire(self) -> None:
        """After `run`: the next term pins and evicts for itself."""
        self.parts.storage.stop_evicting()
        for job in self.core.jobs.live.values():
            self.release(job.payload)

    def needs(self, platform: re_pb.Platform) -> Needs:
        """Of a new job, or of a question about one."""
        return check_new(self.core.fleet, self._read_needs(platform))

    def _read_needs(self, platform: re_pb.Platform) -> Needs:
        data = platform.SerializeToString()
        return self._cached_needs(data) if len(data) <= CACHED_PLATFORM_BYTES_MAX else self._parse_needs(data)

    def _parse_needs(self, platform: bytes) -> Needs:
        pairs = [(need.name, need.value) for need in re_pb.Platform.FromString(platform).properties]
        return parse_needs(pairs, self.parts.config.vocabulary)

    def begin(self) -> float:
        """The time of an event, if its effects can be stored."""
        self.journal.check()
        return self.clock()

    def settle(self, now: float) -> None:
        effects = self.core.settle(now)
        for job in effects.jobs.values():
            self._note(job)
        for bot_id in effects.woken:
            self.wake_bot(bot_id)
        for event in effects.events:
            log.info("bot %s%s", event.kind, event.detail and f": {event.detail}", extra={"bot": event.bot_id})
        self.journal.record(effects)

    def wake_bot(self, bot_id: str) -> None:
        if (poll := self.polls.get(bot_id)) and not poll.done():
            poll.set_result(None)

    def _note(self, job: Job) -> None:
        work: Work = job.payload
        parts = self.parts
        if work.leases_counted < len(job.attempts) and not work.has_ended:
            work.leases_counted = len(job.attempts)
            waited_seconds = job.attempts[-1].started_at - job.queued_at if job.queued_at else 0.0
            parts.counters.count_lease(waited_seconds, is_retry=len(job.attempts) > 1)
            if len(job.attempts) > 1:
                log.info(
                    "job tried again: %s", job.attempts[-2].cause, extra={"job": job.id, "bot": job.attempts[-2].bot_id}
                )
        if job.outcome is None:
            # Told a whole tick later, by when a short job has ended: that saves its client a message.
            self._changed_jobs[job.id] = job
            return
        self._changed_jobs.pop(job.id, None)
        self.signals.notify(job.id, job)
        if work.has_ended:
            return
        work.has_ended = True
        parts.counters.ended[job.state.name.lower(), job.end_reason.name if job.end_reason else ""] += 1
        self.release(work)
        if job.outcome.result is not None:
            for attempt in job.attempts:
                parts.live_logs.discard(attempt.lease_id)
        if job.state != State.COMPLETED:
            cause = job.outcome.message or f"exit code {job.outcome.exit_code}"
            log.info("job %s: %s", job.state.name.lower(), cause, extra={"job": job.id})
        elif log.isEnabledFor(logging.DEBUG):
            log.debug("job completed", extra={"job": job.id})

    def release(self, work: Work) -> None:
        if work.pin is not None:
            self.parts.storage.release(work.pin)
            work.pin = None

    async def _keep_time(self) -> None:
        last = self.clock()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.clock.catch_up()
            now = self.clock()
            if now - last > min(STALL_SECONDS, self.parts.policy.bot_timeout / 2) or self.journal.failure:
                self.core.forgive_silence(now)
            last, is_more_due = now, not self.journal.failure
            while is_more_due:
                is_more_due = self.core.tick(now)
                self.settle(now)
                await asyncio.sleep(0)
                now = self.clock()
            for job in self._changed_earlier.values():
                self.signals.notify(job.id, job)
            self._changed_earlier, self._changed_jobs = self._changed_jobs, {}

    async def _pin_restored(self) -> None:
        """Eviction waits until the inputs of the restored jobs are safe from it."""
        content = self.parts.storage
        for job in list(self.core.jobs.live.values()):
            work: Work = job.payload
            while work.pin is None and not work.has_ended:
                try:
                    work.pin = await content.pin_inputs(await content.open_action(work.digest))
                except Unavailable:
                    await asyncio.sleep(1)
                except MatchyardError:
                    break  # Its bot will find what is missing, and tell the client.
            if work.has_ended:
                self.release(work)
            await asyncio.sleep(0)
        content.start_evicting()

    async def find_jobs(self, ids: Collection[int], *, with_results: bool = True) -> dict[int, Job]:
        """Those that exist. An unfinished or stopping job is the core's own object, which goes on changing."""
        live = self.core.jobs.live
        found = {job_id: live[job_id] for job_id in ids if job_id in live}
        if ended := [job_id for job_id in ids if job_id not in found and 0 < job_id <= self.last_job_id]:
            stopping = self.core.jobs.stopping
            changing = {job_id: stopping[job_id] for job_id in ended if job_id in stopping}
            await self.journal.folded()
            stored = await self.database.read(lambda db: history.get_jobs(db, ended, with_results=with_results))
            found |= {job_id: changing.get(job_id, job) for job_id, job in stored.items()}
        return found

    async def get_jobs(
        self, ids: Collection[int], instances: Collection[str] | None, *, with_results: bool = True
    ) -> list[Job]:
        """In the order given. A job outside `instances` counts as unknown."""
        found = await self.find_jobs(ids, with_results=with_results)
        for job_id in ids:
            if job_id not in found or (instances is not None and found[job_id].demand.instance not in instances):
                raise NotFound(f"there is no job {job_id}: see `matchyard job list`")
        return [found[job_id] for job_id in ids]
