"""Forwards calls from one replica to another.

Each replica makes its own certificate and secret, and the others read them from the database. The link is therefore
encrypted and authenticated without any configuration, and can be trusted to say who the original caller was.
"""

import asyncio
import hmac
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ...common.errors import Code, Unauthenticated, Unavailable, error_for
from ...common.limits import KIB, MESSAGE_BYTES_MAX, MIB
from ...protos import dialect
from ...protos.methods import Method
from ..identity import Identity, Role
from ..transport.call import Call, Guard
from ..transport.interface import Tls
from .election import ReplicaContact

# An identity travels with all of its instances' names, in JSON.
PEER_HEADER_BYTES_MAX = MIB

_SERVER_NAME = "replica.matchyard.invalid"
_SECRET_HEADER = "matchyard-replica"
_IDENTITY_HEADER = "matchyard-identity-bin"
_PASSED_HEADERS = (
    dialect.REQUEST_METADATA_HEADER,
    dialect.DETACHED_HEADER,
    dialect.REQUEST_ID_HEADER,
    dialect.FIRST_TRY_HEADER,
)
_OPTIONS = [
    ("grpc.ssl_target_name_override", _SERVER_NAME),
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    # Otherwise each stream whose caller has stalled would buffer 4 MiB or more here.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 * KIB),
]


def new_credentials() -> Tls:
    """Returns a new key and its certificate. Peers trust it for being in the database, so it never expires."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _SERVER_NAME)])
    start, end = datetime(2000, 1, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), start, end)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(_SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Tls(private, certificate)


def peer_guard(secret: str) -> Guard:
    """Admits only replicas, and accepts the caller's identity from them, because they have already checked it."""

    async def guard(method: Method, call: Call) -> None:
        if not hmac.compare_digest((call.header(_SECRET_HEADER) or "").encode(), secret.encode()):
            raise Unauthenticated("this port is for replicas only")
        if sent := call.header(_IDENTITY_HEADER):
            name, role, instances = json.loads(sent)
            call.identity = Identity(name, Role(role), None if instances is None else frozenset(instances))

    return guard


class Peer:
    """A connection to the replica that schedules, over which another replica forwards its calls."""

    def __init__(self, contact: ReplicaContact) -> None:
        self._secret = contact.secret
        self._channel = grpc.aio.secure_channel(
            contact.address, grpc.ssl_channel_credentials(contact.certificate), _OPTIONS
        )

    def is_connected(self) -> bool:
        """Says whether the connection is up, and starts to connect if it is not."""
        return self._channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY

    async def close(self) -> None:
        """Ends the calls under way with `Unavailable`."""
        await self._channel.close(None)

    async def unary(self, method: Method, request: Any, call: Call) -> Any:
        with _translating():
            forwarded = self._start(self._channel.unary_unary, method, request, call)
            reply = await forwarded
            if trailers := tuple(await forwarded.trailing_metadata()):
                call.set_trailers(trailers)
            return reply

    async def stream(self, method: Method, request: Any, call: Call) -> AsyncGenerator[Any]:
        with _translating():
            forwarded = self._start(self._channel.unary_stream, method, request, call)
        try:
            while True:
                with _translating():
                    reply = await forwarded.read()
                if reply is grpc.aio.EOF:  # type: ignore[attr-defined,unused-ignore]
                    return
                yield reply
        finally:
            forwarded.cancel()

    def _start(self, kind: Any, method: Method, request: Any, call: Call) -> Any:
        headers = [(_SECRET_HEADER, self._secret), (dialect.USER_HEADER, call.user.encode())]
        headers += [(name, value) for name in _PASSED_HEADERS if (value := call.header(name))]
        if identity := call.identity:
            instances = None if identity.instances is None else sorted(identity.instances)
            headers.append((_IDENTITY_HEADER, json.dumps([identity.name, identity.role, instances]).encode()))
        send = kind(method.path, method.request.SerializeToString, method.response.FromString)
        return send(request, metadata=headers, timeout=call.seconds_left)


@contextmanager
def _translating() -> Iterator[None]:
    gone = "the replica that schedules cannot be reached: try again"
    try:
        yield
    except grpc.aio.AioRpcError as error:
        code = error.code().value[0]
        if code in (Code.CANCELLED, Code.UNAUTHENTICATED):
            raise Unavailable(gone) from None
        raise error_for(code, error.details() or gone) from None
    except grpc.aio.UsageError:
        raise Unavailable(gone) from None
    except asyncio.CancelledError:
        # This is also how grpc reports that the channel was closed under a call.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Unavailable(gone) from None
