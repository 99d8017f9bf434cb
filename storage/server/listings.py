"""Reading the messages that blobs hold. Each is hashed first, so that no action is built on a damaged one."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from ...common.errors import BadRequest
from ...common.limits import CARRIED_BYTES_MAX, KIB, MESSAGE_BYTES_MAX, MIB, TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.units import format_size
from ...protos import remote_execution_pb2 as re_pb
from ..digests import Digest, digests_from_protos
from ..recent import Recent
from ..store import Store, batches
from ..trees import parse_directory

T = TypeVar("T")

TREE_BYTES_MAX = 256 * MIB
# Less than this is parsed faster than a thread can be asked to.
_INLINE_BYTES_MAX = 64 * KIB


class Listing(NamedTuple):
    """One Directory, without what only a bot needs."""

    # Each once, and without the empty blob.
    files: tuple[Digest, ...]
    directories: tuple[tuple[str, Digest], ...]
    entries: int


_NOTHING = Listing((), (), 0)


def too_deep() -> BadRequest:
    return BadRequest(f"the tree is more than {TREE_DEPTH_MAX} directories deep")


def too_large() -> BadRequest:
    return BadRequest(f"the tree expands to more than {TREE_ENTRIES_MAX:,} files, directories and links")


def _files(directory: re_pb.Directory, parent: Digest) -> set[Digest]:
    digests = digests_from_protos([node.digest for node in directory.files], parent.function)
    return {digest for digest in digests if digest.size or not digest.is_empty}


def _listing(digest: Digest, data: bytes, path: str) -> Listing:
    directory = parse_directory(data, path)
    children = {node.name: Digest.from_proto(node.digest, digest.function) for node in directory.directories}
    entries = len(directory.files) + len(children) + len(directory.symlinks)
    return Listing(tuple(_files(directory, digest)), tuple(children.items()), entries)


def _tree_files(digest: Digest, data: bytes) -> tuple[Digest, ...]:
    try:
        tree = re_pb.Tree.FromString(data)
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Tree message") from None
    files: set[Digest] = set()
    for directory in (tree.root, *tree.children):
        files |= _files(directory, digest)
        if len(files) > TREE_ENTRIES_MAX:
            raise too_large()
    return tuple(files)


class Messages:
    """A cached answer says what a blob holds, not that the store still has it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Weighed in entries.
        self._listings: Recent[Digest, Listing] = Recent(200_000)
        self._trees: Recent[Digest, tuple[Digest, ...]] = Recent(50_000)
        self._small: Recent[Digest, bytes] = Recent(8 * MIB)

    def at_hand(self, digest: Digest) -> bytes | None:
        """The bytes of a small Command or Directory that was read lately."""
        return self._small.get(digest)

    async def parse(
        self,
        digests: Collection[Digest],
        parse: Callable[[Digest, bytes], T],
        kind: str,
        bytes_max: int = MESSAGE_BYTES_MAX,
    ) -> dict[Digest, T]:
        """Leaves out what is missing or damaged."""

        def parse_intact(blobs: dict[Digest, bytes]) -> dict[Digest, T]:
            return {d: parse(d, data) for d, data in blobs.items() if Digest.of(data, d.function) == d}

        parsed = {}
        for digest in digests:
            if digest.size > bytes_max:
                raise BadRequest(f"the {kind} {digest} is over the limit of {format_size(bytes_max)}")
            if digest.is_empty:
                parsed[digest] = parse(digest, b"")
        for batch in batches([digest for digest in digests if digest.size], 4 * MIB):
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

    async def listings(self, paths: Mapping[Digest, str]) -> dict[Digest, Listing]:
        found, unread = {}, []
        for digest in paths:
            if listing := _NOTHING if digest.is_empty else self._listings.get(digest):
                found[digest] = listing
            else:
                unread.append(digest)
        if unread:
            read = await self.parse(unread, lambda digest, data: _listing(digest, data, paths[digest]), "Directory")
            for digest, listing in read.items():
                self._listings.put(digest, listing, listing.entries + 10)
            found |= read
        return found

    async def tree_files(self, digest: Digest) -> tuple[Digest, ...] | None:
        if (files := self._trees.get(digest)) is None:
            files = (await self.parse([digest], _tree_files, "Tree", TREE_BYTES_MAX)).get(digest)
            if files is not None:
                self._trees.put(digest, files, len(files) + 10)
        return files

    async def walk(
        self, roots: Mapping[Digest, str], skip: Callable[[Digest], bool] = lambda _: False
    ) -> tuple[dict[Digest, Listing], list[Digest]]:
        """Each distinct directory from `roots` down, and those that are missing."""
        found: dict[Digest, Listing] = {}
        missing: list[Digest] = []
        seen, entries, level = set(roots), 0, roots
        for _ in range(TREE_DEPTH_MAX + 1):
            paths = {digest: path for digest, path in level.items() if not skip(digest)}
            below: dict[Digest, str] = {}
            for batch in batches(paths, 4 * MIB):
                listings = await self.listings({digest: paths[digest] for digest in batch})
                missing += (digest for digest in batch if digest not in listings)
                found |= listings
                for digest, listing in listings.items():
                    entries += listing.entries
                    for name, child in listing.directories:
                        if child not in seen:
                            seen.add(child)
                            # Only for messages, which show no more than this.
                            below[child] = f"{paths[digest]}/{name}".lstrip("/")[:100]
                if entries > TREE_ENTRIES_MAX:
                    raise too_large()
            if not below:
                return found, missing
            level = below
        raise too_deep()
