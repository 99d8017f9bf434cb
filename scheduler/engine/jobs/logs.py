"""Reads a job's output: from the live logs while it runs, and from the storage once an attempt has a result."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ....common.budget import SMALL_PIECE_BYTES, no_room
from ....common.errors import NotFound
from ....common.limits import HEARTBEAT_SECONDS
from ....common.text import count
from ....protos import jobs_pb2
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
        if request.only_attempt and request.attempt > _latest(job):
            raise NotFound(f"job {job.id} has had {count(len(job.attempts), 'attempt')}, not {request.attempt}")
        return LogReader(self._state, job, request)


class LogReader:
    """Reads files in small pieces at its caller's own pace, so a slow caller holds up nothing else."""

    def __init__(self, state: EngineState, job: AnyJob, request: jobs_pb2.ReadLogRequest) -> None:
        self._state, self._job, self._request = state, job, request
        self._last_attempt_sent = request.attempt

    def empty_chunk(self) -> jobs_pb2.LogChunk:
        """A caller takes any other attempt than the last that it saw for a restart of the job."""
        self._last_attempt_sent = self._last_attempt_sent or _latest(self._job)
        return jobs_pb2.LogChunk(attempt=self._last_attempt_sent)

    async def chunks(self) -> AsyncGenerator[jobs_pb2.LogChunk]:
        state, job, request = self._state, self._job, self._request
        attempt, offsets = request.attempt, [request.stdout_offset, request.stderr_offset]
        if not 0 < attempt <= _latest(job):
            attempt, offsets = _latest(job), [0, 0]
        skips, told_full = bool(request.tail_bytes), set[tuple[int, int]]()
        with state.signals.on([job.id, ("log", job.id)]) as signal:
            while True:
                outcome, is_stopping, latest = job.outcome, job.is_stopping, _latest(job)
                stored = _stored_logs(job, attempt)
                lease_id = await state.confirmed(job.attempts[attempt - 1].lease_id if job.attempts else "")
                for stream in (jobs_pb2.STDOUT, jobs_pb2.STDERR):
                    if skips:
                        size = _size(stored[stream]) if stored else state.resources.live_logs.size(lease_id, stream)
                        offsets[stream] = max(offsets[stream], size - request.tail_bytes)
                    if stored:
                        is_needed = attempt == latest or request.only_attempt
                        pieces = _stored(state, job, stored[stream], offsets[stream], is_needed=is_needed)
                    else:
                        pieces = _live(state, lease_id, stream, offsets[stream])
                    async for data in pieces:
                        self._last_attempt_sent = attempt
                        yield jobs_pb2.LogChunk(stream=stream, data=data, attempt=attempt, offset=offsets[stream])
                        offsets[stream] += len(data)
                    if not stored and offsets[stream] == STREAM_BYTES_MAX and (attempt, stream) not in told_full:
                        told_full.add((attempt, stream))
                        yield jobs_pb2.LogChunk(stream=stream, attempt=attempt, offset=STREAM_BYTES_MAX, is_full=True)
                skips = False
                if job.outcome is not outcome or _latest(job) != latest or _stored_logs(job, attempt) != stored:
                    continue  # The live log may have been completed, or have given way, while it was read.
                if attempt < latest and not request.only_attempt:
                    attempt, offsets = attempt + 1, [0, 0]
                elif not request.follow or attempt < latest or (outcome and not is_stopping):
                    return
                else:
                    await signal.wait(STOPPING_CHECKED_EVERY_SECONDS if is_stopping else HEARTBEAT_SECONDS)


def _latest(job: AnyJob) -> int:
    return max(len(job.attempts), 1)


def _stored_logs(job: AnyJob, attempt: int) -> Sequence[bytes | Digest] | None:
    """That attempt's stdout and stderr, unless it has only a live log."""
    if attempt == _latest(job) and job.outcome and (result := job.outcome.result) is not None:
        streams = (result.stdout_raw, result.stdout_digest), (result.stderr_raw, result.stderr_digest)
        function = job.request.action.function
        return [raw if raw or not one.size_bytes else Digest.from_proto(one, function) for raw, one in streams]
    return job.attempts[attempt - 1].logs if job.attempts else None


def _size(log: bytes | Digest) -> int:
    return len(log) if isinstance(log, bytes) else log.size


async def _live(state: EngineState, lease_id: str, stream: int, offset: int) -> AsyncIterator[bytes]:
    """Up to the present end, so that a busy stdout cannot keep stderr waiting."""
    end = state.resources.live_logs.size(lease_id, stream)
    while offset < end and (data := await state.resources.live_logs.read(lease_id, stream, offset)):
        offset += len(data)
        yield data


async def _stored(
    state: EngineState, job: AnyJob, log: bytes | Digest, offset: int, *, is_needed: bool
) -> AsyncIterator[bytes]:
    """A log that is only on the reader's way to a later attempt may have been evicted."""
    if isinstance(log, bytes):
        for start in range(offset, len(log), SMALL_PIECE_BYTES):
            yield log[start : start + SMALL_PIECE_BYTES]
    elif offset < log.size:
        try:
            async for data in state.storage.stream(log, offset, has_room=no_room):
                yield bytes(data)
        except (MissingBlobs, NotFound):
            if is_needed:
                raise NotFound(f"the output of job {job.id} has been evicted from the store") from None
