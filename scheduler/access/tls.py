"""Loads the server's certificate and key. They are checked here because gRPC would only say that it cannot listen."""

import codecs
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from ...common.errors import SetupError
from ...common.files import read_limited
from ...common.limits import MIB
from ..transport.interface import Tls

FILE_BYTES_MAX = 4 * MIB


def server_credentials(cert: Path | None, key: Path | None, client_ca: Path | None) -> Tls:
    """With `client_ca`, every caller has to show a certificate that it signed."""
    if not (cert and key):
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    chain, (own, *_) = _certificates(cert, "--tls-cert")
    if own.not_valid_after_utc < datetime.now(UTC):
        raise SetupError(f"--tls-cert: {cert} expired on {own.not_valid_after_utc:%Y-%m-%d}")
    key_pem = _read(key, "--tls-key")
    try:
        public = load_pem_private_key(key_pem, None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SetupError(f"--tls-key: {key} has to hold a private key in PEM, with no passphrase") from None
    if public != own.public_key():
        raise SetupError(f"--tls-key: {key} is not the key of the first certificate in {cert}")
    roots = _certificates(client_ca, "--tls-client-ca")[0] if client_ca else None
    return Tls(key_pem, chain, roots)


def web_context(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise SetupError(f"--tls-cert: the dashboard cannot be served with {cert}: {error}") from None
    return context


def _read(path: Path, flag: str) -> bytes:
    # gRPC would skip a certificate that follows a byte order mark, and a chain may be joined from several files.
    return read_limited(path, FILE_BYTES_MAX, lead=f"{flag}: ").replace(codecs.BOM_UTF8, b"")


def _certificates(path: Path, flag: str) -> tuple[bytes, list[x509.Certificate]]:
    pem = _read(path, flag)
    try:
        return pem, x509.load_pem_x509_certificates(pem)
    except ValueError:
        raise SetupError(f"{flag}: {path} has to hold certificates in PEM") from None
