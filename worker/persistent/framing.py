"""Writes requests and reads replies in the two protocols that a worker may speak."""

import json
from collections.abc import Callable
from typing import NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from ...common.limits import MIB
from ...protos.worker_protocol_pb2 import WorkRequest, WorkResponse
from .failures import WorkerFailed

REPLY_BYTES_MAX = 16 * MIB
_LENGTH_BYTES_MAX = 4
_JSON_NAMES = {name for field in WorkResponse.DESCRIPTOR.fields for name in (field.name, field.camelcase_name)}


class Framing(NamedTuple):
    encode: Callable[[WorkRequest], bytes]
    # It gets all that the worker has written so far. It returns None if more has to come, or raises ValueError.
    decode: Callable[[bytearray], WorkResponse | None]

    def reply_in(self, data: bytearray) -> WorkResponse | None:
        """A log line that happens to parse must not pass for a success, so a reply with no known field is refused."""
        if len(data) > REPLY_BYTES_MAX:
            raise WorkerFailed(f"the worker's reply is over {REPLY_BYTES_MAX // MIB} MiB")
        try:
            reply = self.decode(data)
        except (ValueError, TypeError, RecursionError, DecodeError, json_format.ParseError):
            raise WorkerFailed(f"the worker wrote {bytes(data[:60])!r}, which is not a reply") from None
        if reply is not None and (reply.request_id or reply.was_cancelled):
            raise WorkerFailed("the worker answered another request")
        return reply


def _encode_proto(request: WorkRequest) -> bytes:
    data, length = request.SerializeToString(), bytearray()
    size = len(data)
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*length, size]) + data


def _decode_proto(data: bytearray) -> WorkResponse | None:
    start = next((index + 1 for index, byte in enumerate(data[:_LENGTH_BYTES_MAX]) if byte < 0x80), None)
    if start is None:
        if len(data) >= _LENGTH_BYTES_MAX:
            raise ValueError
        return None
    end = start + sum((byte & 0x7F) << 7 * index for index, byte in enumerate(data[:start]))
    if len(data) < end:
        return None
    reply = WorkResponse.FromString(bytes(data[start:end]))
    has_fields = reply.ByteSize() > 0
    reply.DiscardUnknownFields()
    if len(data) > end or (has_fields and not reply.ByteSize()):
        raise ValueError
    return reply


def _encode_json(request: WorkRequest) -> bytes:
    fields = {"arguments": [], "inputs": [], "requestId": 0} | json_format.MessageToDict(request)
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _decode_json(data: bytearray) -> WorkResponse | None:
    """A reply may span lines, and need not end with one."""
    text = data.strip()
    if text and not text.startswith(b"{"):
        raise ValueError
    if not text.endswith(b"}"):
        return None
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos == len(error.doc) or error.msg.startswith("Unterminated string"):
            return None
        raise
    if fields and _JSON_NAMES.isdisjoint(fields):
        raise ValueError
    return json_format.ParseDict(fields, WorkResponse(), ignore_unknown_fields=True)


FRAMINGS = {"proto": Framing(_encode_proto, _decode_proto), "json": Framing(_encode_json, _decode_json)}
