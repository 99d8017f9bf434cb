"""Puts each RPC through the access check, parsing, error mapping and timing, whichever transport carries it.

A service is an object with a `DESCRIPTOR` and one method per RPC, `async def Name(self, request, call)`.
One that streams replies is an async generator; one that takes a stream gets an async iterator.
A reply may be a message or its bytes. An RPC with no method is UNIMPLEMENTED.
"""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message

from ...common.errors import BadRequest, Code, MatchyardError
from ...protos.methods import Method, methods_of
from .call import Call, CallerGone, Guard, Service, Wire

log = logging.getLogger(__name__)

Observer = Callable[[str, Code, float], None]
# A status message travels in a trailer, which clients cap at 8 KiB after escaping.
_DETAILS_BYTES_MAX = 2000


class Route(NamedTuple):
    method: Method
    handler: Callable[..., Any]
    observe: Observer
    guard: Guard | None

    async def serve(self, wire: Wire) -> tuple[Code, str, bytes | None]:
        """Returns the status, its message, and the reply of an RPC that has only one."""
        method, handler, observe, guard = self
        started, code = time.perf_counter(), Code.CANCELLED
        try:
            call = Call(wire)
            if guard:
                await guard(method, call)
            request = _parse_each(method, wire) if method.streams_requests else _parse(method, await wire.read())
            reply = None
            if method.streams_responses:
                replies: AsyncGenerator[Message | bytes] = handler(request, call)
                async with aclosing(replies):
                    async for item in replies:
                        await wire.write(_serialize(item, call))
            else:
                reply = _serialize(await handler(request, call), call)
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
            observe(method.name, code, time.perf_counter() - started)
        return code, details.encode(errors="replace")[:_DETAILS_BYTES_MAX].decode(errors="ignore"), None


def routes_of(
    services: Iterable[Service], observe: Observer = lambda *_: None, guard: Guard | None = None
) -> list[Route]:
    return [
        Route(method, handler, observe, guard)
        for service in services
        for method in methods_of(service.DESCRIPTOR)
        if (handler := getattr(service, method.name, None))
    ]


def _serialize(reply: Message | bytes, call: Call) -> bytes:
    if call.before_reply:
        call.before_reply()
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _parse(method: Method, raw: bytes | None) -> Message:
    if raw is None:
        raise BadRequest(f"the call ended without its {method.request.__name__}")
    try:
        return method.request.FromString(raw)
    except DecodeError:
        raise BadRequest(f"the request is not a valid {method.request.__name__}") from None


async def _parse_each(method: Method, wire: Wire) -> AsyncIterator[Message]:
    while (raw := await wire.read()) is not None:
        yield _parse(method, raw)
