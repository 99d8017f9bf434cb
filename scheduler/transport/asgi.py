"""Speaks gRPC over an HTTP/2 server that has the ASGI interface: framing, metadata, deadlines and status."""

import asyncio
import binascii
import re
import struct
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from functools import partial
from typing import Any
from urllib.parse import quote

from ...common.budget import SMALL_MESSAGE_BYTES_MAX
from ...common.errors import BadRequest, Code, Exhausted, MatchyardError, Unimplemented
from ...common.limits import KIB, MESSAGE_BYTES_MAX, MIB
from ...common.text import clip
from ...common.timers import Timer, Timers
from .call import Call, CallerGone
from .routes import Route
from .upload_turns import UNPACED_BYTES_MAX, Upload

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

# Each message starts with whether it is compressed, and its size.
_PREFIX = struct.Struct(">?I")
# Up to this size, copying or inflating a message on the spot is cheaper than avoiding it.
_SMALL_BYTES_MAX = 16 * KIB
# The HTTP/2 server queues a piece of any size, so only smaller pieces make a call wait for its caller.
_PIECE_BYTES = MIB + KIB
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_TIMEOUT = re.compile(rb"(\d{1,10})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")

_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity,deflate,gzip")]
_OK = [(b"grpc-status", b"0")]
_START: Event = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_END_OF_BODY: Event = {"type": "http.response.body"}


class GrpcApp:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes = {route.method.path: route for route in routes}
        self._timers = Timers()

    def __call__(self, scope: Event, receive: Receive, send: Send) -> Awaitable[None]:
        return _Wire(scope, receive, send).serve(self._routes.get(scope["path"]), self._timers)


