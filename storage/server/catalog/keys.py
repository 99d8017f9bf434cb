"""Converts digests to and from the keys under which every catalog stores them. This is part of the stored format."""

import struct
from binascii import unhexlify
from collections.abc import Iterable
from typing import cast

from ...digests import Digest, Function

# A key holds the hash, the digest function and the size.
KEY_BYTES = 41
_pack_key = struct.Struct(">32sBQ").pack


def pack_key(digest: Digest) -> bytes:
    return _pack_key(unhexlify(digest.hash), digest.function, digest.size)


def pack_keys(digests: Iterable[Digest]) -> bytes:
    """Returns the keys joined together, so that a statement can take any number of them as one parameter."""
    return b"".join([_pack_key(unhexlify(hash_), function, size) for hash_, size, function in digests])


def keys_of_hash(hash_: str, function: Function) -> list[bytes]:
    """Returns the least and the greatest key that a blob with this hash can have."""
    return [_pack_key(unhexlify(hash_), function, size) for size in (0, 2**64 - 1)]


def unpack_key(key: bytes) -> Digest:
    return Digest(key[:32].hex(), int.from_bytes(key[33:]), cast(Function, key[32]))
