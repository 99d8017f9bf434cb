"""Serves gRPC with grpcio, with the options that real clients need."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

import grpc

from ...common.budget import SMALL_MESSAGE_BYTES_MAX
from ...common.errors import Code, SetupError
from ...common.limits import MESSAGE_BYTES_MAX, MIB
from ...common.thread_policy import make_wait_their_turn, thread_ids
from .addresses import Address
from .call import Call, CallerGone
from .grpcio_reading import ReadTurns, wait_for_room
from .interface import HEADER_BYTES_MAX, VANISHED_AFTER_SECONDS, Tls, Tuning
from .routes import Route

Context = grpc.aio.ServicerContext[Any, Any]

_GRPC_CODES = {code.value[0]: code for code in grpc.StatusCode}
_NAME_PROPERTIES = ("x509_common_name", "x509_subject_alternative_name")
_OPTIONS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    # Otherwise two servers could share a port, each with half of the callers.
    ("grpc.so_reuseport", 0),
    # Clients may ping as often as they like.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # Finds clients that vanished, so that their jobs count as unwatched.
    ("grpc.keepalive_time_ms", VANISHED_AFTER_SECONDS * 1000 // 2),
    ("grpc.keepalive_timeout_ms", VANISHED_AFTER_SECONDS * 1000 // 2),
    ("grpc.http2.ping_timeout_ms", VANISHED_AFTER_SECONDS * 1000 // 2),
    ("grpc.http2.max_pings_without_data", 0),
    # Thousands of bots come back at once after a restart. gRPC would cancel all but the first thousand.
    ("grpc.server.max_pending_requests", 200_000),
    ("grpc.server.max_pending_requests_hard_limit", 200_000),
    ("grpc.enable_channelz", 0),
    # A fixed window. grpcio's own grows to 4 MiB and beyond, which each call that waits would then hold in memory.
    ("grpc.http2.bdp_probe", 0),
]
# An upload keeps room for its next message as long as that may take to arrive: this long, plus its size at this speed.
_EXPECTED_SECONDS, _EXPECTED_BYTES_PER_SECOND = 0.2, 20 * MIB


class GrpcioTransport:
    def __init__(self, tuning: Tuning, header_bytes_max: int = HEADER_BYTES_MAX) -> None:
        self._grace_seconds = tuning.grace_seconds
        self._renewed: list[grpc.ServerCertificateConfiguration] = []
        soft, hard = header_bytes_max, header_bytes_max + 1
        headers = [("grpc.max_metadata_size", soft), ("grpc.absolute_max_metadata_size", hard)]
        threads_before = thread_ids()
        self._server = grpc.aio.server(
            options=[*_OPTIONS, *headers, ("grpc.http2.lookahead_bytes", tuning.window_bytes)]
        )
        make_wait_their_turn(thread_ids() - threads_before)

    def listen(self, address: Address, tls: Tls | None) -> Address:
        address.check_free()
        try:
            if tls:
                credentials = grpc.dynamic_ssl_server_credentials(
                    _certificates(tls),
                    self._take_renewed,
                    require_client_authentication=tls.client_roots is not None,
                )
                port = self._server.add_secure_port(str(address), credentials)
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise SetupError(f"cannot listen on {address}: choose another address with {address.flag}") from None
        return address if address.port is None else address._replace(port=port)

    async def start(self, routes: Iterable[Route]) -> None:
        handlers: dict[str, dict[str, Any]] = {}
        for route in routes:
            method = route.method
            # grpcio reads a single request before the handler runs, unless it takes it for a stream.
            wrap = getattr(grpc, f"stream_{'stream' if method.streams_responses else 'unary'}_rpc_method_handler")
            handlers.setdefault(method.service, {})[method.name] = wrap(_handler(route))
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*one) for one in handlers.items()])
        await self._server.start()

    async def renew(self, tls: Tls) -> None:
        self._renewed[:] = [_certificates(tls)]

    def _take_renewed(self) -> Any:
        """grpcio asks before each handshake, and keeps what it has if it gets None."""
        return self._renewed.pop() if self._renewed else None

    async def stop(self) -> None:
        await self._server.stop(self._grace_seconds)


def _certificates(tls: Tls) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(tls.key, tls.chain)], tls.client_roots)


def _handler(route: Route) -> Callable[[Any, Context], Awaitable[bytes | None]]:
    """grpcio inspects the handler for each call, which takes longer for a `partial` than for a function."""
    turns = ReadTurns()

    async def serve(_: Any, context: Context) -> bytes | None:
        code, details, reply = await route.serve(_Wire(context, turns))
        if code is Code.OK:
            return reply
        if code is Code.CANCELLED and not details:
            raise asyncio.CancelledError  # The caller has gone. Trying to send it a status would log an error.
        if not context.done():
            await context.abort(_GRPC_CODES[code], details)
        return None

    return serve


@lru_cache(maxsize=1024)
def _host_of(peer: str) -> str:
    kind, _, address = peer.partition(":")
    return unquote(address.rpartition(":")[0]).strip("[]") if kind.startswith("ip") else "local"


class _Wire:
    __slots__ = ("_context", "_headers", "_last_size", "_peer", "_turns")

    def __init__(self, context: Context, turns: ReadTurns) -> None:
        self._context, self._turns = context, turns
        self._last_size: int | None = None
        self._peer = ""
        self._headers: dict[str, Any] | None = None

    def header(self, name: str) -> Any:
        if self._headers is None:
            self._headers = dict(self._context.invocation_metadata() or ())  # type: ignore[arg-type,unused-ignore]
        return self._headers.get(name)

    def host(self) -> str:
        return _host_of(self.connection())

    def connection(self) -> str:
        self._peer = self._peer or self._context.peer()
        return self._peer

    def certificate_name(self) -> str:
        properties = self._context.auth_context()
        names = (name for key in _NAME_PROPERTIES for name in properties.get(key, ()) if name)
        return next(names, b"").decode(errors="replace")

    def seconds_left(self) -> float | None:
        return self._context.time_remaining()

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None:
        self._context.set_trailing_metadata(tuple(trailers))

    async def read(self, call: Call) -> bytes | None:
        turns, expiry = self._turns, None
        try:
            if self._last_size is None:
                if call.budget and not turns.take(call):
                    await turns.wait(call)
            elif self._last_size > SMALL_MESSAGE_BYTES_MAX:
                # An upload may pause between its messages, so it cannot keep a turn. The next is likely as large.
                await call.request_room.wait(self._last_size)
                seconds = _EXPECTED_SECONDS + self._last_size / _EXPECTED_BYTES_PER_SECOND
                expiry = asyncio.get_running_loop().call_later(seconds, call.free_request)
            message = await self._context.read()
            if expiry:
                expiry.cancel()
            if not isinstance(message, bytes):
                return None
            size = self._last_size = len(message)
            if size <= SMALL_MESSAGE_BYTES_MAX or not call.budget or call.request_room.take(size):
                return message
            turns.keep(call)
            only_reference = [message]
            del message
            return await wait_for_room(only_reference, call, partial(turns.end, call, size))
        except grpc.aio.BaseError:
            raise CallerGone from None
        finally:
            turns.end(call, self._last_size or 0)

    async def write(self, message: bytes) -> None:
        try:
            await self._context.write(message)
        except grpc.aio.BaseError:
            raise CallerGone from None
