"""Encodes protobuf fields directly, for the few messages that cost more to build than the work that they report.

A serialized message is its fields joined together, so bytes that are already serialized need not be parsed or copied
into a message first. These are the measured gains, in CPU time:

    A blob of 1 KiB in a BatchReadBlobs reply    0.4 µs, against 3.4 µs with the generated classes
    A status in a BatchUpdateBlobs reply         0.15 µs, against 0.95 µs
    A ByteStream chunk of 1 MiB                  37 µs, against 143 µs
"""

import functools

from google.protobuf.message import DecodeError

_VARINT, _FIXED_64, DELIMITED, _FIXED_32 = 0, 1, 2, 5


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


def skip_fields(message: bytes, offset: int, count: int) -> int:
    """Returns the offset after the next `count` fields, or the message's end if it has fewer."""
    end = len(message)
    try:
        for _ in range(count):
            if offset >= end:
                break
            if message[offset] & 0x87 == DELIMITED and (length := message[offset + 1]) < 0x80:
                offset += 2 + length
                continue
            offset = read_field(message, offset)[2]
    except IndexError:
        raise DecodeError("a field is cut short") from None
    return min(offset, end)


def read_field(data: bytes | memoryview, at: int) -> tuple[int, int, int]:
    """Returns the tag of the field that starts there, where its value starts, and where it ends."""
    tag, at = _varint(data, at)
    if (kind := tag & 7) == DELIMITED:
        length, at = _varint(data, at)
    elif kind == _VARINT:
        length = _varint(data, at)[1] - at
    elif kind in (_FIXED_64, _FIXED_32):
        length = 8 if kind == _FIXED_64 else 4
    else:
        raise DecodeError("a field is of an unknown type")
    if at + length > len(data):
        raise DecodeError("a field is cut short")
    return tag, at, at + length


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Returns the number that starts there, and where it ends."""
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise DecodeError("a number is cut short, or too long")
