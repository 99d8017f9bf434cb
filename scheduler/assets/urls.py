"""Reads the parts of a URL that decide whether it may be downloaded, and words it for messages."""

from typing import NamedTuple
from urllib.parse import urlsplit

from ...common.text import clip

_PORTS = {"http": 80, "https": 443}


class Url(NamedTuple):
    host: str
    port: int
    has_login: bool
    without_login: str
    shown: str  # Without its user, password and query, any of which may be a credential.


def parse_url(text: str) -> Url | None:
    """Returns None for anything but a well-formed http or https URL."""
    try:
        parts = urlsplit(text)
        if parts.scheme not in _PORTS or not parts.hostname or not text.isprintable():
            return None
        place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        port = parts.port or _PORTS[parts.scheme]
        return Url(parts.hostname, port, "@" in parts.netloc, f"{place}?{parts.query}", clip(place, 200))
    except ValueError:
        return None
