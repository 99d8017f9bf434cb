"""Reads the files that events name. A URI is only parsed: its host is never called, and its path never opened."""

import contextlib
from urllib.parse import unquote

from ...common.errors import BadRequest
from ...protos import build_event_stream_pb2 as bep
from ...protos import builds_pb2
from ...storage.resource_names import parse_read_name
from .tool_text import mended

NAME_CHARS_MAX = 1024
INLINE_BYTES_MAX = 8192
_SCHEME = "bytestream://"


def build_file(file: bep.File, name: str = "") -> builds_pb2.BuildFile:
    result = builds_pb2.BuildFile(name=mended(name or "/".join([*file.path_prefix, file.name]), NAME_CHARS_MAX))
    if file.uri.startswith(_SCHEME):
        with contextlib.suppress(BadRequest):
            resource = parse_read_name(unquote(file.uri.removeprefix(_SCHEME).partition("/")[2]))
            result.digest.hash, result.digest.size_bytes, result.digest_function = resource.digest
            result.instance_name = resource.instance
    result.symlink_target = mended(file.symlink_target_path, NAME_CHARS_MAX)
    result.text = file.contents[:INLINE_BYTES_MAX].decode(errors="replace")
    return result
