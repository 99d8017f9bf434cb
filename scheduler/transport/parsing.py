"""Parses requests. Parsing holds the interpreter lock, even on a thread, so a large request is parsed in slices."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from ...common.errors import BadRequest
from ...common.limits import MIB
from ...protos.field_encoding import skip_fields

M = TypeVar("M", bound=Message)

WHOLE_BYTES_MAX = 4 * MIB
# A field of two bytes takes about fifty once it is parsed.
FIELDS_MAX = 1_000_000
_FIELDS_PER_SLICE = 5000


def parse(kind: type[M], raw: bytes, known_as: type[Message] | None = None) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise _invalid(known_as or kind) from None


async def slices(kind: type[Message], raw: bytes) -> AsyncIterator[slice]:
    """Cuts a message between its fields, so that each slice is a message too. Other calls run between the slices."""
    start = fields = 0
    while start < len(raw):
        if (fields := fields + _FIELDS_PER_SLICE) > FIELDS_MAX:
            raise BadRequest(f"the {kind.__name__} has over {FIELDS_MAX:,} entries: split it")
        try:
            end = skip_fields(raw, start, _FIELDS_PER_SLICE)
        except DecodeError:
            raise _invalid(kind) from None
        yield slice(start, end)
        start = end
        await asyncio.sleep(0)


async def parse_in_slices(kind: type[M], raw: bytes) -> M:
    message = kind()
    for part in [part async for part in slices(kind, raw)]:
        try:
            message.MergeFromString(raw[part])
        except DecodeError:
            raise _invalid(kind) from None
        await asyncio.sleep(0)
    return message


def _invalid(kind: type[Message]) -> BadRequest:
    return BadRequest(f"the request is not a valid {kind.__name__}")
