"""Decides which origins the server may contact. It makes no connection and looks nothing up."""

import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...common.errors import BadRequest, Denied
from ...common.needs.image_names import is_public_address
from ...common.text import clip

_RULE = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9*_.-]+))(?::([0-9]{1,5}|\*))?")
# With any other character, a proxy might see the name end sooner than a pattern does.
_HOST = re.compile(r"[\w.-]+|[0-9A-Fa-f:.]+")


def _plain(host: str) -> str:
    """One spelling for each host."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.lower().removesuffix(".")


class OriginRule(NamedTuple):
    host: str  # It may have `*` in it.
    port: int | None  # None for any.

    def covers(self, host: str, port: int) -> bool:
        return self.port in (None, port) and fnmatchcase(_plain(host), self.host)


def parse_rule(text: str) -> OriginRule:
    match = _RULE.fullmatch(text.strip().lower())
    port = int(match[3]) if match and (match[3] or "").isdigit() else None
    if not match or (port is not None and not 0 < port < 65536):
        raise BadRequest(f"'{clip(text)}' is not a host: write github.com, '*.example.com', 10.0.0.5:8080 or '*'")
    return OriginRule(_plain(match[1] or match[2]), port)


def _flag(host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host else host
    return f"--fetch-from {clip(host, 300)}{'' if port in (80, 443) else f':{port}'}"


class Origins:
    def __init__(self, rules: Sequence[OriginRule]) -> None:
        self._rules = rules

    def allows(self, host: str, port: int) -> bool:
        return bool(_HOST.fullmatch(host)) and any(rule.covers(host, port) for rule in self._rules)

    def _names(self, host: str, port: int) -> bool:
        return any("*" not in rule.host and rule.covers(host, port) for rule in self._rules)

    def check_host(self, host: str, port: int) -> None:
        if not _HOST.fullmatch(host):
            raise Denied("its host is neither a name nor an address")
        if not self.allows(host, port):
            raise Denied(f"the server may not download from there: start it with {_flag(host, port)}")

    def check_address(self, host: str, port: int, address: str) -> None:
        """`address` is one of the host's. A link-local one leads to a cloud's credentials, so no name stands for it."""
        if is_public_address(address) or self._names(address, port):
            return
        parsed = ipaddress.ip_address(address)
        if (getattr(parsed, "ipv4_mapped", None) or parsed).is_link_local:
            raise Denied(f"it has a link-local address, which has to be named outright: {_flag(address, port)}")
        if not self._names(host, port):
            raise Denied(
                f"it has a private address, which no pattern covers: start the server with {_flag(host, port)}"
            )
