"""What the pages are made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..addresses import Address
from ..engine.parts import Parts
from .timings import RpcTimings


@dataclass(frozen=True)
class Site:
    parts: Parts
    # The gRPC services by short name, such as "Jobs". Pages call them as a client would, so any replica can serve any.
    services: Mapping[str, Any]
    trouble: Callable[[], str]  # Why the server cannot serve just now, or nothing.
    timings: RpcTimings
    address: Address  # Where gRPC listens.
