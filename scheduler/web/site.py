"""Holds everything that the HTTP side needs from the rest of the server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine import Resources
from ..transport.addresses import Address
from .timings import RpcTimings

if TYPE_CHECKING:
    from ..access.authenticator import Authenticator


@dataclass(frozen=True)
class Site:
    resources: Resources
    # The keys are short names, such as "Jobs". Pages call the services as a client would, so they work on any replica.
    services: Mapping[str, Any]
    trouble: Callable[[], str]  # It returns why the server cannot serve just now, or "" if it can.
    timings: RpcTimings
    address: Address  # The gRPC server listens here.
    authenticator: "Authenticator | None" = None  # It is None while authentication is off.
    tls: bool = False
    http_host: str = ""  # This is the host that --http names.
    data_dir: Path | None = None  # The tokens are kept here. It is None if they are in --store.
