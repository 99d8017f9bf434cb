"""Sends the server what running commands have printed so far. It only reads their files, so it never slows them."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...client.connection import Connection
from ...common.errors import MatchyardError, NotFound, ProxyTooLarge, Unimplemented
from ...common.limits import KIB, LOG_CHUNK_BYTES_MAX
from ...protos import jobs_pb2, reports_pb2
from ..session.held_lease import HeldLease

# Nothing is sent for this long after a command starts. Most actions end sooner, and so cost no call at all.
QUIET_SECONDS = 0.3
PERIOD_SECONDS = 0.15
_CALL_TIMEOUT_SECONDS = 10.0
_PIECE_BYTES_MIN = 16 * KIB
_LOGS = reports_pb2.DESCRIPTOR.services_by_name["Logs"]


@dataclass(eq=False)
class _FollowedFile:
    lease: HeldLease
    stream: "jobs_pb2.LogStream.ValueType"
    path: bytes
    due: float
    offset: int = 0


class LiveLogs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tails: set[_FollowedFile] = set()
        # This is reduced when a proxy refuses a piece for its size.
        self._piece_bytes = LOG_CHUNK_BYTES_MAX
        self._wanted = threading.Event()
        threading.Thread(target=self._run, name="live-logs", daemon=True).start()

    @contextlib.contextmanager
    def following(self, lease: HeldLease, stdout: bytes, stderr: bytes) -> Iterator[None]:
        """Sends whatever is appended to the two files until the context ends."""
        due = time.monotonic() + QUIET_SECONDS
        tails = {_FollowedFile(lease, jobs_pb2.STDOUT, stdout, due), _FollowedFile(lease, jobs_pb2.STDERR, stderr, due)}
        self._tails |= tails
        self._wanted.set()
        try:
            yield
        finally:
            self._tails -= tails

    def _run(self) -> None:
        # grpc raises ValueError once the channel is closed.
        with contextlib.suppress(ValueError):
            while True:
                self._wanted.wait()
                self._wanted.clear()
                time.sleep(PERIOD_SECONDS)
                for tail in self._tails.copy():
                    if tail.due <= time.monotonic():
                        self._send(tail)
                if self._tails:
                    self._wanted.set()

    def _send(self, tail: _FollowedFile) -> None:
        try:
            if os.stat(tail.path).st_size <= tail.offset:
                return
            with open(tail.path, "rb") as file:
                data = os.pread(file.fileno(), self._piece_bytes, tail.offset)
            request = reports_pb2.AppendLogRequest(
                session_name=tail.lease.session_name,
                lease_id=tail.lease.id,
                stream=tail.stream,
                offset=tail.offset,
                data=data,
            )
            reply = self._connection.call_once(_LOGS, "AppendLog", request, _CALL_TIMEOUT_SECONDS)
        except (NotFound, Unimplemented):
            # The lease has ended, or the server is another project's. The next job still tries again, because the
            # answer may have come from a proxy.
            self._tails.discard(tail)
        except ProxyTooLarge:
            self._piece_bytes = max(self._piece_bytes // 2, _PIECE_BYTES_MIN)
        except (OSError, MatchyardError):
            tail.due = time.monotonic() + 1
        else:
            tail.offset = reply.size
            if reply.full:
                self._tails.discard(tail)
