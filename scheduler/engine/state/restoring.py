"""Rebuilds the core from the database after a restart or a takeover."""

import asyncio
import contextlib
import logging

from ....common.errors import BadRequest, MatchyardError, Unavailable
from ....common.needs.language import Needs
from ....common.text import count
from ....protos import records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.server import OpenAction
from ...core.model import Job, State
from ...core.scheduler import Snapshot
from ...database import folding, history
from ...database.connections import Session
from .encoding import decode_bot, decode_estimate, decode_holds, decode_job, decode_started_bot
from .masking import is_masked
from .state import EngineState

log = logging.getLogger(__name__)


def platform_of(opened: OpenAction) -> re_pb.Platform:
    return opened.action.platform if opened.action.platform.properties else opened.command.platform


class _Reading:
    """Decodes what is stored. That takes seconds for a long queue, so it happens in a database thread."""

    def __init__(self, state: EngineState, session: Session) -> None:
        stored = folding.load(session)
        self.last_job_id = stored.last_job_id
        self.masked: list[Job] = []
        self.unreadable: list[tuple[Job, BadRequest]] = []  # Their needs are malformed under today's configuration.
        jobs = [self._job(state, *row) for row in stored.unfinished_jobs]
        ended = {other for job in jobs for other in job.after}.difference(job.id for job in jobs)
        self.snapshot = Snapshot(
            jobs=jobs,
            ended={job_id: State(number) for job_id, number in history.get_states(session, ended).items()},
            bots=[decode_bot(bot_id, data, state.resources.vocabulary) for bot_id, data in stored.bots],
            holds={bot_id: decode_holds(data) for bot_id, data in stored.holds},
            batch_failures=stored.batch_failures,
            estimates=dict(map(decode_estimate, stored.estimates)),
            started_bots=[decode_started_bot(*row) for row in stored.started_bots],
        )

    def _job(self, state: EngineState, job_id: int, origin_data: bytes, progress: bytes) -> Job:
        origin = records_pb2.JobOrigin.FromString(origin_data)
        try:
            job = decode_job(job_id, origin, progress, state.read_needs(origin.needs))
        except BadRequest as error:
            job = decode_job(job_id, origin, progress, Needs())
            self.unreadable.append((job, error))
        if is_masked(origin.needs):
            self.masked.append(job)
        return job


async def restore(state: EngineState) -> None:
    await state.database.write(folding.recover)
    reading = await state.database.read(lambda session: _Reading(state, session))
    for job in reading.masked:
        await _unmask_needs(state, job)

    state.last_job_id, now = reading.last_job_id, state.clock()
    state.store(state.suspects.take_out(reading.snapshot, now))
    state.core.restore(reading.snapshot, now)
    for job, fault in reading.unreadable:
        state.core.jobs.cancel(job, f"the server's configuration changed: {fault}", now)
    state.settle(now)
    jobs, bots = len(state.core.jobs.live), len(state.core.fleet.bots)
    if jobs or bots:
        log.info("restored %s and %s", count(jobs, "job"), count(bots, "bot"))


async def _unmask_needs(state: EngineState, job: Job) -> None:
    """A stored job lacks the values of its passwords, and bots may be matched on them."""
    with contextlib.suppress(MatchyardError):
        needs = state.read_needs(platform_of(await state.storage.open_action(job.request.action)))
        job.demand = job.demand._replace(needs=needs._replace(identity=job.demand.needs.identity))


async def pin_restored_jobs(state: EngineState) -> None:
    """Eviction starts only once the inputs of the restored jobs are safe from it."""
    storage = state.storage
    for job in list(state.core.jobs.live.values()):
        while job.outcome is None and job.id not in state.pins:
            try:
                pin = await storage.pin_inputs(await storage.open_action(job.request.action))
            except Unavailable:
                await asyncio.sleep(1)
                continue
            except MatchyardError:
                break  # Its bot will find what is missing, and tell the client.
            if job.id in state.core.jobs.live and job.id not in state.pins:
                state.pins[job.id] = pin
            else:
                storage.release(pin)
        await asyncio.sleep(0)
    storage.start_evicting()
