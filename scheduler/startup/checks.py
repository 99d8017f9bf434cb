"""Finds what is wrong with a server's settings, without opening a port, the data folder or a database."""

from typing import NamedTuple

from ...common.errors import SetupError
from ..transport.addresses import Address, parse_listen
from ..transport.selection import resolve_transport
from .reloading import Files, read_files
from .settings import Settings


class Checked(NamedTuple):
    files: Files
    address: Address
    http: Address | None
    transport: str


def check_settings(settings: Settings) -> Checked:
    files = read_files(settings)
    address = parse_listen(settings.listen, "--listen")
    http = None if settings.http == "off" else parse_listen(settings.http, "--http")
    if settings.store and settings.peer_listen:
        parse_listen(settings.peer_listen, "--peer-listen").check_allows_tls()
    if files.tls:
        address.check_allows_tls()
    transport = resolve_transport(settings.transport, files.tls, on_unix_socket=address.port is None)
    if files.tls and settings.transport == "h2corn":
        from ..transport.h2corn_server import check_tls

        check_tls(files.tls)
    _check_exposure(settings, [address, *filter(None, [http])])
    return Checked(files, address, http, transport)


def _check_exposure(settings: Settings, addresses: list[Address]) -> None:
    if settings.insecure or (settings.auth and settings.tls_cert):
        return
    for address in addresses:
        if address.is_local:
            continue
        if settings.auth:
            risk, cure = f"tokens sent to {address} could be read on the way", "--tls-cert and --tls-key"
        else:
            risk = f"anyone who can reach {address} could run commands on your bots"
            cure = "--auth" if settings.tls_cert else "--auth, --tls-cert and --tls-key"
        raise SetupError(f"{risk}: listen on 127.0.0.1, or add {cure}, or pass --insecure if you trust the network")
