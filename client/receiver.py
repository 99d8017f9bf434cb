"""Receives the replies of one streaming call on another thread, so that the caller never holds grpc's call object.

There are two reasons. Ctrl-C inside that object's methods leaves the channel unable to stream or to close. Also, its
finalizer takes a lock that grpc's daemon thread may hold at the moment when Python stops that thread, so a program that
leaves the object to its last garbage collection may never exit.
"""

from collections.abc import Callable, Iterator
from typing import Any

import grpc

from . import threads

_END = object()


class _Failure(grpc.RpcError):
    """Replaces a stream's error, because grpc's own error is the call object itself."""

    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str | None:
        return self._details


class Receiver:
    """Makes the call when iterated, once, and cancels it when the iteration is left. Raises `grpc.RpcError`."""

    def __init__(self, make_call: Callable[[], Any]) -> None:
        self._make_call = make_call
        self._replies: threads.Mailbox[Any] = threads.Mailbox(1)
        self._call: Any = None

    def __iter__(self) -> Iterator[Any]:
        try:
            threads.start(self._receive)
            while (reply := self._replies.take()) is not _END:
                yield reply
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Ends the iteration. Any thread may call this."""
        self._replies.close(_END)
        if self._call is not None:
            threads.try_to_start(self._cancel_call)

    def _cancel_call(self) -> None:
        if (call := self._call) is not None:
            call.cancel()

    def _receive(self) -> None:
        ending = _END
        try:
            call = self._call = self._make_call()
            while not self._replies.is_closed and (reply := next(call, _END)) is not _END:
                self._replies.put(reply)
        except Exception as error:
            # The traceback's frames hold the call object.
            error.__traceback__ = None
            ending = _Failure(error.code(), error.details()) if isinstance(error, grpc.RpcError) else error
        self._cancel_call()
        call = self._call = None
        self._replies.put(ending)
