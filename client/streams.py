"""Reads the replies of a streaming RPC, and makes the call again when the server restarts."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor

from ..common.errors import Code, MatchyardError, Unavailable
from .connection import Connection, Headers, Unreachable
from .receiver import Receiver

# A stream that lasted this long was served, even if it had nothing to say.
SERVED_AFTER_SECONDS = 2.0


class Replies:
    """Iterates over the replies to a streaming RPC. After an outage, `resume` says how to ask for the rest.

    `resume` returns a method's name and its request. `cancel` may come from any thread, and ends the iteration.
    """

    def __init__(
        self,
        connection: Connection,
        service: ServiceDescriptor,
        resume: Callable[[], tuple[str, Any]],
        *,
        headers: Headers = (),
        ends_at: float | None = None,
    ) -> None:
        self._connection, self._service, self._resume = connection, service, resume
        self.headers = headers
        self._ends_at = ends_at  # This is a time on the monotonic clock.
        self._is_cancelled = False
        self._call: Receiver | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call is not None:
            self._call.cancel()

    def __iter__(self) -> Iterator[Any]:
        pauses = None
        while not self._is_cancelled:
            opened_at = time.monotonic()
            try:
                for reply in self._open():
                    self._connection.has_answered, pauses = True, None
                    yield reply
                return
            except MatchyardError as error:
                if self._is_cancelled:
                    return
                # We cancelled nothing, so CANCELLED is a server that is shutting down.
                if not isinstance(error, Unavailable) and error.code != Code.CANCELLED:
                    raise
                was_served = not isinstance(error, Unreachable) and time.monotonic() > opened_at + SERVED_AFTER_SECONDS
                if pauses is None or was_served:
                    pauses = self._connection.pauses(self._ends_at)
                if not next(pauses, False):
                    raise

    def _open(self) -> Iterator[Any]:
        name, request = self._resume()
        timeout = None if self._ends_at is None else max(self._ends_at - time.monotonic(), 0)
        self._call = self._connection.stream(self._service, name, request, timeout, self.headers)
        if not self._is_cancelled:
            with self._connection.translating():
                yield from self._call
