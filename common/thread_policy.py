"""Keeps the threads that serve the event loop from interrupting it."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def threads_that_wait_their_turn() -> Iterator[None]:
    """A thread that starts within this block does not take a busy core from others when it is woken.

    h2corn's would otherwise interrupt the event loop for each part of a reply, at 8% more CPU time for a cache hit.
    A database's would do so for each commit, only to find that the loop holds the interpreter lock.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return

    def set_policy(policy: int) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, policy, os.sched_param(0))

    set_policy(os.SCHED_BATCH)
    try:
        yield
    finally:
        set_policy(os.SCHED_OTHER)
