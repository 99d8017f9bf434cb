"""Reads from certificates what grpcio reads by itself, and h2corn does not."""

from functools import lru_cache

from cryptography import x509

_NAME_KINDS = (x509.DNSName, x509.RFC822Name, x509.UniformResourceIdentifier, x509.IPAddress)


@lru_cache(maxsize=1024)
def name_in(pem: str) -> str:
    """The common name, or else the first alternative name."""
    certificate = x509.load_pem_x509_certificate(pem.encode())
    names = [attribute.value for attribute in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            names += [str(name.value) for name in extension.value if isinstance(name, _NAME_KINDS)]
    return str(next(filter(None, names), ""))
