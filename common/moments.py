"""Points in time, as people type them."""

import re
import time
from datetime import UTC, datetime, tzinfo

from .errors import BadRequest
from .text import clip
from .units import parse_duration

# A bare number is a duration below this (31 years), and from here on seconds since the epoch.
_EPOCH_SECONDS_MIN = 10**9
_COMPACT_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(T|$)")


def parse_moment(text: str, *, ahead: bool = False, zone: tzinfo | None = None) -> datetime:
    """A date and time, in `zone` (else local) unless it has an offset, or a duration before or `ahead` of now."""
    text = text.strip()
    try:
        if "-" in text or _COMPACT_DATE.match(text):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
        if text.replace(".", "", 1).isdecimal() and float(text) >= _EPOCH_SECONDS_MIN:
            return datetime.fromtimestamp(float(text), UTC)
        seconds = 0.0 if text == "now" else parse_duration(text)
        return datetime.fromtimestamp(time.time() + (seconds if ahead else -seconds), UTC)
    except (BadRequest, ValueError, OverflowError, OSError):
        example = "2h, meaning that long " + ("from now" if ahead else "ago")
        raise BadRequest(f"'{clip(text)}' is not a time: write 2031-05-17, 2031-05-17T18:30 or {example}") from None
