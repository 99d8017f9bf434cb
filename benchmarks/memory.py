"""The server's peak memory under clients that ask too much or stop reading, and what that costs a small call."""

import asyncio
import tempfile
import threading
import time

from benchmarks.rows import Bound, interleaved
from tests.harness import Farm
from tests.server import floods
from tests.server.wire import Wire

PEAK_MIB_MAX = 600


def measure(title):
    """Each flood gets a new server, since the kernel's peak never falls."""
    with tempfile.TemporaryDirectory() as folder:
        farm, has_ended, delays = Farm(folder), threading.Event(), []

        def probe():
            with Wire(farm.address) as wire:
                while not has_ended.wait(0.01):
                    started = time.perf_counter()
                    wire.GetCapabilities()
                    delays.append(time.perf_counter() - started)

        prober = threading.Thread(target=probe)
        try:
            server = farm.start_server(http=True)
            prober.start()
            try:
                asyncio.run(floods.run(title, server))
            finally:
                has_ended.set()
                prober.join()
            return {"peak MiB": floods.peak_mib(server), "slowest ms": 1000 * max(delays)}
        finally:
            farm.close()


def rows(options):
    values = interleaved(options.rounds, {title: lambda title=title: measure(title) for title in floods.FLOODS})
    return [
        *(Bound(f"{title}: peak MiB", values[title, "peak MiB"], PEAK_MIB_MAX) for title in floods.FLOODS),
        *(Bound(f"{title}: slowest small call, ms", values[title, "slowest ms"]) for title in floods.FLOODS),
    ]
