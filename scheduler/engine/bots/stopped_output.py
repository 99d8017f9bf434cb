"""Keeps what a stopped command wrote and used, where the job's own ending does not bring it."""

import contextlib
import dataclasses

from ....common.errors import NotFound
from ....protos import bots_pb2, jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import EMPTY, Digest, MissingBlobs
from ...core.model import UNMEASURED, Bot, Lease, Logs, Outcome
from ..state.job_record import JobRecord
from ..state.state import EngineState
from .reports import read_partial_result, read_usage, reported_job_id


async def keep_late_result(state: EngineState, reported: bots_pb2.Lease, bot: Bot) -> None:
    """For a lease that has outlived its job, as a cancelled one does while its command uses its grace."""
    usage = read_usage(reported)
    if not reported.result.value and usage == UNMEASURED:
        return
    lease = bot.leases.get(reported.id)
    job_id = lease.job.id if lease else reported_job_id(reported)
    job = (await state.find_jobs([job_id])).get(job_id)
    if job is None or job.outcome is None or job.outcome.result is not None:
        return
    if [(last.bot_id, last.lease_id) for last in job.attempts[-1:]] != [(bot.id, reported.id)]:
        return
    result = await read_partial_result(reported, job, bot, state.storage, state.clock())
    if result is None and usage == job.attempts[-1].usage:
        return
    if isinstance(job, JobRecord):
        attempts = (*job.attempts[:-1], dataclasses.replace(job.attempts[-1], usage=usage))
        amended = dataclasses.replace(job, attempts=attempts, outcome=job.outcome._replace(result=result))
        state.apply(lambda _: state.amend(amended))
    else:
        state.apply(lambda _: state.core.jobs.attempts.add_result(job, result, usage))
    if result is not None:
        state.resources.live_logs.discard(reported.id)


async def with_logs(state: EngineState, lease: Lease, outcome: Outcome) -> Outcome:
    """For an attempt that may be retried or was pre-empted. Its log then outlasts its result."""
    if (result := outcome.result) is None:
        return outcome
    function = lease.job.request.action.function

    async def stored(digest: re_pb.Digest, raw: bytes) -> Digest:
        if raw:
            return await state.storage.write(raw, function)
        return Digest.from_proto(digest, function) if digest.size_bytes else EMPTY[function]

    stdout = await stored(result.stdout_digest, result.stdout_raw)
    return outcome._replace(logs=Logs(stdout, await stored(result.stderr_digest, result.stderr_raw)))


async def complete_live_log(state: EngineState, lease: Lease, result: re_pb.ActionResult) -> None:
    """For an attempt after which the job waits again, and has only its live log to show."""
    live_logs, function = state.resources.live_logs, lease.job.request.action.function
    for stream, stored in ((jobs_pb2.STDOUT, result.stdout_digest), (jobs_pb2.STDERR, result.stderr_digest)):
        offset = live_logs.size(lease.id, stream)
        if offset >= stored.size_bytes:
            continue
        pieces = state.storage.stream(Digest.from_proto(stored, function), offset)
        with contextlib.suppress(MissingBlobs, NotFound):
            async with contextlib.aclosing(pieces):
                async for data in pieces:
                    if not await live_logs.append(lease.id, stream, offset, bytes(data)):
                        break
                    offset += len(data)
    state.signals.notify(("log", lease.job.id), lease.job)
