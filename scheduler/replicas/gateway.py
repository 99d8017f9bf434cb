"""Sends each scheduling call to whichever replica schedules, and holds it during a takeover."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

from google.protobuf.descriptor import ServiceDescriptor

from ...common.budget import NoRoom
from ...common.errors import Unavailable
from ...protos import dialect, jobs_pb2
from ...protos import remote_execution_pb2 as re_pb
from ...protos.methods import Method, methods_of
from ..engine import random_id
from ..transport.call import Call
from .leadership import Leadership

RETRY_SECONDS = 0.1
_WITH_REQUEST_ID = (jobs_pb2.SubmitJobsRequest, jobs_pb2.RetryJobsRequest)
_WAIT_EXECUTION = next(
    method for method in methods_of(re_pb.DESCRIPTOR.services_by_name["Execution"]) if method.name == "WaitExecution"
)


class Target(Protocol):
    async def unary(self, method: Method, request: Any, call: Call) -> Any: ...
    def stream(self, method: Method, request: Any, call: Call) -> AsyncGenerator[Any]: ...


class LocalTarget:
    """Sends calls to this replica's own services, while it leads."""

    def __init__(self, leadership: Leadership) -> None:
        self._services = {service.DESCRIPTOR.full_name: service for service in leadership.services.values()}
        self._engine = leadership.engine

    def unary(self, method: Method, request: Any, call: Call) -> Any:
        self._engine.check()
        return getattr(self._services[method.service], method.name)(request, call)

    stream = unary


class Gateway:
    """Stands for one service. While `target` raises `Unavailable`, callers are held for up to `patience` seconds."""

    def __init__(
        self, descriptor: ServiceDescriptor, target: Callable[[], Target], patience: Callable[[], float]
    ) -> None:
        self.DESCRIPTOR = descriptor
        self._target, self._patience = target, patience
        for method in methods_of(descriptor):
            setattr(self, method.name, partial(self._stream if method.streams_responses else self._unary, method))

    async def _unary(self, method: Method, request: Any, call: Call) -> Any:
        # The other calls are safe to repeat as they are.
        if isinstance(request, _WITH_REQUEST_ID) and not request.request_id:
            request.request_id = random_id()
        held_since = None
        while True:
            try:
                return await self._target().unary(method, request, call)
            except Unavailable:
                if not await self._hold(held_since := held_since or time.monotonic(), call):
                    raise

    async def _stream(self, method: Method, request: Any, call: Call) -> AsyncGenerator[Any]:
        if method.name == "Execute" and not call.header(dialect.REQUEST_ID_HEADER):
            # With an id, the call is safe to resend.
            call.added_headers = {dialect.REQUEST_ID_HEADER: random_id(), dialect.FIRST_TRY_HEADER: "true"}
        held_since, can_resume, operation_name = None, True, ""
        while True:
            if operation_name:
                method, request = _WAIT_EXECUTION, re_pb.WaitExecutionRequest(name=operation_name)
            try:
                async with aclosing(self._target().stream(method, request, call)) as replies:
                    async for reply in replies:
                        held_since = None
                        if method.name == "ReadLog" and reply.data:
                            can_resume = False  # A log's reader knows best how far it has got.
                        if method.name in ("Execute", "WaitExecution"):
                            operation_name = reply.name
                            if reply.done:
                                call.charge(reply.ByteSize())
                        yield reply
                return
            except NoRoom as error:
                # A large result is dropped, and fetched again once this replica has room for it.
                reply, size = None, error.size
            except Unavailable:
                if not (can_resume and await self._hold(held_since := held_since or time.monotonic(), call)):
                    raise
                reply, size = None, 0
            if method.name == "Execute":
                call.added_headers = (call.added_headers or {}) | {dialect.FIRST_TRY_HEADER: ""}
            await call.reserve(size)

    async def _hold(self, since: float, call: Call) -> bool:
        """Pauses before another try, unless it is time for the caller to be told."""
        seconds_left = call.seconds_left
        if time.monotonic() - since >= self._patience() or (seconds_left is not None and seconds_left < 0.5):
            return False
        await asyncio.sleep(RETRY_SECONDS)
        return True
