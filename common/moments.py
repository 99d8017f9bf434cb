"""Parses the points in time that people type, such as `2031-05-17T18:30` or `2h`."""

import re
import time
from datetime import UTC, datetime, tzinfo

from .errors import BadRequest
from .text import clip
from .units import parse_duration

# A bare number below this (31 years) is a duration. Any other is a count of seconds since the epoch.
_EPOCH_SECONDS_MIN = 10**9
_COMPACT_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(T|$)")


def parse_moment(text: str, *, ahead: bool = False, zone: tzinfo | None = None, is_length: bool = False) -> datetime:
    """Parses a date and time, or a duration, which counts back from now unless `ahead` is set.

    A time without an offset is taken to be in `zone`, or else in the local zone.
    `18:30:00` looks like a time of day, so it is a duration only with `is_length`.
    """
    text = text.strip()
    try:
        if "-" in text or _COMPACT_DATE.match(text):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
        if text.replace(".", "", 1).isdecimal() and float(text) >= _EPOCH_SECONDS_MIN:
            return datetime.fromtimestamp(float(text), UTC)
        if ":" in text and not is_length:
            raise ValueError(text)
        seconds = 0.0 if text == "now" else parse_duration(text)
        return datetime.fromtimestamp(time.time() + (seconds if ahead else -seconds), UTC)
    except (BadRequest, ValueError, OverflowError, OSError):
        example = "2h, meaning that long " + ("from now" if ahead else "ago")
        raise BadRequest(f"'{clip(text)}' is not a time: write 2031-05-17, 2031-05-17T18:30 or {example}") from None
