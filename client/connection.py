"""Connects to a server: parses its address, loads credentials, and retries calls during an outage."""

import codecs
import getpass
import math
import os
import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from ..common.errors import SetupError, TimedOut, Unavailable
from ..common.files import read_limited
from ..common.limits import MESSAGE_BYTES_MAX, MIB, TOKEN_CHARS_MAX
from ..common.text import checked_text, clip
from ..protos import dialect
from ..protos.methods import methods_of
from .grpc_errors import Unreachable as Unreachable
from .grpc_errors import translate
from .receiver import Receiver
from .threads import shielded

DEFAULT_ADDRESS = "127.0.0.1:50051"
CALL_TIMEOUT_SECONDS = 120.0
TOKEN_READ_EVERY_SECONDS = 1.0
CHECK_EVERY_SECONDS = 0.1
FILE_BYTES_MAX = 4 * MIB
T = TypeVar("T")
Headers: TypeAlias = tuple[tuple[str, str | bytes], ...]

_SCHEMES = {"grpc": (False, 50051), "http": (False, 80), "grpcs": (True, 443), "https": (True, 443)}
_OPTIONS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A silent connection is given up within 20 s, in time for a bot to return before the default --bot-timeout.
    # grpcio takes the wait for a ping's answer from `ping_timeout_ms`, whatever `keepalive_timeout_ms` says.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Remote:
    """Says where a server is and which credentials to use. `address` may list replicas, with commas between."""

    address: str = DEFAULT_ADDRESS
    instance_name: str = ""
    auth_token: Path | None = None
    client_key: Path | None = None
    client_cert: Path | None = None
    server_cert: Path | None = None

    @classmethod
    def from_environment(cls, **given: str | None) -> "Remote":
        """Reads MATCHYARD_REMOTE and related variables. Keywords such as `remote` and `auth_token` override them."""

        def setting(name: str) -> str:
            value = given.get(name)
            return os.environ.get(f"MATCHYARD_{name.upper()}", "") if value is None else value

        files = ("auth_token", "client_key", "client_cert", "server_cert")
        paths = {name: Path(value) for name in files if (value := setting(name))}
        return cls(setting("remote") or DEFAULT_ADDRESS, setting("instance_name"), **paths)

    def for_instance(self, instance_name: str | None) -> "Remote":
        return self if instance_name is None else replace(self, instance_name=instance_name)


class Closed(SetupError, ValueError):
    """The connection was closed before or during a call."""


def parse_address(address: str) -> tuple[str, bool | None]:
    """Returns a gRPC target, and whether the address asks for TLS, which is None if it does not say."""
    if address.startswith("unix:"):
        return address, False
    scheme, separator, rest = address.rpartition("://")
    rest = rest.rstrip("/")
    if (separator and scheme not in _SCHEMES) or not rest or "/" in rest or "@" in rest:
        raise SetupError(
            f"'{clip(address.rpartition('@')[2])}' is not a server address: "
            "write HOST:PORT, grpc://HOST:PORT, grpcs://HOST:PORT or unix:PATH"
        )
    tls, default_port = _SCHEMES.get(scheme, (None, 50051))
    host, colon, port = rest.rpartition(":")
    if not colon or rest.endswith("]"):
        return f"{rest}:{default_port}", tls
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise SetupError(f"'{clip(address)}' needs a host and a port from 1 to 65535")
    return rest, tls


def _read(path: Path | None, what: str) -> bytes | None:
    if path is None:
        return None
    try:
        return read_limited(path, FILE_BYTES_MAX, name=f"the {what} {path}")
    except SetupError:
        if str(path).startswith(("myd_", "eyJ", "Bearer ", "-----BEGIN")):
            raise SetupError(f"give the name of the {what}, not what it holds") from None
        raise