class _Wire:
    __slots__ = (
        "_chunk",
        "_deadline",
        "_has_more",
        "_has_started",
        "_headers",
        "_is_cut",
        "_is_late",
        "_offset",
        "_receive",
        "_received",
        "_scope",
        "_send",
        "_trailers",
        "_upload",
    )

    def __init__(self, scope: Event, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._chunk, self._offset, self._has_more = b"", 0, True
        self._received = 0
        self._upload: Upload[Event] | None = None
        self._has_started = self._is_cut = self._is_late = False
        self._deadline: float | None = None
        self._trailers: list[tuple[bytes, bytes]] = []

    async def serve(self, route: Route | None, timers: Timers) -> None:
        headers = self._headers
        is_grpc = self._scope["method"] == "POST" and headers.get(b"content-type", b"").startswith(b"application/grpc")
        try:
            if not (is_grpc and route):
                return await self._refuse(is_grpc)
            timer = self._start_timer(headers[b"grpc-timeout"], timers) if b"grpc-timeout" in headers else None
            try:
                code, details, reply = await route.serve(self)
            except asyncio.CancelledError:
                if not self._is_late or self._is_cut:
                    raise
                code, details, reply = Code.DEADLINE_EXCEEDED, "the deadline has passed", None
            finally:
                if timer:
                    timer.cancel()
                if self._upload:
                    self._upload.close()
            await self.finish(code, details, reply)
        except (OSError, CallerGone):
            pass  # The caller has hung up.

    async def _refuse(self, is_grpc: bool) -> None:
        if is_grpc:
            await self.finish(Code.UNIMPLEMENTED, f"there is no method {clip(self._scope['path'])}", None)
        else:
            await self._send({"type": "http.response.start", "status": 415})
            await self._send({"type": "http.response.body", "body": b"This port serves only gRPC.\n"})

    def _start_timer(self, header: bytes, timers: Timers) -> Timer | None:
        if not (timeout := _TIMEOUT.fullmatch(header)):
            return None
        seconds = int(timeout[1]) * _UNIT_SECONDS[timeout[2]]
        self._deadline = time.monotonic() + seconds
        return timers.call_later(seconds, partial(self._expire, asyncio.current_task()))

    def _expire(self, task: "asyncio.Task[None] | None") -> None:
        assert task
        self._is_late = True
        task.cancel()

    async def finish(self, code: Code, details: str, reply: bytes | None) -> None:
        if reply is not None and len(reply) > MESSAGE_BYTES_MAX:
            code, details, reply = Code.RESOURCE_EXHAUSTED, _too_large("Sent", len(reply)), None
        status = _OK
        if code is not Code.OK:
            status = [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(details.strip(), _UNESCAPED).encode())]
        if self._trailers:
            status = status + self._trailers
        if reply is not None:
            await self.write(reply, False)
        elif self._has_started:
            await self._send(_END_OF_BODY)
        else:
            # Clients retry a call by themselves only if its status is the first thing that they hear.
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS + status})
            await self._send(_END_OF_BODY)
            return
        await self._send({"type": "http.response.trailers", "headers": status})

    def header(self, name: str) -> Any:
        if (value := self._headers.get(name.encode())) is None:
            return None
        if not name.endswith("-bin"):
            return value.decode(errors="replace")
        try:
            return binascii.a2b_base64(value + b"==")  # Padding is optional.
        except binascii.Error:
            raise BadRequest(f"the header {name} is not in base64") from None

    def host(self) -> str:
        client = self._scope.get("client")
        return client[0].removeprefix("::ffff:") if client else "local"

    def connection(self) -> str:
        return str(self._scope.get("client"))

    def certificate_name(self) -> str:
        if not (chain := self._scope["extensions"].get("tls", {}).get("client_cert_chain")):
            return ""
        # This import loads cryptography, which would slow the start of a server that does not need it.
        from .certificates import name_in

        return name_in(chain[0])

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def set_trailers(self, trailers: Iterable[tuple[str, bytes]]) -> None:
        self._trailers = [(name.encode(), binascii.b2a_base64(value).rstrip(b"=\n")) for name, value in trailers]

    async def read(self, call: Call) -> bytes | None:
        if self._offset == len(self._chunk) and not await self._next_chunk():
            return None
        chunk = self._chunk
        # Most often, the chunk is one small, plain message.
        size = len(chunk) - _PREFIX.size
        if not self._offset and 0 <= size <= _SMALL_BYTES_MAX and chunk.startswith(_PREFIX.pack(False, size)):
            self._offset = len(chunk)
            return chunk[_PREFIX.size :]
        is_compressed, size = _PREFIX.unpack(self._take(_PREFIX.size) or await self._gather(_PREFIX.size))
        if size > MESSAGE_BYTES_MAX:
            raise Exhausted(_too_large("Received", size))
        if size > SMALL_MESSAGE_BYTES_MAX and call.budget:
            await call.request_room.wait(size)
        message = self._take(size) or await self._gather(size)
        return await self._inflate(message, call) if is_compressed else message

    def _take(self, size: int) -> bytes:
        """Returns nothing unless all of the bytes are at hand."""
        if (end := self._offset + size) > len(self._chunk):
            return b""
        start, self._offset = self._offset, end
        return self._chunk[start:end]

    async def _gather(self, size: int) -> bytes:
        pieces = []
        while (at_hand := len(self._chunk) - self._offset) < size:
            pieces.append(self._take(at_hand))
            size -= at_hand
            if not await self._next_chunk():
                raise BadRequest("the call ended in the middle of a message")
        pieces.append(self._take(size))
        return b"".join(pieces)

    async def _next_chunk(self) -> bool:
        while self._has_more:
            if self._received > UNPACED_BYTES_MAX:
                self._upload = self._upload or Upload(self.connection(), self._receive)
            event = await (self._upload.receive() if self._upload else self._receive())
            if event["type"] != "http.request":
                raise CallerGone
            self._has_more = event.get("more_body", False)
            if chunk := event.get("body"):
                self._chunk, self._offset = chunk, 0
                self._received += len(chunk)
                return True
        return False

    async def _inflate(self, message: bytes, call: Call) -> bytes:
        encoding = self.header("grpc-encoding") or "identity"
        if encoding not in _WINDOW_BITS:
            raise Unimplemented(f"a message cannot be compressed with '{clip(encoding)}': use gzip or deflate")
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            plain = inflater.decompress(message, _SMALL_BYTES_MAX)
            # The size is not known beforehand. Each try starts afresh, so that a call holds little while it waits.
            for room in (SMALL_MESSAGE_BYTES_MAX, 4 * MIB, MESSAGE_BYTES_MAX):
                if not inflater.eof and room >= len(message):
                    inflater, plain = zlib.decompressobj(_WINDOW_BITS[encoding]), b""
                    if room > SMALL_MESSAGE_BYTES_MAX and call.budget:
                        await call.request_room.wait(room)
                    plain = await asyncio.to_thread(inflater.decompress, message, room + 1)
        except zlib.error:
            raise MatchyardError(f"a message is not valid {encoding}") from None
        if len(plain) > MESSAGE_BYTES_MAX:
            raise Exhausted(_too_large("Received", len(plain)))
        if not inflater.eof:
            raise MatchyardError(f"a message is not valid {encoding}")
        return plain

    async def write(self, message: bytes, more: bool = True) -> None:
        if len(message) > MESSAGE_BYTES_MAX:
            raise Exhausted(_too_large("Sent", len(message)))
        prefix, send = _PREFIX.pack(False, len(message)), self._send
        # If this is interrupted, half a message may have been sent, and no status can follow that.
        self._is_cut = True
        try:
            if not self._has_started:
                self._has_started = True
                await send(_START)
            if len(message) > _SMALL_BYTES_MAX:
                await send({"type": "http.response.body", "body": prefix, "more_body": True})
                prefix, last = b"", (len(message) - 1) // _PIECE_BYTES * _PIECE_BYTES
                for start in range(0, last, _PIECE_BYTES):
                    body = message[start : start + _PIECE_BYTES]
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                message = message[last:]
            await send({"type": "http.response.body", "body": prefix + message, "more_body": more})
        except OSError as error:
            raise CallerGone from error
        self._is_cut = False


def _too_large(verb: str, size: int) -> str:
    """These are grpcio's words, by which clients tell this from other shortages."""
    return f"{verb} message larger than max ({size} vs. {MESSAGE_BYTES_MAX})"
