"""Which blobs queued and running jobs need.

A job counts once on its root, and a directory once on each of its children and files, however many
jobs share it. So a job costs only as much as it differs from those that are already pinned.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ...common.errors import Exhausted
from ...common.limits import TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.units import format_size
from ..digests import Digest, MissingBlobs
from ..store import Store
from .listings import Listing, Messages, too_deep, too_large

# How long room is held for an action that was turned away for missing inputs, while its client uploads them.
_RETRY_SECONDS = 60
# The last large tree stays pinned for a moment, unless room is needed: a build's next action shares most of it.
LINGER_SECONDS = 2.0
LINGERING_ENTRIES_MIN = 1000


@dataclass(slots=True, eq=False)
class Pin:
    root: Digest
    blobs: tuple[Digest, ...]
    released: bool = False


@dataclass(slots=True, eq=False)
class _Pinned:
    listing: Listing
    holders: int = 1
    # The count of losses and doubts when all below was last seen present.
    checked_at: int = -1
    # Entries when expanded, and directories on the longest path down.
    extent: tuple[int, int] = (0, 0)


class Pins:
    def __init__(self, store: Store, messages: Messages) -> None:
        self._store, self._messages = store, messages
        self._directories: dict[Digest, _Pinned] = {}
        self._blobs: dict[Digest, int] = {}
        self.size = self._doubts = 0
        self._awaited_bytes, self._awaited_until = 0, 0.0
        self._lingering: tuple[Digest, asyncio.TimerHandle] | None = None

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._blobs

    def claimed_bytes(self) -> int:
        return self.size + (self._awaited_bytes if time.monotonic() < self._awaited_until else 0)

    def let_go(self) -> None:
        """Of what no job needs any more."""
        if self._lingering:
            (root, timer), self._lingering = self._lingering, None
            timer.cancel()
            self._release_directory(root)

    def doubt(self) -> None:
        """What is pinned may have gone all the same."""
        self._doubts += 1

    async def pin(self, root: Digest, blobs: tuple[Digest, ...], bytes_max: int | None) -> Pin:
        """Pins the tree under `root`, and `blobs`."""
        losses = self._store.losses + self._doubts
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
            listings, missing = ({}, []) if borrow(root) else await self._messages.walk({root: ""}, borrow)
            needed = {*blobs, *listings}
            for listing in listings.values():
                needed.update(listing.files)
            needed = {digest for digest in needed if digest.size or not digest.is_empty}
            if missing:
                raise self._turn_away(needed, missing + await self._store.missing(needed), bytes_max)
            extents: dict[Digest, tuple[int, int]] = {}
            self._measure(root, listings, extents, 0)
            before = self.size
            self._hold_directory(root, listings, extents)
            self._hold(blobs)
            added = self.size - before
        finally:
            for digest in borrowed:
                self._release_directory(digest)

        # Pinned first and looked up second, so that nothing can be evicted in between.
        try:
            if bytes_max is not None and self.size > bytes_max:
                self.let_go()
            if bytes_max is not None and self.size > bytes_max and added:
                raise Exhausted(
                    f"the inputs of this action ({format_size(added)}) and of queued and running jobs "
                    f"({format_size(self.size - added)}) would fill the store: try again later, or raise --max-storage"
                )
            if missing := await self._store.missing(needed):
                raise self._turn_away(needed, missing, bytes_max)
        except BaseException:
            self._release_directory(root)
            self._release(blobs)
            raise
        for digest in listings:
            self._directories[digest].checked_at = losses
        return Pin(root, blobs)

    def release(self, pin: Pin) -> None:
        if pin.released:
            return
        pin.released = True
        self._release(pin.blobs)
        if self._directories[pin.root].extent[0] < LINGERING_ENTRIES_MIN:
            self._release_directory(pin.root)
        else:
            self.let_go()
            self._lingering = pin.root, asyncio.get_running_loop().call_later(LINGER_SECONDS, self.let_go)

    def _turn_away(self, needed: set[Digest], missing: list[Digest], bytes_max: int | None) -> MissingBlobs:
        size = sum(digest.size for digest in needed)
        if self.claimed_bytes() - self.size <= size <= (bytes_max or 0):
            self._awaited_bytes, self._awaited_until = size, time.monotonic() + _RETRY_SECONDS
        return MissingBlobs(dict.fromkeys(missing))

    def _measure(
        self, digest: Digest, listings: dict[Digest, Listing], extents: dict[Digest, tuple[int, int]], level: int
    ) -> tuple[int, int]:
        if level > TREE_DEPTH_MAX:
            raise too_deep()
        if pinned := self._directories.get(digest):
            return pinned.extent
        if digest not in extents:
            entries, depth = listings[digest].entries, 0
            for _, child in listings[digest].directories:
                child_entries, child_depth = self._measure(child, listings, extents, level + 1)
                entries, depth = entries + child_entries, max(depth, child_depth + 1)
            if depth > TREE_DEPTH_MAX:
                raise too_deep()
            if entries > TREE_ENTRIES_MAX:
                raise too_large()
            extents[digest] = entries, depth
        return extents[digest]

    def _hold_directory(
        self, digest: Digest, listings: dict[Digest, Listing], extents: dict[Digest, tuple[int, int]]
    ) -> None:
        if pinned := self._directories.get(digest):
            pinned.holders += 1
            return
        listing = listings[digest]
        self._directories[digest] = _Pinned(listing, extent=extents[digest])
        self._hold((digest, *listing.files))
        for _, child in listing.directories:
            self._hold_directory(child, listings, extents)

    def _release_directory(self, digest: Digest) -> None:
        pinned = self._directories[digest]
        pinned.holders -= 1
        if not pinned.holders:
            del self._directories[digest]
            self._release((digest, *pinned.listing.files))
            for _, child in pinned.listing.directories:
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
