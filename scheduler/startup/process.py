"""Runs a server as a process, with its event loop, its signals and, for `matchyard up`, its one bot."""

import asyncio
import contextlib
import resource
import signal
import sys
from collections.abc import Awaitable, Callable

import uvloop

from ...common.allocator import keep_freed_buffers
from ...common.cpu_affinity import assign_cores_while_calm
from ...common.garbage import keep_passes_short
from ...common.hangup import hangup_handler
from ...common.tasks import background
from .server import Running, open_server
from .settings import Settings

# Runs beside a server until it is cancelled. The server stops if it ends first.
Companion = Callable[[Running], Awaitable[None]]
WRITER_THREADS = ("store-writer", "blob-writer")


def serve(settings: Settings, companion: Companion | None = None) -> None:
    """Serves until SIGTERM or SIGINT, and reloads on SIGHUP."""
    # Each bot and client is a descriptor, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if hard == resource.RLIM_INFINITY else hard, hard))
    keep_passes_short()
    # While a database thread computes, the event loop waits this long for the GIL after each of its system calls.
    sys.setswitchinterval(0.001)
    keep_freed_buffers()
    uvloop.run(_serve(settings, companion))


async def _keep_reloading(running: Running, hangup: asyncio.Event) -> None:
    while await hangup.wait():
        hangup.clear()
        await running.reload()


async def _serve(settings: Settings, companion: Companion | None) -> None:
    stop, hangup = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup_handler(hangup.set))
    async with (
        open_server(settings, with_local_bot=companion is not None) as running,
        background(assign_cores_while_calm(WRITER_THREADS)) if settings.cpu_affinity else contextlib.nullcontext(),
    ):
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        ours = [asyncio.ensure_future(work) for work in [stop.wait(), *([companion(running)] if companion else [])]]
        ours.append(asyncio.ensure_future(_keep_reloading(running, hangup)))
        done, _ = await asyncio.wait([running.task, *ours], return_when=asyncio.FIRST_COMPLETED)
        for task in ours:
            task.cancel()
        await asyncio.wait(ours)
        for ended in done:
            ended.result()
