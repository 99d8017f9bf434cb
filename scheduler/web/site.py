"""What the pages are made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.state.resources import Resources
from ..transport.addresses import Address
from .timings import RpcTimings

if TYPE_CHECKING:
    from ..access.authenticator import Authenticator


@dataclass(frozen=True)
class Site:
    resources: Resources
    # The gRPC services by short name, such as "Jobs". Pages call them as a client would, so any replica can serve any.
    services: Mapping[str, Any]
    trouble: Callable[[], str]  # Why the server cannot serve just now, or nothing.
    timings: RpcTimings
    address: Address  # Where gRPC listens.
    gate: "Authenticator | None" = None  # None while authentication is off.
    tls: tuple[Path, Path] | None = None  # The certificate and its key.
    http_host: str = ""  # The host named by --http.
