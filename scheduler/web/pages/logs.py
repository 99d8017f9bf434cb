"""Reads the end of a job's output for the job's page, and serves the whole of it as plain text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from starlette.responses import Response

from ....common.limits import KIB
from ....protos import jobs_pb2
from ..request_context import RequestContext
from .downloads import streamed
from .filters import choose

TAIL_BYTES = 64 * KIB
_STREAMS = {"stdout": jobs_pb2.STDOUT, "stderr": jobs_pb2.STDERR}
_PAST_THE_END = 2**62


@dataclass
class Tail:
    start: int = 0
    data: bytes = b""

    def add(self, more: bytes) -> None:
        data = self.data + more
        self.start += max(len(data) - TAIL_BYTES, 0)
        self.data = data[-TAIL_BYTES:]

    @property
    def text(self) -> str:
        """Returns the text from its first whole line on."""
        data = (self.data.partition(b"\n")[2] if self.start else b"") or self.data
        return data.decode(errors="replace")


@dataclass
class Tails:
    attempt: int = 0
    streams: tuple[Tail, Tail] = field(default_factory=lambda: (Tail(), Tail()))

    @property
    def resume(self) -> dict[str, int]:
        """Returns the query with which the page's next refresh skips the part of the log that is no longer shown."""
        return {"attempt": self.attempt, "stdout": self.streams[0].start, "stderr": self.streams[1].start}


def _latest_attempt(job: jobs_pb2.Job) -> int:
    return max(len(job.attempts), 1)


async def read_tails(context: RequestContext, job: jobs_pb2.Job) -> Tails:
    attempt, result = _latest_attempt(job), job.result
    if job.HasField("result"):
        sizes = result.stdout_digest.size_bytes, result.stderr_digest.size_bytes
        starts = [max(size - TAIL_BYTES, 0) for size in sizes]
    else:
        starts = [context.number(name) if context.number("attempt") == attempt else 0 for name in _STREAMS]
    tails = Tails(attempt, (Tail(starts[0]), Tail(starts[1])))
    request = jobs_pb2.ReadLogRequest(id=job.id, attempt=attempt, stdout_offset=starts[0], stderr_offset=starts[1])
    async with aclosing(context.stream("Jobs.ReadLog", request)) as chunks:
        async for chunk in chunks:
            if chunk.attempt != tails.attempt:
                tails = Tails(chunk.attempt)
            tails.streams[chunk.stream].add(chunk.data)
    return tails


async def download(context: RequestContext) -> Response:
    stream = choose(_STREAMS, context.request.path_params["stream"], "a log")
    job = await context.job()
    request = jobs_pb2.ReadLogRequest(
        id=job.id,
        attempt=_latest_attempt(job),
        stdout_offset=0 if stream == jobs_pb2.STDOUT else _PAST_THE_END,
        stderr_offset=0 if stream == jobs_pb2.STDERR else _PAST_THE_END,
    )

    async def pieces() -> AsyncGenerator[bytes]:
        async with aclosing(context.stream("Jobs.ReadLog", request)) as chunks:
            async for chunk in chunks:
                if chunk.stream == stream:
                    yield chunk.data

    return await streamed(pieces(), "text/plain")
