"""Reads and parses the blobs that hold REAPI messages, and caches what it parsed.

Each blob is hashed before it is parsed, so that no action is ever built on a damaged one.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from ...common.errors import BadRequest
from ...common.limits import CARRIED_BYTES_MAX, KIB, MESSAGE_BYTES_MAX, MIB, TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.lru import LruCache
from ...common.units import format_size
from ...protos import remote_execution_pb2 as re_pb
from ..batches import batches_by_size
from ..digests import Digest, digests_from_protos
from ..trees import parse_directory, tree_too_deep, tree_too_large
from .stores.interface import BlobStore

T = TypeVar("T")

TREE_BYTES_MAX = 256 * MIB
# Up to this size, parsing on the event loop takes less time than handing the work to a thread.
_INLINE_BYTES_MAX = 64 * KIB


class ParsedDirectory(NamedTuple):
    """Holds what the server needs to know of one Directory message."""

    files: tuple[Digest, ...]  # Each appears once, and the empty blob is left out.
    directories: tuple[tuple[str, Digest], ...]
    entries: int


_EMPTY_DIRECTORY = ParsedDirectory((), (), 0)


def _files(directory: re_pb.Directory, parent: Digest) -> set[Digest]:
    digests = digests_from_protos([node.digest for node in directory.files], parent.function)
    return {digest for digest in digests if digest.size or not digest.is_empty}


def _parse_directory(digest: Digest, data: bytes, path: str) -> ParsedDirectory:
    directory = parse_directory(data, path)
    children = {node.name: Digest.from_proto(node.digest, digest.function) for node in directory.directories}
    entries = len(directory.files) + len(children) + len(directory.symlinks)
    return ParsedDirectory(tuple(_files(directory, digest)), tuple(children.items()), entries)


def _tree_files(digest: Digest, data: bytes) -> tuple[Digest, ...]:
    try:
        tree = re_pb.Tree.FromString(data)
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Tree message") from None
    files: set[Digest] = set()
    for directory in (tree.root, *tree.children):
        files |= _files(directory, digest)
        if len(files) > TREE_ENTRIES_MAX:
            raise tree_too_large()
    return tuple(files)


class MessageReader:
    """A cached answer says what a blob holds, not that the store still has it."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        # These two caches are weighed in entries, and the third in bytes.
        self._directories: LruCache[Digest, ParsedDirectory] = LruCache(200_000)
        self._trees: LruCache[Digest, tuple[Digest, ...]] = LruCache(50_000)
        self._small: LruCache[Digest, bytes] = LruCache(8 * MIB)

    def at_hand(self, digest: Digest) -> bytes | None:
        """Returns the bytes of a small Command or Directory that was read lately."""
        return self._small.get(digest)

    def parsed_directory(self, digest: Digest) -> ParsedDirectory | None:
        """Returns what a Directory holds, if it was read lately."""
        return self._directories.peek(digest)

    async def parse(
        self,
        digests: Collection[Digest],
        parse: Callable[[Digest, bytes], T],
        kind: str,
        bytes_max: int = MESSAGE_BYTES_MAX,
    ) -> dict[Digest, T]:
        """Parses blobs that hold messages of type `kind`, and leaves out the missing and the damaged."""

        def parse_intact(blobs: dict[Digest, bytes]) -> dict[Digest, T]:
            return {d: parse(d, data) for d, data in blobs.items() if Digest.of(data, d.function) == d}

        parsed = {}
        for digest in digests:
            if digest.size > bytes_max:
                raise BadRequest(f"the {kind} {digest} is over the limit of {format_size(bytes_max)}")
            if digest.is_empty:
                parsed[digest] = parse(digest, b"")
        for batch in batches_by_size([digest for digest in digests if digest.size], 4 * MIB):
            blobs = await self._store.get(batch)
            inline = sum(map(len, blobs.values())) <= _INLINE_BYTES_MAX
            intact = parse_intact(blobs) if inline else await asyncio.to_thread(parse_intact, blobs)
            if len(intact) < len(blobs):
                await self._store.check(blobs.keys() - intact.keys())
            parsed |= intact
            for digest in intact if kind in ("Command", "Directory") else ():
                if digest.size <= CARRIED_BYTES_MAX // 2:
                    self._small.put(digest, blobs[digest], digest.size + 300)
        return parsed

    async def _read_directories(self, paths: Mapping[Digest, str]) -> dict[Digest, ParsedDirectory]:
        found, unread = {}, []
        for digest in paths:
            if directory := _EMPTY_DIRECTORY if digest.is_empty else self._directories.get(digest):
                found[digest] = directory
            else:
                unread.append(digest)
        if unread:
            read = await self.parse(
                unread, lambda digest, data: _parse_directory(digest, data, paths[digest]), "Directory"
            )
            for digest, directory in read.items():
                self._directories.put(digest, directory, directory.entries + 10)
            found |= read
        return found

    async def tree_files(self, digest: Digest) -> tuple[Digest, ...] | None:
        """Returns the files that a Tree message names, or None if the Tree is missing."""
        if (files := self._trees.get(digest)) is None:
            files = (await self.parse([digest], _tree_files, "Tree", TREE_BYTES_MAX)).get(digest)
            if files is not None:
                self._trees.put(digest, files, len(files) + 10)
        return files

    async def walk(
        self, roots: Mapping[Digest, str], skip: Callable[[Digest], bool] = lambda _: False
    ) -> tuple[dict[Digest, ParsedDirectory], list[Digest]]:
        """Returns each distinct directory from `roots` down, and the ones that are missing.

        `roots` gives each root a path for error messages. The walk does not enter a directory that `skip` accepts.
        """
        found: dict[Digest, ParsedDirectory] = {}
        missing: list[Digest] = []
        seen, entries, level = set(roots), 0, roots
        for _ in range(TREE_DEPTH_MAX + 1):
            paths = {digest: path for digest, path in level.items() if not skip(digest)}
            below: dict[Digest, str] = {}
            for batch in batches_by_size(paths, 4 * MIB):
                directories = await self._read_directories({digest: paths[digest] for digest in batch})
                missing += (digest for digest in batch if digest not in directories)
                found |= directories
                for digest, directory in directories.items():
                    entries += directory.entries
                    for name, child in directory.directories:
                        if child not in seen:
                            seen.add(child)
                            # The path is only for error messages, which show no more than this.
                            below[child] = f"{paths[digest]}/{name}".lstrip("/")[:100]
                if entries > TREE_ENTRIES_MAX:
                    raise tree_too_large()
            if not below:
                return found, missing
            level = below
        raise tree_too_deep()
