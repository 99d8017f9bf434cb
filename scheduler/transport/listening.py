"""Creates a gRPC server with the options that real clients need."""

import grpc

from ...common.errors import SetupError
from ...common.limits import KIB, MESSAGE_BYTES_MAX
from .addresses import Address

# Room for a large JWT beside a build tool's own headers. Past the default 8 KiB, gRPC fails calls at random.
HEADER_BYTES_MAX = 32 * KIB
_OPTIONS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    # Otherwise two servers could share a port, each with half of the callers.
    ("grpc.so_reuseport", 0),
    # Clients may ping as often as they like.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # Finds clients that vanished, so that their jobs count as unwatched.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Thousands of bots come back at once after a restart. gRPC would cancel all but the first thousand.
    ("grpc.server.max_pending_requests", 200_000),
    ("grpc.server.max_pending_requests_hard_limit", 200_000),
    ("grpc.enable_channelz", 0),
]


def listen(
    address: Address, credentials: grpc.ServerCredentials | None, header_bytes_max: int = HEADER_BYTES_MAX
) -> tuple[grpc.aio.Server, Address]:
    """A server that is bound but not started, and its address with any port 0 filled in."""
    headers = [("grpc.max_metadata_size", header_bytes_max), ("grpc.absolute_max_metadata_size", header_bytes_max + 1)]
    server = grpc.aio.server(options=_OPTIONS + headers)
    return server, listen_also(server, address, credentials)


def listen_also(server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None) -> Address:
    if credentials and address.port is None:
        raise SetupError(
            f"with TLS, {address.flag} takes HOST:PORT: a Unix socket has no name for a certificate to hold"
        )
    address.check_free()
    try:
        port = (
            server.add_secure_port(str(address), credentials) if credentials else server.add_insecure_port(str(address))
        )
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}: choose another address with {address.flag}") from None
    return address if address.port is None else address._replace(port=port)
