"""What the server asks of a transport. `Wire`, in `call.py`, is what it asks for each call."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ...common.limits import KIB, MIB
from .addresses import Address
from .routes import Route

# Room for a large JWT beside a build tool's own headers. Past the default 8 KiB, gRPC fails calls at random.
HEADER_BYTES_MAX = 32 * KIB
# A connection whose other end gives no sign for this long is closed, so that its jobs count as unwatched.
VANISHED_AFTER_SECONDS = 120


class Tls(NamedTuple):
    """All of these are PEM. With `client_roots`, every caller has to show a certificate that one of them signed."""

    key: bytes
    chain: bytes
    client_roots: bytes | None = None


class Tuning(NamedTuple):
    grace_seconds: float = 0  # Calls that are running at the stop get this long to end.
    window_bytes: int = MIB  # A caller may send this much of a call ahead of what the server has read.


class Transport(Protocol):
    def listen(self, address: Address, tls: Tls | None) -> Address:
        """Binds the address, and returns it with any port 0 filled in. Callers wait there until the start."""

    async def start(self, routes: Iterable[Route]) -> None: ...

    async def renew(self, tls: Tls) -> None:
        """Serves new connections with `tls` wherever it serves TLS. If it raises, nothing has changed."""

    async def stop(self) -> None:
        """Refuses new calls, and cancels those that are still running after the grace."""
