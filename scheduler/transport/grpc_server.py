"""Connects a service to grpcio, and puts each RPC through parsing, the access check, error mapping and timing.

A service is an object with a `DESCRIPTOR` and one method per RPC, `async def Name(self, request, call)`.
One that streams replies is an async generator; one that takes a stream gets an async iterator.
A reply may be a message or its bytes. An RPC with no method is UNIMPLEMENTED.
"""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from ...common.errors import BadRequest, Code, MatchyardError
from ...protos.methods import Method, methods_of
from .call import Call, Context, Guard, Service

log = logging.getLogger(__name__)

Observer = Callable[[str, Code, float], None]
_GRPC_CODES = {code.value[0]: code for code in grpc.StatusCode}
# A status message travels in a trailer, which clients cap at 8 KiB after escaping.
_DETAILS_BYTES_MAX = 2000


def _serialize(reply: Message | bytes) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _parse(method: Method, raw: bytes) -> Message:
    try:
        return method.request.FromString(raw)
    except DecodeError:
        raise BadRequest(f"the request is not a valid {method.request.__name__}") from None


async def _parse_each(method: Method, stream: AsyncIterator[bytes]) -> AsyncIterator[Message]:
    async for raw in stream:
        yield _parse(method, raw)


def _behaviour(
    method: Method, handler: Callable[..., Any], observe: Observer, guard: Guard | None
) -> Callable[..., Awaitable[Any]]:
    async def behave(incoming: Any, context: Context) -> Any:
        started, code = time.perf_counter(), Code.CANCELLED
        try:
            call = Call(context)
            if guard:
                await guard(method, call)
            request = _parse_each(method, incoming) if method.streams_requests else _parse(method, incoming)
            reply = None
            if method.streams_responses:
                replies: AsyncGenerator[Message | bytes] = handler(request, call)
                async with aclosing(replies):
                    async for item in replies:
                        if call.before_reply:
                            call.before_reply()
                        await context.write(item)
            else:
                reply = await handler(request, call)
                if call.before_reply:
                    call.before_reply()
            code = Code.OK
            return reply
        except MatchyardError as error:
            code, details = error.code, str(error)
        except grpc.aio.BaseError:
            return None  # The caller went away while we wrote.
        except Exception:
            log.exception("%s failed", method.name)
            code, details = Code.INTERNAL, f"{method.name} hit a bug in the server; its log has the details"
        finally:
            observe(method.name, code, time.perf_counter() - started)
        details = details.encode(errors="replace")[:_DETAILS_BYTES_MAX].decode(errors="ignore")
        return await context.abort(_GRPC_CODES[code], details)

    return behave


def add_service(
    server: grpc.aio.Server, service: Service, observe: Observer = lambda *_: None, guard: Guard | None = None
) -> None:
    handlers = {}
    for method in methods_of(service.DESCRIPTOR):
        if handler := getattr(service, method.name, None):
            wrap = getattr(grpc, f"{method.kind}_rpc_method_handler")
            handlers[method.name] = wrap(_behaviour(method, handler, observe, guard), response_serializer=_serialize)
    name = service.DESCRIPTOR.full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
