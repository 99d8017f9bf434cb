"""Reads the end of a job's output for the job's page, and serves the whole of it as plain text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from starlette.responses import Response

from ....common.limits import KIB, MIB
from ....protos import jobs_pb2
from ..rendering import in_render_thread
from ..request_context import RequestContext
from .downloads import streamed
from .filters import choose
from .log_tails import Tail, cut

# The larger amount is read only if long or overwritten lines leave too little of the smaller one to show.
READ_BYTES = (128 * KIB, 4 * MIB)
_STREAMS = {"stdout": jobs_pb2.STDOUT, "stderr": jobs_pb2.STDERR}
_PAST_THE_END = 2**62
_ATTEMPT_MAX = 2**32 - 1


class Tails(NamedTuple):
    attempt: int = 0
    streams: tuple[Tail, ...] = (Tail(), Tail())
    full: frozenset[int] = frozenset()  # These streams have reached the limit of a live log.

    @property
    def resume(self) -> dict[str, int]:
        """Returns the query with which the page's next refresh gets only what the page lacks."""
        return {"attempt": self.attempt, "stdout": self.streams[0].open_at, "stderr": self.streams[1].open_at}


def _latest_attempt(job: jobs_pb2.Job) -> int:
    return max(len(job.attempts), 1)


async def read_tails(context: RequestContext, job: jobs_pb2.Job) -> Tails:
    attempt = _latest_attempt(job)
    wanted = [context.number(name) if context.number("attempt") == attempt else 0 for name in _STREAMS]
    for size in READ_BYTES:
        tails, is_enough = await _read(context, job.id, attempt, wanted, size)
        if is_enough:
            break
    return tails


async def _read(context: RequestContext, job_id: int, attempt: int, wanted: list[int], size: int) -> tuple[Tails, bool]:
    """Reads at most `size` bytes of each stream. Also returns whether more would show nothing more."""
    request = jobs_pb2.ReadLogRequest(
        id=job_id, attempt=attempt, stdout_offset=wanted[0], stderr_offset=wanted[1], tail_bytes=size
    )
    offsets, data, full = list(wanted), (bytearray(), bytearray()), set[int]()
    async with aclosing(context.stream("Jobs.ReadLog", request)) as chunks:
        async for chunk in chunks:
            if chunk.attempt != attempt:  # The next refresh shows that one.
                break
            if chunk.is_full:
                full.add(chunk.stream)
            elif chunk.data:
                kept = data[chunk.stream]
                kept += chunk.data
                del kept[:-size]
                offsets[chunk.stream] = chunk.offset + len(chunk.data) - len(kept)
    streams = await in_render_thread(lambda: tuple(map(cut, map(bytes, data), offsets, wanted)))
    is_enough = all(tail.start > offset or not tail.has_gap for tail, offset in zip(streams, offsets, strict=True))
    return Tails(attempt, streams, frozenset(full)), is_enough


async def download(context: RequestContext) -> Response:
    stream = choose(_STREAMS, context.request.path_params["stream"], "a log")
    job = await context.job()
    request = jobs_pb2.ReadLogRequest(
        id=job.id,
        attempt=min(context.number("attempt"), _ATTEMPT_MAX) or _latest_attempt(job),
        only_attempt=True,
        stdout_offset=0 if stream == jobs_pb2.STDOUT else _PAST_THE_END,
        stderr_offset=0 if stream == jobs_pb2.STDERR else _PAST_THE_END,
    )

    async def pieces() -> AsyncGenerator[bytes]:
        async with aclosing(context.stream("Jobs.ReadLog", request)) as chunks:
            async for chunk in chunks:
                if chunk.stream == stream:
                    yield chunk.data

    return await streamed(pieces(), "text/plain")
