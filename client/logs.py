"""Reads a job's output from the server, and resumes at the same byte after an outage."""

from collections.abc import Iterator

from ..protos import jobs_pb2
from .connection import Connection
from .streams import Replies
from .values import LogChunk

JOBS = jobs_pb2.DESCRIPTOR.services_by_name["Jobs"]


class LogReader:
    """Yields each byte of each attempt once, however often the server goes away."""

    def __init__(self, connection: Connection, job_id: int, *, follow: bool, only_attempt: int = 0) -> None:
        self._position = jobs_pb2.ReadLogRequest(
            id=job_id, follow=follow, attempt=only_attempt, only_attempt=bool(only_attempt)
        )
        self._replies = Replies(connection, JOBS, lambda: ("ReadLog", self._position))

    def cancel(self) -> None:
        self._replies.cancel()

    def __iter__(self) -> Iterator[LogChunk]:
        position = self._position
        for chunk in self._replies:
            if not chunk.data:
                continue  # An empty chunk is a heartbeat.
            if chunk.attempt != position.attempt:
                position.attempt, position.stdout_offset, position.stderr_offset = chunk.attempt, 0, 0
            if chunk.stream == jobs_pb2.STDERR:
                position.stderr_offset += len(chunk.data)
                yield LogChunk("stderr", chunk.data, chunk.attempt)
            else:
                position.stdout_offset += len(chunk.data)
                yield LogChunk("stdout", chunk.data, chunk.attempt)
