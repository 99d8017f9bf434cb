"""Keeps the threads that serve the event loop from interrupting it."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable


def make_wait_their_turn(native_ids: Iterable[int]) -> None:
    """These threads will not take a busy core from others when they are woken. Whatever they start inherits that.

    h2corn's would otherwise interrupt the event loop for each part of a reply, at 8% more CPU time for a cache hit.
    grpcio's would do so for each step of a call, which slows scheduling by 5%.
    A database's would do so for each commit, only to find that the loop holds the interpreter lock.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        for native_id in native_ids:
            with contextlib.suppress(OSError):  # A sandbox may forbid it.
                os.sched_setscheduler(native_id, os.SCHED_BATCH, os.sched_param(0))


def thread_ids() -> set[int]:
    """Only Linux lists them."""
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


def foreign_threads() -> set[int]:
    """Returns the ids of the threads that Python did not start."""
    return thread_ids().difference(thread.native_id for thread in threading.enumerate())
