"""Fetches the Directory messages of an input tree, checks them against the limits, and caches them in parsed form."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...client.blobs import Blobs
from ...common.errors import BadRequest
from ...common.limits import BLOB_BYTES_MAX, GIB, MIB, TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.lru import LruCache
from ...common.text import clip
from ...protos import remote_execution_pb2 as re_pb
from ...storage.digests import Digest, Function
from ...storage.trees import measure_tree, parse_directory
from ..system.files import footprint

ENTRIES_REMEMBERED_MAX = 200_000
# The Directory messages of one level are in memory together.
LEVEL_BYTES_MAX = 512 * MIB
# A protobuf Timestamp can hold these times.
MTIMES_NS = range(-62_135_596_800 * 10**9, 253_402_300_800 * 10**9)
# An input that states no mtime gets the start of 2000. It is not 1970 because a zip file cannot hold a time before
# 1980.
FIXED_MTIME_NS = 946_684_800 * 10**9
# Bazel gives this property to the files of a tool that can be a persistent worker.
TOOL_PROPERTY = "bazel_tool_input"
_NO_TOOLS: frozenset[bytes] = frozenset()


class InputFile(NamedTuple):
    digest: Digest
    mode: int
    mtime_ns: int


class ParsedDirectory(NamedTuple):
    files: dict[bytes, InputFile]
    links: dict[bytes, bytes]
    folders: dict[bytes, Digest]
    # This holds the mtime of each symlink, and under "." the mtime of the folder itself.
    mtimes_ns: dict[bytes, int]
    disk_bytes: int
    # These are the names of the files and symlinks that have TOOL_PROPERTY.
    tools: frozenset[bytes]

    @property
    def entries(self) -> int:
        return len(self.files) + len(self.links) + len(self.folders)


class InputTree(NamedTuple):
    """An action's input root, with every Directory below it."""

    root: Digest
    directories: dict[Digest, ParsedDirectory]
    # These totals count a Directory once for each place where it occurs.
    entries: int
    disk_bytes: int


def _file(node: re_pb.FileNode, function: Function) -> InputFile:
    digest = Digest.from_proto(node.digest, function)
    if digest.size > BLOB_BYTES_MAX:
        raise BadRequest(f"input '{clip(node.name)}' is over the limit of {BLOB_BYTES_MAX // GIB} GiB for one file")
    mode, mtime_ns = 0o755 if node.is_executable else 0o644, FIXED_MTIME_NS
    if node.HasField("node_properties"):
        properties = node.node_properties
        if properties.HasField("unix_mode"):
            mode = properties.unix_mode.value & 0o777
        mtime_ns = _mtime_ns(properties, node.name)
    return InputFile(digest, mode, mtime_ns)


def _mtime_ns(properties: re_pb.NodeProperties, name: str) -> int:
    if not properties.HasField("mtime"):
        return FIXED_MTIME_NS
    if (mtime_ns := properties.mtime.seconds * 10**9 + properties.mtime.nanos) not in MTIMES_NS:
        raise BadRequest(f"input '{clip(name)}' has an mtime outside the years 1 to 9999")
    return mtime_ns


def _parse(data: bytes, path: str, function: Function) -> ParsedDirectory:
    directory = parse_directory(data, path)
    for link in directory.symlinks:
        if not link.target or "\0" in link.target:
            raise BadRequest(f"input symlink '{clip(_join(path, link.name))}' has no usable target")
    files = {node.name.encode(): _file(node, function) for node in directory.files}
    return ParsedDirectory(
        files,
        {node.name.encode(): node.target.encode() for node in directory.symlinks},
        {node.name.encode(): Digest.from_proto(node.digest, function) for node in directory.directories},
        {b".": _mtime_ns(directory.node_properties, path or ".")}
        | {node.name.encode(): _mtime_ns(node.node_properties, node.name) for node in directory.symlinks},
        footprint(1) + sum(footprint(file.digest.size) for file in files.values()),
        _tools_in(directory) if TOOL_PROPERTY.encode() in data else _NO_TOOLS,
    )


