"""Puts each RPC through the access check, parsing, error mapping and timing, whichever transport carries it.

A service is an object with a `DESCRIPTOR` and one method per RPC, `async def Name(self, request, call)`.
One that streams replies is an async generator; one that takes a stream gets an async iterator.
A reply may be a message or its bytes. An RPC with no method is UNIMPLEMENTED.
An RPC that the service names in `TAKES_BYTES` gets its request unparsed.

A large request holds room in the budget until its first reply, or until the next request of its stream. A large reply
holds room until it has left. A service that knows a reply's size beforehand waits for that room with `call.reserve`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from google.protobuf.message import Message

from ...common.budget import SMALL_MESSAGE_BYTES_MAX, Budget, NoRoom
from ...common.errors import BadRequest, Code, Exhausted, MatchyardError
from ...common.limits import MESSAGE_BYTES_MAX
from ...common.units import format_size
from ...protos.methods import Method, methods_of
from .call import Call, CallerGone, Guard, Service, Wire
from .parsing import WHOLE_BYTES_MAX, parse, parse_in_slices

log = logging.getLogger(__name__)

Observer = Callable[[str, Code, float], None]
# A status message travels in a trailer, which clients cap at 8 KiB after escaping.
_DETAILS_BYTES_MAX = 2000
# Bots' heartbeats and health checks never wait.
_OUTSIDE_BUDGET = ("Bots", "Health")
# An RPC whose name starts so changes nothing. If its reply finds no room, the reply is dropped and made again later.
_READ_ONLY = ("Get", "List", "Explain", "Wait")


class Route(NamedTuple):
    method: Method
    handler: Callable[..., Any]
    observe: Observer
    guard: Guard | None
    budget: Budget | None
    takes_bytes: bool

    async def serve(self, wire: Wire) -> tuple[Code, str, bytes | None]:
        """Returns the status, its message, and the reply of an RPC that has only one.

        The transport sends that reply from the same task, and ends the task once the reply has left.
        """
        method, handler, observe, guard, budget, takes_bytes = self
        started, code = time.perf_counter(), Code.CANCELLED
        call, reply = Call(wire, None, None, budget), None
        try:
            if guard:
                await guard(method, call)
            if method.streams_requests:
                request: Any = _Requests(method, call)
            else:
                request = await wire.read(call)
                if request is None:
                    raise BadRequest(f"the call ended without its {method.request.__name__}")
                if not takes_bytes:
                    is_whole = len(request) <= WHOLE_BYTES_MAX
                    request = (
                        parse(method.request, request) if is_whole else await parse_in_slices(method.request, request)
                    )
            if method.streams_responses:
                replies: AsyncGenerator[Message | bytes] = handler(request, call)
                del request
                async with aclosing(replies):
                    async for item in replies:
                        call.free_request()
                        await wire.write(_serialize(item, call))
            else:
                reply = await self._answer(request, call)
            code = Code.OK
            return code, "", reply
        except MatchyardError as error:
            code, details = error.code, str(error)
        except CallerGone:
            details = ""
        except Exception:
            log.exception("%s failed", method.name)
            code, details = Code.INTERNAL, f"{method.name} hit a bug in the server; its log has the details"
        finally:
            call.free_request()
            if call.reply_bytes:
                _free_once_sent(call, reply)
            observe(method.name, code, time.perf_counter() - started)
        return code, details.encode(errors="replace")[:_DETAILS_BYTES_MAX].decode(errors="ignore"), None

    async def _answer(self, request: Any, call: Call) -> bytes:
        while True:
            try:
                reply = _serialize(await self.handler(request, call), call)
                if len(reply) > SMALL_MESSAGE_BYTES_MAX:
                    if self.method.name.startswith(_READ_ONLY):
                        call.charge(len(reply))
                    call.count_reply(len(reply))
                return reply
            except NoRoom as error:
                # The reply may have been unfinished. Doubling keeps the number of tries small.
                if error.size > MESSAGE_BYTES_MAX:
                    raise Exhausted(f"the reply is over the limit of {format_size(MESSAGE_BYTES_MAX)}") from None
                reply, size = b"", min(2 * error.size, MESSAGE_BYTES_MAX)
            await call.reserve(size)


def routes_of(
    services: Iterable[Service],
    observe: Observer = lambda *_: None,
    guard: Guard | None = None,
    budget: Budget | None = None,
) -> list[Route]:
    budget = budget or Budget()
    return [
        Route(
            method,
            handler,
            observe,
            guard,
            None if service.DESCRIPTOR.name in _OUTSIDE_BUDGET else budget,
            method.name in getattr(service, "TAKES_BYTES", ()),
        )
        for service in services
        for method in methods_of(service.DESCRIPTOR)
        if (handler := getattr(service, method.name, None))
    ]


def _serialize(reply: Message | bytes, call: Call) -> bytes:
    if call.before_reply:
        call.before_reply()
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _free_once_sent(call: Call, reply: bytes | None) -> None:
    call.count_reply(len(reply or b""))
    task = asyncio.current_task()
    assert task
    task.add_done_callback(lambda _: call.free_reply())


class _Requests:
    """Unlike a generator, this keeps no message alive while it waits for the next."""

    def __init__(self, method: Method, call: Call) -> None:
        self._kind, self._call = method.request, call

    def __aiter__(self) -> "_Requests":
        return self

    async def __anext__(self) -> Message:
        call = self._call
        assert call.wire
        call.free_request()
        if (raw := await call.wire.read(call)) is None:
            raise StopAsyncIteration
        return parse(self._kind, raw) if len(raw) <= WHOLE_BYTES_MAX else await parse_in_slices(self._kind, raw)
