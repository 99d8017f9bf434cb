"""Keeps the server's threads from wandering between cores, while both the server and its machine have time to spare.

Such a server sleeps between calls. The kernel wakes each thread on whichever core is idle, where its data is not in the
caches. So the event loop and the databases' writers, which take turns anyway, are kept on the loop's core. The
transport's threads work beside the loop, and get the other cores.

New threads and processes inherit their parent's cores. The next look frees the threads, but nothing frees a process.
So call `release_cores` before starting one.
"""

import asyncio
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

from .thread_policy import foreign_threads, thread_ids

LOOK_EVERY_SECONDS = 0.1
# Of one core. With less there is nothing to gain. With more, the writers need a core of their own.
LOAD_MIN, LOAD_MAX = 0.05, 0.85
# If the loop waits for a core for more than this share of its running time, assigned cores slow a build by 4%.
WAITING_MAX = 0.3
# Between sleeps, the loop runs for about 0.15 ms on single actions. On batches of blobs it runs for over 1 ms, which
# refills the caches anyway.
TURN_SECONDS_MAX = 0.0005
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class Usage(NamedTuple):
    """Each of these counts from a start of its own, and all but the last count seconds."""

    elapsed: float
    process_ran: float
    loop_ran: float
    loop_waited: float
    loop_turns: float


# The sets of cores that threads may have from us. The full set counts too, because it would not grow with a cpuset.
_assigned: list[set[int]] = []


def read_usage() -> Usage:
    ran, waited, turns = _SCHEDULER_STATISTICS.read_bytes().split()
    return Usage(time.monotonic(), time.process_time(), int(ran) / 1e9, int(waited) / 1e9, int(turns))


def is_calm(before: Usage, after: Usage) -> bool:
    used = Usage(*(end - start for start, end in zip(before, after, strict=True)))
    is_light = LOAD_MIN * used.elapsed < used.process_ran < LOAD_MAX * used.elapsed
    has_short_turns = used.loop_ran < TURN_SECONDS_MAX * used.loop_turns
    return is_light and has_short_turns and used.loop_waited < WAITING_MAX * used.loop_ran


async def assign_cores_while_calm(writer_names: Container[str]) -> None:
    """Runs on the main thread until it is cancelled. It does nothing where the kernel does not tell the usage."""
    before, was_calm = None, False
    try:
        while True:
            release_cores()
            # The server may also be out of descriptors or threads.
            with contextlib.suppress(OSError, RuntimeError):
                after = read_usage()
                is_calm_now, before = before is not None and is_calm(before, after), after
                # One calm look is not enough, because it may cover only the start of a burst.
                if is_calm_now and was_calm:
                    assign_cores(writer_names)
                was_calm = is_calm_now
            await asyncio.sleep(LOOK_EVERY_SECONDS)
    finally:
        release_cores()


def assign_cores(writer_names: Container[str]) -> None:
    """It leaves alone a thread to which the operator has given cores of its own."""
    allowed, core = _allowed_cores(), {ctypes.CDLL(None).sched_getcpu()}
    if core < allowed and os.sched_getaffinity(0) == allowed:
        _assigned.extend(cores for cores in (allowed, core, allowed - core) if cores not in _assigned)
        writers = [thread.native_id or 0 for thread in threading.enumerate() if thread.name in writer_names]
        _move([0, *writers], [allowed], core)
        _move(foreign_threads(), [allowed], allowed - core)


def release_cores() -> None:
    """Call this on the event loop. No cores are assigned again before the caller's next `await`."""
    if _assigned and _assigned != [allowed := _allowed_cores()]:
        listed = thread_ids()  # This finds nothing while the server is out of descriptors.
        threads = listed or {thread.native_id or 0 for thread in threading.enumerate()}
        _move(threads, _assigned + [cores & allowed for cores in _assigned], allowed)
        if listed:
            _assigned[:] = [allowed]


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(_witness().native_id or 0)


@functools.cache
def _witness() -> threading.Thread:
    """This thread is never assigned cores, so it shows what `taskset -a` and the server's cpuset allow just now."""
    thread = threading.Thread(target=threading.Event().wait, name="affinity-witness", daemon=True)
    thread.start()
    return thread


def _move(threads: Iterable[int], expected: list[set[int]], cores: set[int]) -> None:
    for thread in threads:
        with contextlib.suppress(OSError):  # The thread or the core has gone, or a sandbox forbids this.
            if thread != _witness().native_id and os.sched_getaffinity(thread) in expected:
                os.sched_setaffinity(thread, cores)
