"""A certificate authority for one test."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

LOOPBACK = (x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1")))


def client_context(cafile=None, cadata=None):
    """Unlike the default context of Python 3.13, this takes certificates without key identifiers, such as ours."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cafile, cadata=cadata)
    return context


def _name(common_name):
    kind = x509.NameOID.COMMON_NAME if common_name else x509.NameOID.ORGANIZATION_NAME
    return x509.Name([x509.NameAttribute(kind, common_name or "Example")])


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._issued = folder, 0
        self._key, self._name = ec.generate_private_key(ec.SECP256R1()), _name(f"Authority {folder.name}"[:64])
        self.cert = self._sign(self._name, self._key, [x509.BasicConstraints(ca=True, path_length=0)], 2)[0]

    def issue(self, common_name, alternative_names=(), days=2):
        """The paths of a certificate and its key."""
        extensions = [x509.SubjectAlternativeName(alternative_names)] if alternative_names else []
        return self._sign(_name(common_name), ec.generate_private_key(ec.SECP256R1()), extensions, days)

    def server_flags(self):
        cert, key = self.issue("server", LOOPBACK)
        return ["--tls-cert", cert, "--tls-key", key]

    def client_flags(self, *names, **options):
        cert, key = self.issue(*names, **options)
        return ["--server-cert", self.cert, "--client-cert", cert, "--client-key", key]

    def _sign(self, subject, key, extensions, days):
        end = datetime.now(UTC) + timedelta(days=days)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), end - timedelta(days=30), end
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        self._issued += 1
        cert_path, key_path = self._folder / f"{self._issued}.crt", self._folder / f"{self._issued}.key"
        cert_path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
        key_path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return cert_path, key_path
