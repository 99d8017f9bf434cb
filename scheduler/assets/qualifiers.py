"""Checks the URIs and qualifiers of a request, and reads the checksums and headers among them."""

import base64
import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import BadRequest
from ...common.limits import KIB
from ...common.text import clip
from ...protos.remote_asset_pb2 import Qualifier
from ...storage.digests import BLAKE3, Hasher, new_hasher

URIS_MAX, URI_CHARS_MAX = 32, 8 * KIB
QUALIFIERS_MAX, QUALIFIER_CHARS_MAX = 256, 256 * KIB
CHECKSUMS_MAX = 16
CHECKSUM, CANONICAL_ID = "checksum.sri", "bazel.canonical_id"

_SUM_BYTES = {"sha1": 20, "sha256": 32, "sha384": 48, "sha512": 64, "blake3": 32}
_HEADER_QUALIFIER = re.compile(r"http_header(?:_url:([0-9]{1,4}))?:([A-Za-z0-9!#$%&'*+.^_`|~-]+)")
_HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
# These would change where the request goes, or which bytes come back.
_OWN_HEADERS = re.compile("host|connection|upgrade|te|range|accept-encoding|transfer-encoding|content-length|proxy-.*")


class BadQualifier(BadRequest):
    """The protocol wants to be told that the fault is in a qualifier's name."""


class Checksum(NamedTuple):
    algorithm: str
    hex: str

    def __str__(self) -> str:
        return f"{self.algorithm}-{base64.b64encode(bytes.fromhex(self.hex)).decode()}"

    def new_hasher(self) -> Hasher:
        return new_hasher(BLAKE3) if self.algorithm == "blake3" else hashlib.new(self.algorithm)


class Qualifiers(NamedTuple):
    naming: tuple[tuple[str, str], ...]  # All but the headers, in order of name.
    checksums: tuple[Checksum, ...]  # One of them has to match.
    # Each with the index of its URI, or None for all. They may be credentials, so they are never stored or logged.
    headers: tuple[tuple[int | None, str, str], ...]

    def headers_for(self, index: int) -> dict[str, str]:
        return {name: value for wanted in (None, index) for uri, name, value in self.headers if uri == wanted}

    def check_downloadable(self) -> None:
        for name, _ in self.naming:
            if name not in (CHECKSUM, CANONICAL_ID):
                raise BadQualifier(f"the qualifier '{clip(name)}' is not supported for a download")


def check_uris(uris: Sequence[str]) -> None:
    if not 0 < len(uris) <= URIS_MAX:
        raise BadRequest(f"a request names from 1 to {URIS_MAX} URIs, and this one has {len(uris):,}")
    if not all(0 < len(uri) <= URI_CHARS_MAX for uri in uris):
        raise BadRequest(f"a URI has from 1 to {URI_CHARS_MAX:,} characters")


def _checksums(value: str) -> tuple[Checksum, ...]:
    found = []
    for word in value.split()[:CHECKSUMS_MAX]:
        algorithm, _, encoded = word.partition("?")[0].partition("-")
        try:
            raw = base64.b64decode(encoded, validate=True)
        except ValueError:
            continue
        if len(raw) == _SUM_BYTES.get(algorithm):
            found.append(Checksum(algorithm, raw.hex()))
    if not found:
        raise BadRequest(
            f"'{clip(value)}' has no usable checksum: write ALGORITHM-BASE64, with {', '.join(_SUM_BYTES)}"
        )
    return tuple(found)


def parse_qualifiers(sent: Sequence[Qualifier]) -> Qualifiers:
    if len(sent) > QUALIFIERS_MAX or sum(one.ByteSize() for one in sent) > QUALIFIER_CHARS_MAX:
        raise BadRequest(f"a request has at most {QUALIFIERS_MAX} qualifiers, of {QUALIFIER_CHARS_MAX:,} bytes in all")
    naming, headers, seen = {}, [], set()
    for one in sent:
        if one.name in seen:
            raise BadQualifier(f"the qualifier '{clip(one.name)}' is given twice")
        seen.add(one.name)
        if not one.name.startswith("http_header"):
            naming[one.name] = one.value
        elif not (match := _HEADER_QUALIFIER.fullmatch(one.name)) or not _HEADER_VALUE.fullmatch(one.value):
            raise BadQualifier(f"the qualifier '{clip(one.name)}' is not a valid HTTP header")
        elif not _OWN_HEADERS.fullmatch(name := match[2].lower()):
            headers.append((int(match[1]) if match[1] else None, name, one.value))
    checksums = _checksums(naming[CHECKSUM]) if CHECKSUM in naming else ()
    return Qualifiers(tuple(sorted(naming.items())), checksums, tuple(headers))
