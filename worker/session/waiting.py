"""Waits out the troubles of the moment that hold a lease up, and tells the server what the lease waits for."""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

from ...common.errors import Code, MatchyardError, MessageTooLarge, Unavailable
from .held_lease import HeldLease

log = logging.getLogger(__name__)
T = TypeVar("T")

PAUSE_SECONDS_MIN, PAUSE_SECONDS_MAX = 0.2, 2.0
# A server that shuts down cancels the calls that it has open.
_PASSING_CODES = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.RESOURCE_EXHAUSTED, Code.ABORTED)


def server_trouble(error: Exception) -> str:
    """Returns the error's words if the blob store may do better later, or else nothing."""
    is_passing = isinstance(error, MatchyardError) and error.code in _PASSING_CODES
    return str(error) if is_passing and not isinstance(error, MessageTooLarge) else ""


def wait_out(
    lease: HeldLease,
    attempt: Callable[[], T],
    standing: str,
    trouble_of: Callable[[Exception], str] = server_trouble,
    seconds_max: float = math.inf,
) -> T:
    """Repeats `attempt` while it fails with a trouble, until the lease is stopped or the time is up.

    Meanwhile, `job why` shows `standing` and the trouble.
    """
    give_up_at, pause = None, PAUSE_SECONDS_MIN
    try:
        while True:
            try:
                return attempt()
            except Exception as error:
                if not (trouble := trouble_of(error)):
                    raise
            if give_up_at is None:
                log.info("%s: %s", standing, trouble, extra=lease.log_fields)
                give_up_at = time.monotonic() + seconds_max
            elif time.monotonic() > give_up_at:
                raise Unavailable(trouble)
            lease.set_holdup(f"{standing}: {trouble}")
            lease.stopping.wait(pause)
            lease.check()
            pause = min(2 * pause, PAUSE_SECONDS_MAX)
    finally:
        if give_up_at:
            lease.set_holdup("")
