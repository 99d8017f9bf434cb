"""Chooses the transport that `--transport` asks for."""

import logging
from importlib.util import find_spec

from ...common.errors import SetupError
from .interface import Tls, Transport, Tuning

log = logging.getLogger(__name__)


def resolve_transport(wanted: str, tls: Tls | None, *, on_unix_socket: bool = False) -> str:
    """`auto` keeps grpcio in the set-ups where h2corn would refuse ordinary callers."""
    is_installed = find_spec("h2corn") is not None
    if wanted == "h2corn" and not is_installed:
        raise SetupError("--transport h2corn needs an extra: run pip install '.[fast]' in Matchyard's source")
    if wanted != "auto":
        return wanted
    if not is_installed:
        return "grpcio"
    if on_unix_socket:
        return "grpcio"  # Some callers send the socket's path as `:authority`, which h2corn refuses.
    if tls and tls.client_roots:
        log.info("keeping grpcio, since h2corn refuses client certificates of X.509 version 1: see --transport")
        return "grpcio"
    if tls:
        from .h2corn_server import check_tls

        try:
            check_tls(tls)
        except SetupError as error:
            log.info("keeping grpcio, since %s", error)
            return "grpcio"
    return "h2corn"


def new_transport(name: str, tuning: Tuning) -> Transport:
    if name == "h2corn":
        from .h2corn_server import H2cornTransport

        return H2cornTransport(tuning)
    from .grpcio_server import GrpcioTransport

    return GrpcioTransport(tuning)
