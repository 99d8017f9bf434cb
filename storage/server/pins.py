"""Pins the inputs of actions, so that they are not evicted until they are released.

Pins are reference counts. A pin counts once on its root directory, and a pinned directory counts once on each of its
files and subdirectories, however many pins share it. So a new pin costs only as much as its tree differs from the
trees that are pinned already.

Pins live in this process's memory, and they bind only this process's evictor.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ...common.errors import Exhausted
from ...common.units import format_size
from ..digests import Digest, MissingBlobs
from ..trees import TreeSize, measure_tree
from .catalog.interface import Catalog
from .messages import MessageReader, ParsedDirectory

# When an action is refused for missing inputs, room is claimed for this long while its client uploads them.
_RETRY_SECONDS = 60
# The last large tree to be released stays pinned for a moment, unless room is needed, because a build's next action
# shares most of it.
LINGER_SECONDS = 2.0
LINGERING_ENTRIES_MIN = 1000


@dataclass(slots=True, eq=False)
class Pin:
    """Stands for one action's pinned inputs, until it is given to `release`."""

    root: Digest
    blobs: tuple[Digest, ...]
    released: bool = False


@dataclass(slots=True, eq=False)
class _PinnedDirectory:
    contents: ParsedDirectory
    size: TreeSize
    holders: int = 1
    # This was the count of losses and doubts when everything below was last seen present.
    checked_at: int = -1


class Pins:
    """Implements the evictor's `Claims`. `size` is the total size of the pinned blobs."""

    def __init__(self, catalog: Catalog, messages: MessageReader) -> None:
        self._catalog, self._messages = catalog, messages
        self._directories: dict[Digest, _PinnedDirectory] = {}
        self._blobs: dict[Digest, int] = {}
        self.size = self._doubts = 0
        self._awaited_bytes, self._awaited_until = 0, 0.0
        self._lingering: tuple[Digest, asyncio.TimerHandle] | None = None

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._blobs

    def claimed_bytes(self) -> int:
        return self.size + (self._awaited_bytes if time.monotonic() < self._awaited_until else 0)

    def release_lingering(self) -> None:
        if self._lingering:
            (root, timer), self._lingering = self._lingering, None
            timer.cancel()
            self._release_directory(root)

    def doubt(self) -> None:
        """Says that pinned blobs may have been evicted by another server, so the next pins look them up again."""
        self._doubts += 1

    async def pin(self, root: Digest, blobs: tuple[Digest, ...], bytes_max: int | None) -> Pin:
        """Pins `blobs` and the tree under `root`.

        Raises `MissingBlobs` if any is absent, and `Exhausted` if all pins together would pass `bytes_max`.
        """
        losses = self._catalog.losses + self._doubts
        borrowed: list[Digest] = []

        def borrow(digest: Digest) -> bool:
            """Holds a directory that needs no second look, so that it stays pinned during the walk."""
            pinned = self._directories.get(digest)
            if pinned is None or pinned.checked_at != losses:
                return False
            pinned.holders += 1
            borrowed.append(digest)
            return True

        try:
            directories, missing = ({}, []) if borrow(root) else await self._messages.walk({root: ""}, borrow)
            needed = {*blobs, *directories}
            for directory in directories.values():
                needed.update(directory.files)
            needed = {digest for digest in needed if digest.size or not digest.is_empty}
            if missing:
                raise self._refuse(needed, missing + await self._catalog.missing(needed), bytes_max)
            sizes = {digest: self._directories[digest].size for digest in borrowed}
            measure_tree(root, lambda digest: _own_size(directories[digest]), sizes=sizes)
            before = self.size
            self._hold_directory(root, directories, sizes)
            self._hold(blobs)
            added = self.size - before
        finally:
            for digest in borrowed:
                self._release_directory(digest)

        # The blobs are pinned first and looked up second, so that nothing can be evicted in between.
        try:
            if bytes_max is not None and self.size > bytes_max:
                self.release_lingering()
            if bytes_max is not None and self.size > bytes_max and added:
                raise Exhausted(
                    f"the inputs of this action ({format_size(added)}) and of queued and running actions "
                    f"({format_size(self.size - added)}) would fill the store: try again later, or raise --max-storage"
                )
            if missing := await self._catalog.missing(needed):
                raise self._refuse(needed, missing, bytes_max)
        except BaseException:
            self._release_directory(root)
            self._release(blobs)
            raise
        for digest in directories:
            self._directories[digest].checked_at = losses
        return Pin(root, blobs)

    def release(self, pin: Pin) -> None:
        if pin.released:
            return
        pin.released = True
        self._release(pin.blobs)
        if self._directories[pin.root].size.entries < LINGERING_ENTRIES_MIN:
            self._release_directory(pin.root)
        else:
            self.release_lingering()
            self._lingering = pin.root, asyncio.get_running_loop().call_later(LINGER_SECONDS, self.release_lingering)

    def _refuse(self, needed: set[Digest], missing: list[Digest], bytes_max: int | None) -> MissingBlobs:
        """Returns the error for missing inputs, and claims room for the client to upload them and try again."""
        size = sum(digest.size for digest in needed)
        if self.claimed_bytes() - self.size <= size <= (bytes_max or 0):
            self._awaited_bytes, self._awaited_until = size, time.monotonic() + _RETRY_SECONDS
        return MissingBlobs(dict.fromkeys(missing))

    def _hold_directory(
        self, digest: Digest, directories: dict[Digest, ParsedDirectory], sizes: dict[Digest, TreeSize]
    ) -> None:
        if pinned := self._directories.get(digest):
            pinned.holders += 1
            return
        directory = directories[digest]
        self._directories[digest] = _PinnedDirectory(directory, sizes[digest])
        self._hold((digest, *directory.files))
        for _, child in directory.directories:
            self._hold_directory(child, directories, sizes)

    def _release_directory(self, digest: Digest) -> None:
        pinned = self._directories[digest]
        pinned.holders -= 1
        if not pinned.holders:
            del self._directories[digest]
            self._release((digest, *pinned.contents.files))
            for _, child in pinned.contents.directories:
                self._release_directory(child)

    def _hold(self, digests: Iterable[Digest]) -> None:
        counts = self._blobs
        for digest in digests:
            holders = counts.get(digest, 0)
            counts[digest] = holders + 1
            if not holders:
                self.size += digest.size

    def _release(self, digests: Iterable[Digest]) -> None:
        counts = self._blobs
        for digest in digests:
            if holders := counts.pop(digest) - 1:
                counts[digest] = holders
            else:
                self.size -= digest.size


def _own_size(directory: ParsedDirectory) -> tuple[int, int, list[Digest]]:
    """Describes a directory for `measure_tree`. Bytes are left out, because `Pins` counts each blob only once."""
    return directory.entries, 0, [child for _, child in directory.directories]
