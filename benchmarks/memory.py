"""The server's peak memory under clients that ask too much or stop reading, and what that costs a small call."""

import asyncio
import contextlib
import multiprocessing
import tempfile
import time

from benchmarks.rows import Bound, interleaved
from tests.harness import Farm
from tests.server import floods
from tests.server.wire import Wire

PEAK_MIB_MAX = 600


def _probe(address, has_started, has_ended, slowest):
    """Runs in a process of its own, so that the flood's client does not delay it."""
    with Wire(address) as wire:
        wire.GetCapabilities()
        has_started.set()
        while not has_ended.wait(0.01):
            started = time.perf_counter()
            wire.GetCapabilities()
            slowest.value = max(slowest.value, time.perf_counter() - started)


def measure(title):
    """Each flood gets a new server, since the kernel's peak never falls."""
    context = multiprocessing.get_context("spawn")
    has_started, has_ended, slowest = context.Event(), context.Event(), context.Value("d")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Farm(folder)) as farm:
        server = farm.start_server(http=True)
        prober = context.Process(target=_probe, args=(farm.address, has_started, has_ended, slowest))
        prober.start()
        try:
            assert has_started.wait(60)
            asyncio.run(floods.run(floods.FLOODS[title], server))
        finally:
            has_ended.set()
            prober.join()
        return {"peak MiB": floods.peak_mib(server), "slowest ms": 1000 * slowest.value}


def rows(options):
    values = interleaved(options.rounds, {title: lambda title=title: measure(title) for title in floods.FLOODS})
    return [
        *(Bound(f"{title}: peak MiB", values[title, "peak MiB"], PEAK_MIB_MAX) for title in floods.FLOODS),
        *(Bound(f"{title}: slowest small call, ms", values[title, "slowest ms"]) for title in floods.FLOODS),
    ]