def _tls_credentials(remote: Remote) -> grpc.ChannelCredentials:
    roots = _read(remote.server_cert, "server certificate file")
    key, chain = _read(remote.client_key, "client key file"), _read(remote.client_cert, "client certificate file")
    # The files are tried with `ssl` first, because grpc reports a bad file as a server that cannot be reached.
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if roots is not None:
            trial.load_verify_locations(cadata=roots.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise SetupError(f"{remote.server_cert} has to hold certificates in PEM") from None
    try:
        if remote.client_cert and remote.client_key and remote.client_cert.is_file() and remote.client_key.is_file():
            trial.load_cert_chain(remote.client_cert, remote.client_key, password="")
    except ssl.SSLError:
        raise SetupError(
            f"{remote.client_cert} and {remote.client_key} have to hold a certificate and its private key, "
            "in PEM and with no passphrase"
        ) from None
    # grpc would skip a certificate that follows a byte order mark.
    return grpc.ssl_channel_credentials(*(pem and pem.replace(codecs.BOM_UTF8, b"") for pem in (roots, key, chain)))


def _open_channels(remote: Remote, connect_seconds: float) -> list[grpc.Channel]:
    if bool(remote.client_key) != bool(remote.client_cert):
        raise SetupError("mutual TLS needs both --client-key and --client-cert")
    # Despite its name, this option limits one try at connecting.
    options = [*_OPTIONS, ("grpc.min_reconnect_backoff_ms", int(connect_seconds * 1000))]
    channels, credentials = [], None
    for address in checked_text(remote.address, "the server's address").split(","):
        target, tls = parse_address(address.strip())
        if tls or (tls is None and (remote.server_cert or remote.client_cert)):
            credentials = credentials or _tls_credentials(remote)
            channels.append(grpc.secure_channel(target, credentials, options))
        else:
            channels.append(grpc.insecure_channel(target, options))
    return channels


def _token(path: Path) -> str:
    # The token is checked here, because grpc's own complaint about a bad header would quote the secret.
    token = (_read(path, "token file") or b"").decode("utf-8-sig", errors="replace").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise SetupError(f"the token file {path} has to hold one token, on one line")
    if len(token) > TOKEN_CHARS_MAX:
        raise SetupError(f"the token in {path} is over the limit of {TOKEN_CHARS_MAX:,} characters")
    return token


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return ""


def _seconds_until(moment: float | None) -> float:
    return math.inf if moment is None else max(moment - time.monotonic(), 0)


class Connection:
    """A thread-safe connection to a server or to its replicas.

    `call`, `call_once`, `retrying` and `translating` raise only `MatchyardError`s.
    Once the server has answered, calls are retried during an outage of up to `patience_seconds`.
    Before that, a failure is reported at once, because most likely there is no server.
    """

    def __init__(self, remote: Remote, *, patience_seconds: float = 60.0, connect_seconds: float = 20.0) -> None:
        self.remote = remote
        self.instance_name = checked_text(remote.instance_name, "the instance's name")
        self.patience_seconds = patience_seconds
        self.has_answered = self._is_closed = False
        self._user_header = (dialect.USER_HEADER, _user_name().encode(errors="replace"))
        self._token = _token(remote.auth_token) if remote.auth_token else ""
        self._token_read_at = time.monotonic()
        self._connect_seconds = connect_seconds
        self._channels = _open_channels(remote, connect_seconds)
        self._current = 0
        self._callables: dict[tuple[int, str, str], Any] = {}

    @property
    def metadata(self) -> Headers:
        """Returns a call's headers. The token's file is read again, so that it can be replaced while a bot runs."""
        if not (path := self.remote.auth_token):
            return (self._user_header,)
        if time.monotonic() - self._token_read_at > TOKEN_READ_EVERY_SECONDS:
            self._token_read_at = time.monotonic()
            with suppress(SetupError, OSError):  # It may be half written.
                self._token = _token(path) if path.is_file() else self._token
        return self._user_header, ("authorization", "Bearer " + self._token)

    def method(self, service: ServiceDescriptor, name: str) -> Any:
        """Returns grpc's callable for one RPC on the current replica. Pass it `metadata=self.metadata`.

        Unlike `call`, `call_once` and `stream`, the callable is not safe from Ctrl-C.
        """
        key, callables = (self._current, service.full_name, name), self._callables
        if key not in callables:
            method = next(method for method in methods_of(service) if method.name == name)
            callables[key] = getattr(self._channels[key[0]], method.kind)(
                method.path,
                request_serializer=method.request.SerializeToString,
                response_deserializer=method.response.FromString,
            )
        return callables[key]

    def renew_certificates(self) -> None:
        """Reads the certificates' files again for the calls to come. Calls under way keep their connection."""
        if self.remote.server_cert or self.remote.client_cert:
            self._channels, self._callables = _open_channels(self.remote, self._connect_seconds), {}

    def call(
        self,
        service: ServiceDescriptor,
        name: str,
        request: Any,
        timeout: float = CALL_TIMEOUT_SECONDS,
        *,
        ends_at: float | None = None,
        headers: Headers = (),
    ) -> Any:
        """Makes a unary RPC, which has to be safe to repeat. `timeout` limits each try, and `ends_at` all of them."""

        def attempt() -> Any:
            return self._invoke(service, name, request, min(timeout, _seconds_until(ends_at)), headers)

        return self.retrying(lambda: shielded(attempt), ends_at)

    def call_once(
        self,
        service: ServiceDescriptor,
        name: str,
        request: Any,
        timeout: float | None,
        *,
        headers: Headers = (),
        check: Callable[[], None] | None = None,
    ) -> Any:
        """Makes a single try of an RPC that has one reply. `check` is called now and then, and may raise to end it."""

        def interruptible(check: Callable[[], None]) -> Any:
            with self._surviving_lack_of_threads():
                call = self.method(service, name).future(request, metadata=self.metadata + headers, timeout=timeout)
            try:
                while True:
                    with suppress(grpc.FutureTimeoutError):
                        return call.result(CHECK_EVERY_SECONDS)
                    check()
            finally:
                call.cancel()

        with self.translating():
            if check:
                return shielded(lambda: interruptible(check))
            return shielded(lambda: self._invoke(service, name, request, timeout, headers))

    def stream(
        self, service: ServiceDescriptor, name: str, request: Any, timeout: float | None = None, headers: Headers = ()
    ) -> Receiver:
        """Makes a single try of an RPC that has many replies. Iterate over the result inside `translating`."""
        return Receiver(lambda: self._invoke(service, name, request, timeout, headers))

    def _invoke(
        self, service: ServiceDescriptor, name: str, request: Any, timeout: float | None, headers: Headers = ()
    ) -> Any:
        call = self.method(service, name)
        if not isinstance(call, grpc.UnaryStreamMultiCallable):
            return call(request, metadata=self.metadata + headers, timeout=timeout)
        with self._surviving_lack_of_threads():
            return call(request, metadata=self.metadata + headers, timeout=timeout)

    @contextmanager
    def _surviving_lack_of_threads(self) -> Iterator[None]:
        """A channel whose polling thread has failed to start never ends a stream or a future again, nor closes."""
        try:
            yield
        except RuntimeError:
            self._channels, self._callables = _open_channels(self.remote, self._connect_seconds), {}
            raise

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turns grpc's errors into ours, and moves on to the next replica if this one is away or too slow."""
        replica = self._current
        try:
            yield
        except (grpc.RpcError, ValueError) as error:
            if self._is_closed:
                raise Closed("the client has been closed") from None
            if isinstance(error, ValueError):
                raise
            translated = translate(self.remote.address, error)
            if isinstance(translated, Unavailable | TimedOut):
                self._current = (replica + 1) % len(self._channels)
            if not isinstance(translated, Unavailable):
                self.has_answered = True
            raise translated from None
        self.has_answered = True

    def retrying(self, attempt: Callable[[], T], ends_at: float | None = None) -> T:
        """Calls `attempt` until it reaches the server, or until `patience_seconds` have passed."""
        pauses = self.pauses(ends_at)
        while True:
            try:
                with self.translating():
                    return attempt()
            except Unavailable:
                if not next(pauses, False):
                    raise

    def pauses(self, ends_at: float | None = None) -> Iterator[bool]:
        """Paces the retries during one outage. Each step waits, and the iteration ends when it is time to give up.

        At `ends_at`, on the monotonic clock, it raises `TimedOut`.
        """
        give_up_at = time.monotonic() + self.patience_seconds
        for _ in self._channels[1:]:
            yield True
        delay = 0.05
        while self.has_answered and time.monotonic() < give_up_at:
            time.sleep(min(delay * random.uniform(0.5, 1), _seconds_until(ends_at)))
            if not _seconds_until(ends_at):
                raise TimedOut(f"{clip(self.remote.address)} did not answer in time")
            delay = min(delay * 2, 2.0)
            yield True

    def close(self) -> None:
        self._is_closed = True
        for channel in self._channels:
            shielded(channel.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
