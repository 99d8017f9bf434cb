"""Jobs' output: bots append it while they run, and users read it then or afterwards."""

from collections.abc import AsyncGenerator, AsyncIterator

from ....common.errors import BadRequest, NotFound
from ....common.limits import LOG_CHUNK_BYTES_MAX
from ....protos import jobs_pb2, reports_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ...core.model import Job
from ...engine.engine import Engine
from ...engine.jobs.operations import RESEND_SECONDS
from ...transport.call import Call
from ..reapi.bots import find_session

# Nothing announces the end of a stop that brings no result.
STOPPING_CHECKED_EVERY_SECONDS = 0.2
_STREAMS = (jobs_pb2.STDOUT, jobs_pb2.STDERR)


class LogsService:
    DESCRIPTOR = reports_pb2.DESCRIPTOR.services_by_name["Logs"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def AppendLog(self, request: reports_pb2.AppendLogRequest, call: Call) -> reports_pb2.AppendLogResponse:
        engine, spool = self._engine, self._engine.parts.live_logs
        if len(request.data) > LOG_CHUNK_BYTES_MAX or request.stream not in _STREAMS:
            raise BadRequest(f"a piece of a log is for stdout or stderr, and has at most {LOG_CHUNK_BYTES_MAX:,} bytes")
        engine.journal.check()
        lease = find_session(engine, request.session_name, call).leases.get(request.lease_id)
        if lease is None:
            raise NotFound("the lease has ended")
        has_room = await spool.append(lease.id, request.stream, request.offset, request.data)
        engine.signals.notify(("log", lease.job.id), lease.job)
        return reports_pb2.AppendLogResponse(size=spool.size(lease.id, request.stream), full=not has_room)


async def read_log(engine: Engine, job: Job, request: jobs_pb2.ReadLogRequest) -> AsyncGenerator[jobs_pb2.LogChunk]:
    """Reads files at the reader's own pace, so a slow one holds up nothing else."""
    attempt, offsets = request.attempt, [request.stdout_offset, request.stderr_offset]
    with engine.signals.on([job.id, ("log", job.id)]) as signal:
        while True:
            outcome, is_stopping, latest = job.outcome, job.is_stopping, max(len(job.attempts), 1)
            lease_id = job.attempts[-1].lease_id if job.attempts else ""
            if attempt != latest:
                attempt, offsets = latest, [0, 0]
            await engine.journal.committed()
            for stream in _STREAMS:
                if outcome and outcome.result is not None:
                    pieces = _stored(engine, job, outcome.result, stream, offsets[stream])
                else:
                    pieces = _spooled(engine, lease_id, stream, offsets[stream])
                async for data in pieces:
                    offsets[stream] += len(data)
                    yield jobs_pb2.LogChunk(stream=stream, data=data, attempt=attempt)
            if job.outcome is not outcome:
                continue  # The live log may have given way to the result while it was read.
            if not request.follow or (outcome and not is_stopping):
                return
            await signal.wait(STOPPING_CHECKED_EVERY_SECONDS if is_stopping else RESEND_SECONDS)


async def _spooled(engine: Engine, lease_id: str, stream: int, offset: int) -> AsyncIterator[bytes]:
    """Up to the present end, so that a busy stdout cannot keep stderr waiting."""
    end = engine.parts.live_logs.size(lease_id, stream)
    while offset < end and (data := await engine.parts.live_logs.read(lease_id, stream, offset)):
        offset += len(data)
        yield data


async def _stored(
    engine: Engine, job: Job, result: re_pb.ActionResult, stream: int, offset: int
) -> AsyncIterator[bytes]:
    raw, stored = (result.stderr_raw, result.stderr_digest) if stream else (result.stdout_raw, result.stdout_digest)
    for start in range(offset, len(raw), LOG_CHUNK_BYTES_MAX):
        yield raw[start : start + LOG_CHUNK_BYTES_MAX]
    if not raw and offset < stored.size_bytes:
        try:
            async for data in engine.parts.storage.stream(
                Digest.from_proto(stored, job.payload.digest.function), offset
            ):
                yield bytes(data)
        except (MissingBlobs, NotFound):
            raise NotFound(f"the output of job {job.id} has been evicted from the store") from None
