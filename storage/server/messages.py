"""Reads and parses the blobs that hold REAPI messages, and caches what it parsed.

Each blob is hashed before it is parsed, so that no action is ever built on a damaged one.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import TypeVar

from ...common.errors import BadRequest
from ...common.limits import CARRIED_BYTES_MAX, MESSAGE_BYTES_MAX, MIB, TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.lru import LruCache
from ...common.units import format_size
from ..batches import batches_by_size
from ..digests import Digest
from ..trees import tree_too_deep, tree_too_large
from .pace import DIRECTORY_ENTRIES, STEP_ENTRIES, Pace
from .stores.interface import BlobStore
from .tree_parsing import ENTRY_BYTES, ParsedDirectory, read_directory, read_tree_files

T = TypeVar("T")

TREE_BYTES_MAX = 256 * MIB
# This much is read and hashed in one step. A larger blob is hashed on a thread.
_BATCH_BYTES = MIB
EMPTY_DIRECTORY = ParsedDirectory((), (), (), 0)


def blobs_of(directories: Mapping[Digest, ParsedDirectory]) -> Iterator[Digest]:
    """Lists the directories and their files. A file may come up more than once."""
    return chain(directories, chain.from_iterable(directory.files for directory in directories.values()))


def _batches(digests: Iterable[Digest]) -> Iterator[list[Digest]]:
    return batches_by_size(digests, _BATCH_BYTES, length_max=STEP_ENTRIES // 4)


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
        self, digests: Collection[Digest], parse: Callable[[Digest, bytes], T], kind: str, pace: Pace
    ) -> dict[Digest, T]:
        """Parses blobs that hold messages of type `kind`, and leaves out the missing and the damaged."""
        parsed = {}
        for batch in _batches(digests):
            for digest, data in (await self.read_intact(batch, kind)).items():
                is_large = digest.size > _BATCH_BYTES
                parsed[digest] = await asyncio.to_thread(parse, digest, data) if is_large else parse(digest, data)
                if pace.is_due(DIRECTORY_ENTRIES + digest.size // ENTRY_BYTES):
                    await pace.pause()
        return parsed

    async def tree_files(self, digest: Digest, pace: Pace) -> tuple[Digest, ...] | None:
        """Returns the files that a Tree message names, or None if the Tree is missing."""
        if (files := self._trees.get(digest)) is None:
            if (data := (await self.read_intact([digest], "Tree", TREE_BYTES_MAX)).get(digest)) is None:
                return None
            files = await read_tree_files(digest, data, pace)
            self._trees.put(digest, files, len(files) + 10)
        return files

    async def walk(
        self, roots: Mapping[Digest, str], pace: Pace, skip: Callable[[Digest], bool] = lambda _: False
    ) -> tuple[dict[Digest, ParsedDirectory], list[Digest]]:
        """Returns each distinct directory from `roots` down, and the ones that are missing.

        `roots` gives each root a path for error messages. The walk does not enter a directory that `skip` accepts.
        """
        found: dict[Digest, ParsedDirectory] = {}
        missing: list[Digest] = []
        seen, entries, level = set(roots), 0, roots
        for _ in range(TREE_DEPTH_MAX + 1):
            below: dict[Digest, str] = {}
            for batch in _batches(level):
                paths = {digest: level[digest] for digest in batch if not skip(digest)}
                directories = await self._read_directories(paths, pace)
                missing += (digest for digest in paths if digest not in directories)
                found |= directories
                for digest, directory in directories.items():
                    entries += directory.entries
                    for name, child in zip(directory.names, directory.children, strict=True):
                        if child not in seen:
                            seen.add(child)
                            # The path is only for error messages, which show no more than this.
                            below[child] = f"{paths[digest]}/{name}".lstrip("/")[:100]
                        if pace.is_due(1):
                            await pace.pause()
                if entries > TREE_ENTRIES_MAX:
                    raise tree_too_large()
                if pace.is_due(len(batch)):
                    await pace.pause()
            if not below:
                return found, missing
            level = below
        raise tree_too_deep()

    async def _read_directories(self, paths: Mapping[Digest, str], pace: Pace) -> dict[Digest, ParsedDirectory]:
        found, unread = {}, []
        for digest in paths:
            if directory := EMPTY_DIRECTORY if digest.is_empty else self._directories.get(digest):
                found[digest] = directory
            else:
                unread.append(digest)
        if unread:
            for digest, data in (await self.read_intact(unread, "Directory")).items():
                directory = found[digest] = await read_directory(digest, data, paths[digest], pace)
                self._directories.put(digest, directory, directory.entries + 10)
        return found

    async def read_intact(
        self, batch: list[Digest], kind: str, bytes_max: int = MESSAGE_BYTES_MAX
    ) -> dict[Digest, bytes]:
        intact, damaged = {}, []
        for digest in batch:
            if digest.size > bytes_max:
                raise BadRequest(f"the {kind} {digest} is over the limit of {format_size(bytes_max)}")
            if digest.is_empty:
                intact[digest] = b""
        stored = [digest for digest in batch if digest.size]
        for digest, data in (await self._store.get(stored)).items() if stored else ():
            is_large, function = digest.size > _BATCH_BYTES, digest.function
            if digest != (
                await asyncio.to_thread(Digest.of, data, function) if is_large else Digest.of(data, function)
            ):
                damaged.append(digest)
                continue
            intact[digest] = data
            if digest.size <= CARRIED_BYTES_MAX // 2 and kind in ("Command", "Directory"):
                self._small.put(digest, data, digest.size + 300)
        if damaged:
            await self._store.check(damaged)
        return intact
