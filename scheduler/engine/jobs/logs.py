"""Reads a job's output: from the live logs while it runs, and from the storage once it has a result."""

from collections.abc import AsyncGenerator, AsyncIterator

from ....common.budget import SMALL_PIECE_BYTES, no_room
from ....common.errors import NotFound
from ....common.limits import HEARTBEAT_SECONDS
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ...identity import Requester
from ..state.job_record import AnyJob
from ..state.live_logs import STREAM_BYTES_MAX
from ..state.state import EngineState
from ..views import FarmView

# Nothing announces the end of a stop that brings no result.
STOPPING_CHECKED_EVERY_SECONDS = 0.2


class Logs:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def open(self, request: jobs_pb2.ReadLogRequest, requester: Requester) -> "LogReader":
        [job] = await FarmView(self._state, requester).get_jobs([request.id])
        return LogReader(self._state, job, request)


class LogReader:
    """Reads files in small pieces at its caller's own pace, so a slow caller holds up nothing else."""

    def __init__(self, state: EngineState, job: AnyJob, request: jobs_pb2.ReadLogRequest) -> None:
        self._state, self._job, self._request = state, job, request
        self._last_attempt_sent = request.attempt

    def empty_chunk(self) -> jobs_pb2.LogChunk:
        """A caller takes any other attempt than the last that it saw for a restart of the job."""
        self._last_attempt_sent = self._last_attempt_sent or max(len(self._job.attempts), 1)
        return jobs_pb2.LogChunk(attempt=self._last_attempt_sent)

    async def chunks(self) -> AsyncGenerator[jobs_pb2.LogChunk]:
        state, job, request = self._state, self._job, self._request
        attempt, offsets = request.attempt, [request.stdout_offset, request.stderr_offset]
        skips, told_full = bool(request.tail_bytes), set[tuple[int, int]]()
        with state.signals.on([job.id, ("log", job.id)]) as signal:
            while True:
                outcome, is_stopping, latest = job.outcome, job.is_stopping, max(len(job.attempts), 1)
                lease_id = await state.confirmed(job.attempts[-1].lease_id if job.attempts else "")
                if attempt != latest:
                    attempt, offsets = latest, [0, 0]
                for stream in (jobs_pb2.STDOUT, jobs_pb2.STDERR):
                    result = outcome.result if outcome else None
                    if skips:
                        size = (
                            state.resources.live_logs.size(lease_id, stream)
                            if result is None
                            else _size(result, stream)
                        )
                        offsets[stream] = max(offsets[stream], size - request.tail_bytes)
                    if result is not None:
                        pieces = _stored(state, job, result, stream, offsets[stream])
                    else:
                        pieces = _live(state, lease_id, stream, offsets[stream])
                    async for data in pieces:
                        self._last_attempt_sent = attempt
                        yield jobs_pb2.LogChunk(stream=stream, data=data, attempt=attempt, offset=offsets[stream])
                        offsets[stream] += len(data)
                    if result is None and offsets[stream] == STREAM_BYTES_MAX and (attempt, stream) not in told_full:
                        told_full.add((attempt, stream))
                        yield jobs_pb2.LogChunk(stream=stream, attempt=attempt, offset=STREAM_BYTES_MAX, is_full=True)
                skips = False
                if job.outcome is not outcome:
                    continue  # The live log may have given way to the result while it was read.
                if not request.follow or (outcome and not is_stopping):
                    return
                await signal.wait(STOPPING_CHECKED_EVERY_SECONDS if is_stopping else HEARTBEAT_SECONDS)


def _size(result: re_pb.ActionResult, stream: int) -> int:
    if stream == jobs_pb2.STDERR:
        return len(result.stderr_raw) or result.stderr_digest.size_bytes
    return len(result.stdout_raw) or result.stdout_digest.size_bytes


async def _live(state: EngineState, lease_id: str, stream: int, offset: int) -> AsyncIterator[bytes]:
    """Up to the present end, so that a busy stdout cannot keep stderr waiting."""
    end = state.resources.live_logs.size(lease_id, stream)
    while offset < end and (data := await state.resources.live_logs.read(lease_id, stream, offset)):
        offset += len(data)
        yield data


async def _stored(
    state: EngineState, job: AnyJob, result: re_pb.ActionResult, stream: int, offset: int
) -> AsyncIterator[bytes]:
    raw, stored = (result.stderr_raw, result.stderr_digest) if stream else (result.stdout_raw, result.stdout_digest)
    for start in range(offset, len(raw), SMALL_PIECE_BYTES):
        yield raw[start : start + SMALL_PIECE_BYTES]
    if not raw and offset < stored.size_bytes:
        try:
            digest = Digest.from_proto(stored, job.request.action.function)
            async for data in state.storage.stream(digest, offset, has_room=no_room):
                yield bytes(data)
        except (MissingBlobs, NotFound):
            raise NotFound(f"the output of job {job.id} has been evicted from the store") from None
