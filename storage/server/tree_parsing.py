"""Parses Directory and Tree messages of any size, a step at a time.

protobuf holds the interpreter lock for a whole message. But a message can be cut between any two of its fields, and
each piece is then a message of the same type.
"""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ...common.errors import BadRequest
from ...common.limits import KIB, TREE_ENTRIES_MAX
from ...protos import remote_execution_pb2 as re_pb
from ...protos.field_encoding import DELIMITED, read_field
from ..digests import EMPTY, Digest, digests_from_protos
from ..trees import name_taken_twice, not_a_directory, parse_directory, tree_too_large
from .pace import DIRECTORY_ENTRIES, Pace

# An entry of a directory takes at least about this much.
ENTRY_BYTES = 75
_PIECE_BYTES = 32 * KIB
TREE_DIRECTORY_TAGS = (1 << 3 | DELIMITED, 2 << 3 | DELIMITED)  # The root's, and a child's.


class ParsedDirectory(NamedTuple):
    """Holds what the server needs to know of one Directory message."""

    files: tuple[Digest, ...]  # Each appears once, and the empty blob is left out.
    children: tuple[Digest, ...]
    names: tuple[str, ...]  # These are the children's.
    entries: int


def _pieces(data: memoryview) -> Iterator[memoryview]:
    start = at = 0
    while len(data) - start > _PIECE_BYTES:
        while at - start < _PIECE_BYTES:
            # Nearly every field has a tag and a length of one byte each.
            is_short = data[at] & 0x87 == DELIMITED and at + 1 < len(data) and data[at + 1] < 0x80
            at = at + 2 + data[at + 1] if is_short else read_field(data, at)[2]
        yield data[start:at]
        start = at
    if start < len(data):
        yield data[start:]


def directory_parts(data: bytes) -> Iterator[re_pb.Directory]:
    """Parses a Directory that has been checked before, as it is iterated over."""
    return (re_pb.Directory.FromString(bytes(piece)) for piece in _pieces(memoryview(data)))


def _files(directory: re_pb.Directory, parent: Digest) -> list[Digest]:
    return digests_from_protos([node.digest for node in directory.files], parent.function) if directory.files else []


def _check_against_earlier_pieces(piece: re_pb.Directory, path: str, seen: dict[str, int]) -> None:
    """`seen` has a hash of each entry so far, by its name."""
    for kind, nodes in piece.ListFields():
        for node in nodes if kind.name in ("files", "directories", "symlinks") else ():
            if seen.setdefault(node.name, entry := hash(node.SerializeToString()) + kind.number) != entry:
                raise name_taken_twice(path, node.name)


async def read_directory(digest: Digest, data: bytes, path: str, pace: Pace) -> ParsedDirectory:
    files: set[Digest] = set()
    children: dict[str, Digest] = {}
    seen: dict[str, int] = {}
    entries, is_whole = 0, len(data) <= _PIECE_BYTES
    try:
        for piece in [data] if is_whole else map(bytes, _pieces(memoryview(data))):
            directory = parse_directory(piece, path)
            files.update(_files(directory, digest))
            for child in directory.directories:
                children[child.name] = Digest.from_proto(child.digest, digest.function)
            entries += len(directory.files) + len(directory.symlinks)
            if not is_whole:
                _check_against_earlier_pieces(directory, path, seen)
            if pace.is_due(DIRECTORY_ENTRIES + 3 * len(piece) // ENTRY_BYTES):
                await pace.pause()
    except DecodeError:
        raise not_a_directory(path) from None
    files.discard(EMPTY[digest.function])
    return ParsedDirectory(tuple(files), tuple(children.values()), tuple(children), entries + len(children))


async def read_tree_files(digest: Digest, data: bytes, pace: Pace) -> tuple[Digest, ...]:
    """Returns the files that a Tree names. Each appears once, and the empty blob is left out."""
    files: set[Digest] = set()
    tree, at = memoryview(data), 0
    try:
        while at < len(tree):
            tag, start, at = read_field(tree, at)
            for piece in _pieces(tree[start:at]) if tag in TREE_DIRECTORY_TAGS else ():
                files.update(_files(re_pb.Directory.FromString(bytes(piece)), digest))
                if len(files) > TREE_ENTRIES_MAX:
                    raise tree_too_large()
                if pace.is_due(2 * len(piece) // ENTRY_BYTES):
                    await pace.pause()
            if pace.is_due(DIRECTORY_ENTRIES):
                await pace.pause()
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Tree message") from None
    files.discard(EMPTY[digest.function])
    return tuple(files)
