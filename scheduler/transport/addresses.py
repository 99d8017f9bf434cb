"""Parses and binds the addresses that a server listens on."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...common.errors import SetupError
from ...common.text import clip


class Address(NamedTuple):
    """A host and a port, or a Unix socket's path and no port."""

    host: str
    port: int | None
    flag: str  # The flag that gave it, for error messages.

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def resolve(self) -> list[tuple[socket.AddressFamily, str]]:
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise SetupError(f"{self.flag}: there is no host '{clip(self.host)}'") from None
        return [(family, str(address[0])) for family, _, _, _, address in found]

    @property
    def is_local(self) -> bool:
        """Whether only this machine can connect to it."""
        return self.port is None or all(ipaddress.ip_address(ip).is_loopback for _, ip in self.resolve())

    def bind(self) -> socket.socket:
        if self.port is None:
            raise SetupError(f"{self.flag} takes HOST:PORT")
        family, ip = self.resolve()[0]
        with self._explaining():
            return socket.create_server((ip, self.port), family=family, backlog=1024)

    @contextlib.contextmanager
    def bind_all(self) -> Iterator[list[socket.socket]]:
        """Listens as grpcio does: on each address that the host has, and for a wildcard on both IPv4 and IPv6."""
        self.check_free()
        with contextlib.ExitStack() as stack:
            with self._explaining():
                listeners = [stack.enter_context(listener) for listener in self._listeners()]
            if self.port is None:
                stack.callback(Path(self.host).unlink, missing_ok=True)
            yield listeners

    def _listeners(self) -> Iterator[socket.socket]:
        backlog = socket.SOMAXCONN
        if (port := self.port) is None:
            if Path(self.host).is_socket():
                Path(self.host).unlink()
            yield socket.create_server(self.host, family=socket.AF_UNIX, backlog=backlog)  # type: ignore[arg-type,unused-ignore]
        elif self.is_wildcard and socket.has_dualstack_ipv6():
            yield socket.create_server(("::", port), family=socket.AF_INET6, backlog=backlog, dualstack_ipv6=True)
        else:
            (family, ip), *others = dict.fromkeys(self.resolve())
            yield (first := socket.create_server((ip, port), family=family, backlog=backlog))
            for family, ip in others:
                with contextlib.suppress(OSError):  # `localhost` names ::1 also where IPv6 is off.
                    yield socket.create_server((ip, first.getsockname()[1]), family=family, backlog=backlog)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(
                    f"{self} is in use: stop what listens there, or choose another with {self.flag}"
                ) from None
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise SetupError(f"cannot listen on {self}: {cause}; choose another address with {self.flag}") from None

    def check_allows_tls(self) -> None:
        if self.port is None:
            raise SetupError(
                f"with TLS, {self.flag} takes HOST:PORT: a Unix socket has no name for a certificate to hold"
            )

    def check_free(self) -> None:
        """gRPC would say only that binding failed, and would take over another server's Unix socket."""
        if self.port is not None:
            return self.bind().close()
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(self.host) == 0:
                raise SetupError(f"{self} is in use: stop what listens there, or choose another with {self.flag}")
        return None


def parse_listen(text: str, flag: str) -> Address:
    if text.startswith("unix:") and (path := text.removeprefix("unix:").removeprefix("//")):
        return Address(path, None, flag)
    host, _, port = text.removeprefix("grpc://").removeprefix("http://").rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise SetupError(f"{flag}: '{clip(text)}' is not an address: write HOST:PORT, such as 127.0.0.1:50051")
    return Address(host.removeprefix("[").removesuffix("]"), int(port), flag)
