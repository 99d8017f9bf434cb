"""Checks and measures trees of Directory messages, before the server, a bot or a client does anything with them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest
from ..common.limits import TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ..common.text import clip
from ..protos import remote_execution_pb2 as re_pb
from .digests import Digest

_Node = re_pb.FileNode | re_pb.DirectoryNode | re_pb.SymlinkNode
_NOT_NAMES = frozenset(("", ".", ".."))


class TreeSize(NamedTuple):
    """The size of a tree once it is expanded, so that a directory counts each time it appears."""

    entries: int  # Files, directories and links, without the root.
    bytes: int
    depth: int  # Directories on the longest path down, without the root.


def tree_too_deep() -> BadRequest:
    return BadRequest(f"the tree is more than {TREE_DEPTH_MAX} directories deep")


def tree_too_large() -> BadRequest:
    return BadRequest(f"the tree expands to more than {TREE_ENTRIES_MAX:,} files, directories and links")


def not_a_directory(path: str) -> BadRequest:
    return BadRequest(f"the blob given for {_describe(path)} is not a Directory message")


def name_taken_twice(path: str, name: str) -> BadRequest:
    return BadRequest(f"{_describe(path)} has two different entries named '{clip(name)}'")


def measure_tree(
    root: Digest,
    contents: Callable[[Digest], tuple[int, int, Iterable[Digest]]],
    *,
    sizes: dict[Digest, TreeSize] | None = None,
    too_deep: Callable[[], Exception] = tree_too_deep,
    too_large: Callable[[], Exception] = tree_too_large,
) -> TreeSize:
    """Measures a tree without expanding it, because a few shared directories can stand for billions of entries.

    `contents` gives one directory's own number of entries, its own bytes, and its subdirectories. It is called once for
    each distinct directory that is not yet in `sizes`, and the result is added there. A tree that passes a limit raises
    what `too_deep` or `too_large` returns.
    """
    return _measure(root, 0, contents, {} if sizes is None else sizes, too_deep, too_large)


def _measure(
    digest: Digest,
    level: int,
    contents: Callable[[Digest], tuple[int, int, Iterable[Digest]]],
    sizes: dict[Digest, TreeSize],
    too_deep: Callable[[], Exception],
    too_large: Callable[[], Exception],
) -> TreeSize:
    size = sizes.get(digest)
    if level + (size.depth if size else 0) > TREE_DEPTH_MAX:
        raise too_deep()
    if size is None:
        entries, size_bytes, children = contents(digest)
        depth = 0
        for child in children:
            below = _measure(child, level + 1, contents, sizes, too_deep, too_large)
            entries, size_bytes, depth = entries + below.entries, size_bytes + below.bytes, max(depth, below.depth + 1)
        if entries > TREE_ENTRIES_MAX:
            raise too_large()
        size = sizes[digest] = TreeSize(entries, size_bytes, depth)
    return size


def check_directory(directory: re_pb.Directory, path: str) -> None:
    """Refuses names that could leave the directory, and two different entries under one name.

    `path` says where the directory lies in its tree ("" for the root), and appears in the error.
    Unsorted entries and identical duplicates are accepted, because real clients send both.
    """
    seen: dict[str, _Node] = {}
    for nodes in (directory.files, directory.directories, directory.symlinks):
        for node in nodes:
            name = node.name
            if name in _NOT_NAMES or "/" in name or "\0" in name:
                raise BadRequest(
                    f"{_describe(path)} has an entry named '{clip(name)}': "
                    "a name is one path segment, not empty, '.' or '..', with no '/' or NUL"
                )
            first = seen.setdefault(name, node)
            if first is not node and (type(first) is not type(node) or first != node):
                raise name_taken_twice(path, name)


def parse_directory(data: bytes, path: str) -> re_pb.Directory:
    try:
        directory = re_pb.Directory.FromString(data)
    except DecodeError:
        raise not_a_directory(path) from None
    check_directory(directory, path)
    return directory


def _describe(path: str) -> str:
    return f"directory '{clip(path)}'" if path not in ("", ".") else "the root directory"
