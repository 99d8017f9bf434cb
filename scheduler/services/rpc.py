"""What every RPC goes through: parsing, guards, error mapping and timing.

A service is an object with a `DESCRIPTOR` and one method per RPC, `async def Name(self, request, call)`.
One that streams replies is an async generator; one that takes a stream gets an async iterator.
A reply may be a message or its bytes. An RPC with no method is UNIMPLEMENTED.
"""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import lru_cache
from typing import Any, Protocol
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message

from ...common.errors import BadRequest, Code, Denied, MatchyardError
from ...common.limits import NAME_CHARS_MAX
from ...common.text import clip
from ...protos import dialect
from ...protos.methods import Method, methods_of
from ..access.identity import Identity, Role

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Observer = Callable[[str, Code, float], None]
_GRPC_CODES = {code.value[0]: code for code in grpc.StatusCode}
# A status message travels in a trailer, which clients cap at 8 KiB after escaping.
_DETAILS_BYTES_MAX = 2000


class Service(Protocol):
    @property
    def DESCRIPTOR(self) -> Any: ...


@lru_cache(maxsize=1024)
def _host_of(peer: str) -> str:
    kind, _, address = peer.partition(":")
    return unquote(address.rpartition(":")[0]).strip("[]") if kind.startswith("ip") else "local"


class Call:
    """Who is calling and how. Without a gRPC context, it is a call from within this process."""

    __slots__ = ("_headers", "_user", "before_reply", "context", "identity")

    def __init__(
        self, context: Context | None = None, user: str | None = None, identity: Identity | None = None
    ) -> None:
        self.context = context
        self.identity = identity  # None while authentication is off.
        self.before_reply: Callable[[], None] | None = None  # Raises if the caller has lost its access meanwhile.
        self._user = user
        self._headers: dict[str, Any] | None = None

    def header(self, name: str) -> Any:
        """The value of one metadata key (bytes if it ends in `-bin`), or None."""
        if self._headers is None:
            self._headers = dict(self.context.invocation_metadata() or ()) if self.context else {}  # type: ignore[arg-type,unused-ignore]
        return self._headers.get(name)

    @property
    def user(self) -> str:
        """The identity's name; without authentication, the name that our client gives, else the peer's address."""
        if self.identity:
            return self.identity.name
        if self._user is None:
            if named := self.header(dialect.USER_HEADER):
                self._user = named.decode(errors="replace")[:NAME_CHARS_MAX]
            else:
                self._user = _host_of(self.context.peer() if self.context else "")
        return self._user

    @property
    def instances(self) -> frozenset[str] | None:
        """The only instances that the caller may see, if it is limited."""
        return self.identity.instances if self.identity else None

    def sees(self, instance: str) -> bool:
        return self.instances is None or instance in self.instances

    def check_instance(self, instance: str) -> None:
        if not self.sees(instance):
            raise Denied(f"{clip(self.user)} has no access to the instance '{clip(instance)}'")

    def may_act_for(self, user: str) -> bool:
        return self.identity is None or self.identity.role == Role.OPERATOR or self.identity.name == user

    @property
    def seconds_left(self) -> float | None:
        return self.context.time_remaining() if self.context else None

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None:
        if self.context:
            self.context.set_trailing_metadata(tuple(trailers))


# Runs before each RPC. It raises to refuse the call, and may set `call.identity`.
Guard = Callable[[Method, Call], Awaitable[None]]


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
