"""Keeps what a stopped command wrote, where the job's own ending does not bring it."""

import contextlib

from ....common.errors import NotFound
from ....protos import bots_pb2, jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ...core.model import Bot, Lease
from ..engine import Engine
from .leases import read_partial_result, reported_job_id


async def keep_late_result(engine: Engine, reported: bots_pb2.Lease, bot: Bot) -> None:
    """For a lease that has outlived its job, as a cancelled one does while its command uses its grace."""
    if not reported.result.value:
        return
    lease = bot.leases.get(reported.id)
    job_id = lease.job.id if lease else reported_job_id(reported)
    job = (await engine.find_jobs([job_id])).get(job_id)
    if job is None or not job.lacks_result_of(bot.id, reported.id):
        return
    result = await read_partial_result(reported, job, bot, engine.parts.storage, engine.clock())
    if result is not None:
        now = engine.begin()
        job.payload.is_stored = False  # It may have been pruned meanwhile, and half a record could not be read.
        engine.core.jobs.add_result(job, result)
        engine.settle(now)
        engine.parts.live_logs.discard(reported.id)


async def complete_live_log(engine: Engine, lease: Lease, result: re_pb.ActionResult) -> None:
    """For an attempt after which the job waits again, and has only its live log to show."""
    spool, function = engine.parts.live_logs, lease.job.payload.digest.function
    for stream, stored in ((jobs_pb2.STDOUT, result.stdout_digest), (jobs_pb2.STDERR, result.stderr_digest)):
        offset = spool.size(lease.id, stream)
        if offset >= stored.size_bytes:
            continue
        pieces = engine.parts.storage.stream(Digest.from_proto(stored, function), offset)
        with contextlib.suppress(MissingBlobs, NotFound):
            async with contextlib.aclosing(pieces):
                async for data in pieces:
                    if not await spool.append(lease.id, stream, offset, bytes(data)):
                        break
                    offset += len(data)
    engine.signals.notify(("log", lease.job.id), lease.job)
