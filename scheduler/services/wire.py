"""Protobuf's encoding, for the few replies in which building messages would cost more than the work itself."""

import functools


@functools.lru_cache(maxsize=8192)
def field_start(number: int, length: int) -> bytes:
    """What comes before the data of a field of bytes, text or a message. `number` is under 16."""
    encoded = bytearray([number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    encoded.append(length)
    return bytes(encoded)


def field(number: int, data: bytes) -> bytes:
    """Joined together, fields make a message."""
    return field_start(number, len(data)) + data
