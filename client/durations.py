"""A caller gives a length of time as a number of seconds, or as a `timedelta`."""

from datetime import timedelta
from typing import TypeAlias

Duration: TypeAlias = float | timedelta


def to_seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
