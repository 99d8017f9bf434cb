"""Serves gRPC with h2corn, an HTTP/2 server in Rust, at a quarter of grpcio's cost for a small call.

It is started as h2corn's own supervisor starts a worker, from open sockets and keys in memory. The public `serve` would
print a banner, read the key's file again, and refuse a certificate only once the server had started. Those names are
private, so `pyproject.toml` allows only one minor version.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import h2corn
from h2corn._lib import _PreparedTls, prepare_tls
from h2corn._server import TlsMaterial

from ...common.errors import SetupError
from ...common.limits import GIB, KIB
from ...common.thread_policy import foreign_threads, make_wait_their_turn
from .addresses import Address
from .asgi import GrpcApp
from .interface import HEADER_BYTES_MAX, VANISHED_AFTER_SECONDS, Tls, Tuning
from .routes import Route

_CONFIG = h2corn.Config(
    grpc=True,
    http1=False,
    lifespan="off",
    access_log=False,
    date_header=False,
    runtime_threads=1,
    # A proxy may carry thousands of bots on one connection.
    max_concurrent_streams=200_000,
    limit_request_fields=0,
    h2_max_header_list_size=HEADER_BYTES_MAX,
    h2_max_inbound_frame_size=64 * KIB,
    # Bytes that one call has not taken yet must not hold up the others on its connection.
    h2_initial_connection_window_size=GIB,
    timeout_handshake=VANISHED_AFTER_SECONDS,
    timeout_keep_alive=0,
    timeout_request_header=VANISHED_AFTER_SECONDS,
    h2_timeout_write=VANISHED_AFTER_SECONDS,
)


class H2cornTransport:
    def __init__(self, tuning: Tuning) -> None:
        # h2corn gives cancelled calls the same time again to end, so it cannot be none.
        self._config = replace(
            _CONFIG,
            timeout_graceful_shutdown=max(tuning.grace_seconds, 0.1),
            h2_initial_stream_window_size=tuning.window_bytes,
        )
        self._closing = contextlib.ExitStack()
        self._listening: list[tuple[list[socket.socket], h2corn.Config, _PreparedTls]] = []
        self._serving: dict[h2corn.Server, asyncio.Task[None]] = {}
        self._secure: dict[h2corn.Server, list[socket.socket]] = {}

    def listen(self, address: Address, tls: Tls | None) -> Address:
        config, prepared = _secured(self._config, tls)
        listeners = self._closing.enter_context(address.bind_all())
        self._listening.append((listeners, config, prepared))
        if address.port is None:
            return address
        for listener in listeners:
            _probe_idle_callers(listener)
            _keep_send_queues_short(listener)
        return address._replace(port=listeners[0].getsockname()[1])

    async def start(self, routes: Iterable[Route]) -> None:
        self._app = GrpcApp(routes)
        for listeners, config, prepared in self._listening:
            server = await self._serve(listeners, config, prepared)
            if config.certfile:
                self._secure[server] = listeners

    async def renew(self, tls: Tls) -> None:
        """An h2corn server keeps its certificate, so a new one takes over the sockets, and callers connect again."""
        config, prepared = _secured(self._config, tls)
        for old, listeners in list(self._secure.items()):
            self._secure[await self._serve(listeners, config, prepared)] = listeners
            del self._secure[old]
            old.shutdown()

    async def _serve(self, listeners: list[socket.socket], config: h2corn.Config, tls: _PreparedTls) -> h2corn.Server:
        descriptors = [os.dup(listener.fileno()) for listener in listeners]
        server = h2corn.Server(self._app, replace(config, bind=tuple(f"fd://{number}" for number in descriptors)))
        self._serving[server] = asyncio.create_task(server._serve_worker_fds(descriptors, prepared_tls=tls))
        threads_before = foreign_threads()
        await server.wait_started()
        make_wait_their_turn(foreign_threads() - threads_before)
        return server

    async def stop(self) -> None:
        for server in self._serving:
            server.shutdown()
        for listeners, _, _ in self._listening:
            for listener in listeners:
                listener.close()
        await asyncio.gather(*self._serving.values(), return_exceptions=True)
        self._closing.close()


def check_tls(tls: Tls) -> None:
    _secured(_CONFIG, tls)


def _secured(config: h2corn.Config, tls: Tls | None) -> tuple[h2corn.Config, _PreparedTls]:
    if tls is None:
        return config, prepare_tls(config)
    unread = Path(os.devnull)
    config = replace(config, certfile=unread, keyfile=unread)
    if tls.client_roots:
        config = replace(config, ca_certs=unread, cert_reqs="required")
    try:
        return config, prepare_tls(config, TlsMaterial(tls.chain, tls.key, tls.client_roots))
    except (OSError, ValueError) as error:
        raise SetupError(
            "h2corn takes only certificates of X.509 version 3, and RSA keys of at least 2,048 bits: "
            f"issue a new certificate, or pass --transport grpcio ({error})"
        ) from None


def _probe_idle_callers(listener: socket.socket) -> None:
    """h2corn sends no pings, so the kernel has to find callers that vanished. Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": VANISHED_AFTER_SECONDS // 2,
        "TCP_KEEPALIVE": VANISHED_AFTER_SECONDS // 2,  # This is macOS's name for the same.
        "TCP_KEEPINTVL": VANISHED_AFTER_SECONDS // 4,
        "TCP_KEEPCNT": 2,
        "TCP_USER_TIMEOUT": VANISHED_AFTER_SECONDS * 1000,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _keep_send_queues_short(listener: socket.socket) -> None:
    """A connection's small replies and answers to pings would otherwise wait behind megabytes of a large read.

    This limits only the bytes that are not sent yet, so it does not slow a link with a long round trip.
    """
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 16 * KIB)
