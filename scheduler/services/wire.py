"""Protobuf's encoding, for the few replies in which building messages would cost more than the work itself."""

import functools


@functools.lru_cache(maxsize=8192)
def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(number: int, data: bytes) -> bytes:
    """A field of bytes, text or a message. Joined together, fields make a message."""
    return b"%c%b%b" % (number << 3 | 2, varint(len(data)), data)