def _tools_in(directory: re_pb.Directory) -> frozenset[bytes]:
    nodes: list[re_pb.FileNode | re_pb.SymlinkNode] = [*directory.files, *directory.symlinks]
    return frozenset(
        node.name.encode() for node in nodes for one in node.node_properties.properties if one.name == TOOL_PROPERTY
    )


def _join(folder: str, name: str) -> str:
    """Joins a path for an error message, and cuts it to the length that a message shows."""
    return (f"{folder}/{name}" if folder else name)[:100]


def _too_deep() -> BadRequest:
    return BadRequest(f"the input tree nests more than {TREE_DEPTH_MAX} folders deep")


def _too_many() -> BadRequest:
    return BadRequest(f"the input tree has more than {TREE_ENTRIES_MAX:,} files and folders")


class DirectoryCache:
    """Remembers parsed Directory messages from one action to the next. It is thread-safe.

    For a tree of 10,000 files, that cuts the CPU time of `fetch` from 89 ms to 0.6 ms.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: LruCache[Digest, ParsedDirectory] = LruCache(ENTRIES_REMEMBERED_MAX)

    def fetch(self, blobs: Blobs, root: Digest, also: Sequence[Digest]) -> tuple[InputTree, dict[Digest, bytes]]:
        """Returns the tree at `root`, and the contents of the blobs in `also`.

        It reads once for each level of the tree that has a Directory which is not cached. The blobs in `also` are read
        with the first level.
        """
        directories: dict[Digest, ParsedDirectory] = {}
        others: dict[Digest, bytes] = {}
        unknown = self._descend({root: ""}, directories)
        for _ in range(TREE_DEPTH_MAX + 2):
            if not (unknown or also):
                return _measured(root, directories), others
            if sum(digest.size for digest in unknown) > LEVEL_BYTES_MAX:
                raise BadRequest(f"the input tree's Directory messages are over {LEVEL_BYTES_MAX // MIB} MiB")
            found = blobs.read_many([*also, *unknown])
            others |= {digest: found[digest] for digest in also}
            fresh = {digest: _parse(found[digest], path, digest.function) for digest, path in unknown.items()}
            unknown, also = self._descend(unknown, directories, fresh), ()
            self._remember(fresh)
            if sum(directory.entries for directory in directories.values()) > TREE_ENTRIES_MAX:
                raise _too_many()
        raise _too_deep()

    def _descend(
        self,
        paths: dict[Digest, str],
        directories: dict[Digest, ParsedDirectory],
        fresh: dict[Digest, ParsedDirectory] | None = None,
    ) -> dict[Digest, str]:
        """Adds every known Directory at or below `paths` to `directories`, and returns the unknown ones."""
        unknown: dict[Digest, str] = {}
        pending = list(paths.items())
        with self._lock:
            while pending:
                digest, path = pending.pop()
                if digest in directories:
                    continue
                if not (directory := self._known.get(digest) or (fresh or {}).get(digest)):
                    unknown[digest] = path
                    continue
                directories[digest] = directory
                pending += [(child, _join(path, name.decode())) for name, child in directory.folders.items()]
        return unknown

    def _remember(self, fresh: dict[Digest, ParsedDirectory]) -> None:
        with self._lock:
            for digest, directory in fresh.items():
                self._known.put(digest, directory, directory.entries + 2)


def _measured(root: Digest, directories: dict[Digest, ParsedDirectory]) -> InputTree:
    def contents(digest: Digest) -> tuple[int, int, Iterable[Digest]]:
        directory = directories[digest]
        return directory.entries, directory.disk_bytes, directory.folders.values()

    size = measure_tree(root, contents, too_deep=_too_deep, too_large=_too_many)
    return InputTree(root, directories, size.entries, size.bytes)
