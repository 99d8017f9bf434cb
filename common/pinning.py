"""Keeps the server's threads from wandering between cores, while both the server and its machine have time to spare.

Such a server sleeps between calls. The kernel wakes each thread on whichever core is idle, where its data is not in the
caches. So the event loop and the databases' writers, which take turns anyway, are pinned to the loop's core. The
transport's threads work beside the loop, and get the other cores.

New threads and processes inherit a pin. Threads lose it at the next look, but call `unpin` before starting a process.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from .thread_policy import foreign_threads, thread_ids

LOOK_EVERY_SECONDS = 0.1
# Of one core. With less there is nothing to gain. With more the writers need a core of their own, and pins cost 5%.
LOAD_MIN, LOAD_MAX = 0.05, 0.85
# If the loop waits for a core for more than this share of its running time, pins make a build 4% slower.
WAITING_MAX = 0.3
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class Usage(NamedTuple):
    """Each of these counts seconds, from a start of its own."""

    elapsed: float
    process_ran: float
    loop_ran: float
    loop_waited: float


class _Pin(NamedTuple):
    allowed: set[int]
    core: set[int]
    threads: set[int]


_pin: _Pin | None = None


def read_usage() -> Usage:
    ran, waited, *_ = _SCHEDULER_STATISTICS.read_bytes().split()
    return Usage(time.monotonic(), time.process_time(), int(ran) / 1e9, int(waited) / 1e9)


def is_calm(before: Usage, after: Usage) -> bool:
    used = Usage(*(end - start for start, end in zip(before, after, strict=True)))
    is_light = LOAD_MIN * used.elapsed < used.process_ran < LOAD_MAX * used.elapsed
    return is_light and used.loop_waited < WAITING_MAX * used.loop_ran


async def pin_while_calm(writer_names: Container[str]) -> None:
    """Runs on the main thread until it is cancelled. It returns at once where the kernel does not tell the usage."""
    try:
        before, was_calm = read_usage(), False
    except OSError:
        return
    try:
        while True:
            await asyncio.sleep(LOOK_EVERY_SECONDS)
            unpin()
            with contextlib.suppress(OSError, psutil.Error):  # The server may be out of descriptors.
                is_calm_now, before = is_calm(before, after := read_usage()), after
                # One calm look is not enough, because it may cover only the start of a burst.
                if is_calm_now and was_calm:
                    pin(writer_names)
                was_calm = is_calm_now
    finally:
        unpin()


def pin(writer_names: Container[str]) -> None:
    """It keeps within the cores that the operator allows, and leaves alone a thread that has been given others."""
    global _pin
    allowed, core = os.sched_getaffinity(0), {psutil.Process().cpu_num()}
    if core < allowed:
        writers = {thread.native_id or 0 for thread in threading.enumerate() if thread.name in writer_names}
        beside, apart = {threading.get_native_id(), *writers}, foreign_threads()
        _pin = _Pin(allowed, core, beside | apart)
        _move(beside, [allowed], core)
        _move(apart, [allowed], allowed - core)


def unpin() -> None:
    """Call this on the event loop. No thread is pinned again before the caller's next `await`."""
    global _pin
    if _pin:
        (allowed, core, moved), _pin = _pin, None
        current = os.sched_getaffinity(0)  # The operator may have given the server other cores meanwhile.
        _move(moved | thread_ids(), [core, allowed - core], allowed if current == core else current)


def _move(threads: Iterable[int], expected: list[set[int]], cores: set[int]) -> None:
    for thread in threads:
        with contextlib.suppress(OSError):  # The thread or the core has gone, or a sandbox forbids this.
            if os.sched_getaffinity(thread) in expected:
                os.sched_setaffinity(thread, cores)
