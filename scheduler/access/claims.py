"""Finds claims in a JWT, and checks them against the `required-claims` of the JWT's issuer."""

import json
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ...common.errors import Unauthenticated
from ...common.text import clip

ABSENT = object()
# OAuth writes these as one text of several words. In any other claim a space belongs to the value: "Build Admins".
_SPACE_SEPARATED = ("scope", "scp")


def find(claims: Any, name: str) -> Any:
    """Returns the claim with exactly this name, or else the nested claim that its dots lead to, or else `ABSENT`."""
    if not isinstance(claims, Mapping):
        return ABSENT
    if name in claims:
        return claims[name]
    # A step of the path may have dots of its own, as `kubernetes.io` has, so the longest is tried first.
    for dot in reversed(list(re.finditer(r"\.", name))):
        if (found := find(claims.get(name[: dot.start()]), name[dot.end() :])) is not ABSENT:
            return found
    return ABSENT


def _values(claims: Mapping[str, Any], name: str) -> list[Any] | None:
    if (found := find(claims, name)) is ABSENT:
        return None
    if isinstance(found, str) and name in _SPACE_SEPARATED:
        return [word for word in found.split(" ") if word]
    return found if isinstance(found, list) else [found]


def texts(claims: Mapping[str, Any], name: str) -> list[str] | None:
    values = _values(claims, name)
    if not all(isinstance(value, str) for value in values or ()):
        raise Unauthenticated(f"the JWT's claim '{clip(name)}' has to be text, or a list of texts")
    return values


def as_text(value: str | int | bool) -> str:
    """Returns a value as text for comparing, because issuers disagree on whether an id or a flag stands in quotes."""
    return value if isinstance(value, str) else json.dumps(value)


def check_required_claim(claims: Mapping[str, Any], name: str, patterns: Sequence[str]) -> None:
    """One of the claim's values has to match one of the patterns, in which only `*` is special."""
    if (values := _values(claims, name)) is None:
        raise Unauthenticated(f"the JWT lacks the claim '{clip(name)}', which the server requires")
    offered = [as_text(value) for value in values if isinstance(value, str | int)]
    escaped = [re.sub(r"[?\[]", r"[\g<0>]", pattern) for pattern in patterns]
    if not any(fnmatchcase(value, pattern) for value in offered for pattern in escaped):
        raise Unauthenticated(
            f"the JWT's claim '{clip(name)}' is not one that the server lets in: see `required-claims` in its "
            "configuration"
        )
