"""Runs the HTTP server on the gRPC server's event loop."""

import asyncio
import importlib
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn

from ...common.limits import KIB
from .samples import Samples
from .site import Site

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

CONNECTIONS_MAX = 1000
# This leaves room for the largest token, as a header or in cookies, beside the cookies of other sites on the host.
HEADER_BYTES_MAX = 64 * KIB


class WebCertificate:
    """Each new connection gets the `context` of that moment. It is None without TLS."""

    def __init__(self, context: ssl.SSLContext | None) -> None:
        self.context = context
        if context:
            context.sni_callback = lambda connection, *_: setattr(connection, "context", self.context)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals alone, because the server's process has handlers of its own."""
        yield


class _LazyApp:
    """Imports the pages at the first request, so that they add nothing to the server's start."""

    def __init__(self, site: Site, samples: Samples) -> None:
        self._site, self._samples = site, samples
        self._app: ASGIApp | None = None

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        if self._app is None:
            module = await asyncio.to_thread(importlib.import_module, ".app", __package__)
            self._app = self._app or module.App(self._site, self._samples)
        await self._app(scope, receive, send)


@asynccontextmanager
async def open_web(listener: socket.socket, site: Site, certificate: WebCertificate) -> AsyncIterator[None]:
    samples = Samples()
    config = uvicorn.Config(
        _LazyApp(site, samples),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=CONNECTIONS_MAX,
        h11_max_incomplete_event_size=HEADER_BYTES_MAX,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = certificate.context
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    sampling = asyncio.create_task(samples.keep_sampling(site))
    try:
        yield
    finally:
        server.should_exit = True
        sampling.cancel()
        await serving
        with suppress(asyncio.CancelledError):
            await sampling
