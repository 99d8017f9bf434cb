"""Parses and builds ByteStream resource names, which have these forms.

    [INSTANCE/]blobs/[FUNCTION/]HASH/SIZE
    [INSTANCE/]compressed-blobs/zstd/[FUNCTION/]HASH/SIZE
    [INSTANCE/]uploads/ID/blobs/[FUNCTION/]HASH/SIZE[/METADATA]
    [INSTANCE/]uploads/ID/compressed-blobs/zstd/[FUNCTION/]HASH/SIZE[/METADATA]

An instance and the metadata may both hold slashes, so a name is read from the left.
"""

import re
from typing import NamedTuple

from ..common.errors import BadRequest
from ..common.text import clip
from .digests import FUNCTIONS_BY_NAME, Digest

INSTANCE_CHARS_MAX = 1024
RESOURCE_CHARS_MAX = 8192
RESERVED_SEGMENTS = frozenset(
    ("blobs", "uploads", "actions", "actionResults", "operations", "capabilities", "compressed-blobs")
)

_READ_FORM = "[INSTANCE/]blobs/[blake3/]HASH/SIZE"
_WRITE_FORM = "[INSTANCE/]uploads/UUID/blobs/[blake3/]HASH/SIZE"
_is_hash = re.compile(r"[0-9a-f]{64}").fullmatch
_is_size = re.compile(r"[0-9]{1,18}").fullmatch
_is_function = re.compile(r"[a-z][a-z0-9_]{0,15}").fullmatch


class Resource(NamedTuple):
    instance: str
    digest: Digest
    compressed: bool = False
    upload_id: str = ""


def check_instance_name(name: str) -> None:
    if len(name) > INSTANCE_CHARS_MAX:
        raise BadRequest(f"the instance name has {len(name):,} characters; the limit is {INSTANCE_CHARS_MAX:,}")
    if name and (reserved := RESERVED_SEGMENTS.intersection(name.split("/"))):
        raise BadRequest(f"instance name '{clip(name)}' has the reserved word '{min(reserved)}': choose another name")


def read_name(instance: str, digest: Digest, compressed: bool = False) -> str:
    return f"{_prefix(instance)}{_kind(compressed)}/{digest}"


def write_name(instance: str, digest: Digest, upload_id: str, compressed: bool = False) -> str:
    return f"{_prefix(instance)}uploads/{upload_id}/{_kind(compressed)}/{digest}"


def parse_read_name(name: str) -> Resource:
    instance, rest = _split_instance(name)
    digest, compressed, metadata = _parse_blob(name, rest, _READ_FORM)
    if metadata:
        raise _malformed(name, "something follows the size", _READ_FORM)
    return Resource(instance, digest, compressed)


def parse_write_name(name: str) -> Resource:
    instance, rest = _split_instance(name)
    if len(rest) < 2 or rest[0] != "uploads" or not rest[1]:
        raise _malformed(name, "it has no uploads/UUID", _WRITE_FORM)
    digest, compressed, _metadata = _parse_blob(name, rest[2:], _WRITE_FORM)
    return Resource(instance, digest, compressed, rest[1])


def _prefix(instance: str) -> str:
    return instance + "/" if instance else ""


def _kind(compressed: bool) -> str:
    return "compressed-blobs/zstd" if compressed else "blobs"


def _split_instance(name: str) -> tuple[str, list[str]]:
    if len(name) > RESOURCE_CHARS_MAX:
        raise BadRequest(f"the resource name has {len(name):,} characters; the limit is {RESOURCE_CHARS_MAX:,}")
    segments = name.split("/")
    for index, segment in enumerate(segments):
        if segment in RESERVED_SEGMENTS:
            instance = "/".join(segments[:index])
            check_instance_name(instance)
            return instance, segments[index:]
    return "", []


def _parse_blob(name: str, rest: list[str], form: str) -> tuple[Digest, bool, list[str]]:
    """Parses the segments from `blobs` or `compressed-blobs` on. It also returns the segments after the size."""
    if len(rest) < 3 or rest[0] not in ("blobs", "compressed-blobs"):
        raise _malformed(name, "it has no blobs/HASH/SIZE", form)
    compressed = rest[0] == "compressed-blobs"
    if compressed and rest[1] != "zstd":
        raise BadRequest(f"compressor '{clip(rest[1])}' is not supported: use zstd, or send the blob plain")
    rest = rest[2 if compressed else 1 :]
    function = "sha256"
    if len(rest) > 2 and _is_function(rest[0]):
        function, *rest = rest
        if function not in FUNCTIONS_BY_NAME:
            raise BadRequest(f"digest function '{function}' is not supported: use SHA-256 or BLAKE3")
    if not _is_hash(rest[0]):
        raise _malformed(name, "the hash is not 64 lowercase hex digits", form)
    if len(rest) < 2 or not _is_size(rest[1]):
        raise _malformed(name, "the size is not a whole number, 0 or more", form)
    return Digest(rest[0], int(rest[1]), FUNCTIONS_BY_NAME[function]), compressed, rest[2:]


def _malformed(name: str, fault: str, form: str) -> BadRequest:
    return BadRequest(f"resource name '{clip(name)}' is malformed: {fault}; write {form}")
