"""Encodes protobuf fields directly, for the few messages that cost more to build than the work that they report.

A serialized message is its fields joined together, so bytes that are already serialized need not be parsed or copied
into a message first. These are the measured gains, in CPU time:

    A blob of 1 KiB in a BatchReadBlobs reply    0.4 µs, against 3.4 µs with the generated classes
    A status in a BatchUpdateBlobs reply         2.0 µs, against 3.7 µs
    A ByteStream chunk of 1 MiB                  37 µs, against 143 µs
"""

import functools


@functools.lru_cache(maxsize=8192)
def field_header(number: int, length: int) -> bytes:
    """Returns the tag and length that precede a field of bytes, text or a message. `number` must be under 16."""
    encoded = bytearray([number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    encoded.append(length)
    return bytes(encoded)


def encode_field(number: int, data: bytes) -> bytes:
    """Returns a whole field that holds `data`."""
    return field_header(number, len(data)) + data
