"""A caller gives a length of time as a number of seconds, or as a `timedelta`."""

import math
import time
from datetime import datetime, timedelta
from typing import TypeAlias

from ..common.errors import BadRequest
from ..common.units import DURATION_MAX_SECONDS

Duration: TypeAlias = float | timedelta


def to_seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def to_timestamp(moment: datetime | timedelta, *, ahead: bool = False) -> float:
    """A `timedelta` counts back from now, unless `ahead` is set. A number might count from now or from 1970."""
    if isinstance(moment, timedelta):
        return time.time() + moment.total_seconds() * (1 if ahead else -1)
    if not isinstance(moment, datetime):
        raise BadRequest(f"a time is a datetime or a timedelta, not {type(moment).__name__}")
    return moment.timestamp()


def deadline_after(timeout: Duration | None) -> float | None:
    """Returns a deadline on the monotonic clock. One centuries away becomes None, as grpc would take it for past."""
    seconds = math.inf if timeout is None else to_seconds(timeout)
    if math.isnan(seconds):
        raise BadRequest("a timeout is a number of seconds, not NaN")
    return None if seconds > DURATION_MAX_SECONDS else time.monotonic() + seconds
