"""Hides the values of properties that carry passwords, wherever they would be shown or stored."""

import re
from functools import lru_cache

from .vocabulary import RESOURCE_PREFIX, SECRET

MASK = "***"

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SENSITIVE = re.compile(
    r"password|passwd|passphrase|\b(secret|token|credentials?|(api|access|private) ?key|env overrides)\b"
)


@lru_cache(maxsize=4096)
def is_sensitive(key: str) -> bool:
    """Our own key `secret` is not, because its value is only the name of a secret."""
    if key == SECRET or key.startswith(RESOURCE_PREFIX):
        return False
    return bool(_SENSITIVE.search(" ".join(_WORDS.findall(key)).lower()))


def masked(key: str, value: str) -> str:
    return MASK if value not in ("", "*") and is_sensitive(key) else value
