"""Pins the inputs of actions, so that they are not evicted until they are released.

Pins are reference counts. A pin counts once on its root directory, and a pinned directory counts once on each of its
files and subdirectories, however many pins share it. So a new pin costs only as much as its tree differs from the
trees that are pinned already.

A large tree is pinned from its leaves up, and released from its root down, a step at a time. Between any two steps, a
pinned directory holds everything below it.

Pins live in this process's memory, and they bind only this process's evictor.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from ...common.errors import Exhausted
from ...common.limits import TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.tasks import detach
from ...common.units import format_size
from ..batches import batches_by_length
from ..digests import EMPTY, Digest, MissingBlobs
from ..trees import tree_too_deep, tree_too_large
from .catalog.interface import Catalog
from .messages import EMPTY_DIRECTORY, MessageReader, blobs_of
from .pace import DIRECTORY_ENTRIES, STEP_ENTRIES, Pace, missing_in_steps
from .tree_parsing import ParsedDirectory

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
    # These measure the tree below, once it is expanded.
    entries: int
    depth: int
    holders: int = 1
    # This was the count of losses and doubts when everything below was last seen present.
    checked_at: int = -1


@dataclass(slots=True)
class _Holds:
    """Lists the counts that one call has raised, and has to lower again. `added` is the size that it pinned first."""

    blobs: list[Digest] = field(default_factory=list)
    directories: list[Digest] = field(default_factory=list)
    added: int = 0


class Pins:
    """Implements the evictor's `Claims`. `size` is the total size of the pinned blobs."""

    def __init__(self, catalog: Catalog, messages: MessageReader, turns: asyncio.Lock) -> None:
        self._catalog, self._messages, self._turns = catalog, messages, turns
        # The empty directory takes no room, so it stays pinned. It is the root of every command without inputs.
        self._directories = {empty: _PinnedDirectory(EMPTY_DIRECTORY, 0, 0) for empty in EMPTY.values()}
        self._blobs: dict[Digest, int] = {}
        self.size = self._doubts = 0
        self._awaited_bytes, self._awaited_until = 0, 0.0
        self._lingering: tuple[Digest, asyncio.TimerHandle] | None = None
        self._releasing: set[asyncio.Task[None]] = set()

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._blobs

    def claimed_bytes(self) -> int:
        return self.size + (self._awaited_bytes if time.monotonic() < self._awaited_until else 0)

    async def release_lingering(self) -> None:
        self._end_lingering()
        if self._releasing:
            await asyncio.wait(self._releasing)

    def doubt(self) -> None:
        """Says that pinned blobs may have been evicted by another server, so the next pins look them up again."""
        self._doubts += 1

    async def pin(self, root: Digest, blobs: tuple[Digest, ...], bytes_max: int | None) -> Pin:
        """Pins `blobs` and the tree under `root`.

        Raises `MissingBlobs` if any is absent, and `Exhausted` if all pins together would pass `bytes_max`.
        """
        losses, holds, pace = self._catalog.losses + self._doubts, _Holds(), Pace(self._turns)

        def borrow(digest: Digest) -> bool:
            """Holds a directory that needs no second look, so that it stays pinned during the walk."""
            pinned = self._directories.get(digest)
            if pinned is None or pinned.checked_at != losses:
                return False
            pinned.holders += 1
            holds.directories.append(digest)
            return True

        try:
            directories, missing = ({}, []) if borrow(root) else await self._messages.walk({root: ""}, pace, borrow)
            # The blobs are pinned first and looked up second, so that nothing can be evicted in between.
            if not missing:
                if directories:
                    await self._hold_tree(root, directories, holds, pace)
                holds.added += self._hold(blobs)
                holds.blobs += blobs
                await self._check_room(holds.added, bytes_max)
            if directories or not self._catalog.use_if_known(blobs):
                missing += await missing_in_steps(self._catalog, chain(blobs, blobs_of(directories)), pace)
            if missing:
                await self._claim_room(chain(blobs, blobs_of(directories)), bytes_max, pace)
                raise MissingBlobs(missing)
            for digest in directories:
                self._directories[digest].checked_at = losses
                if pace.is_due(1):
                    await pace.pause()
            del holds.blobs[len(holds.blobs) - len(blobs) :]
            self._directories[root].holders += 1
            return Pin(root, blobs)
        finally:
            self._let_go(holds)

    def release(self, pin: Pin) -> None:
        if pin.released:
            return
        pin.released = True
        self._release(pin.blobs)
        if self._directories[pin.root].entries < LINGERING_ENTRIES_MIN:
            self._let_go(_Holds([], [pin.root]))
        else:
            self._end_lingering()
            self._lingering = pin.root, asyncio.get_running_loop().call_later(LINGER_SECONDS, self._end_lingering)

    def _end_lingering(self) -> None:
        if self._lingering:
            (root, timer), self._lingering = self._lingering, None
            timer.cancel()
            self._let_go(_Holds([], [root]))

    async def _check_room(self, added: int, bytes_max: int | None) -> None:
        if bytes_max is not None and self.size > bytes_max:
            await self.release_lingering()
            if self.size > bytes_max and added:
                raise Exhausted(
                    f"the inputs of this action ({format_size(added)}) and of queued and running actions "
                    f"({format_size(self.size - added)}) would fill the store: try again later, or raise --max-storage"
                )

    async def _claim_room(self, needed: Iterator[Digest], bytes_max: int | None, pace: Pace) -> None:
        """Claims room for a client to upload the missing inputs and try again."""
        seen: set[Digest] = set()
        size = 0
        while some := list(islice(needed, STEP_ENTRIES)):
            size += sum([digest.size for digest in set(some) - seen])
            seen.update(some)
            if pace.is_due(len(some)):
                await pace.pause()
        if self.claimed_bytes() - self.size <= size <= (bytes_max or 0):
            self._awaited_bytes, self._awaited_until = size, time.monotonic() + _RETRY_SECONDS

    async def _hold_tree(
        self, root: Digest, directories: dict[Digest, ParsedDirectory], holds: _Holds, pace: Pace
    ) -> None:
        """Holds each directory after its children. Any that is not in `directories` is held already."""
        stack = [(root, False)]
        while stack:
            digest, has_children = stack.pop()
            if pinned := self._directories.get(digest):
                pinned.holders += 1
                holds.directories.append(digest)
            elif has_children:
                await self._hold_directory(digest, directories[digest], holds, pace)
            else:
                stack.append((digest, True))
                for some in batches_by_length(directories[digest].children, STEP_ENTRIES):
                    stack += [(child, False) for child in some]
                    if pace.is_due(len(some)):
                        await pace.pause()
            if pace.is_due(DIRECTORY_ENTRIES // 2):
                await pace.pause()

    async def _hold_directory(self, digest: Digest, directory: ParsedDirectory, holds: _Holds, pace: Pace) -> None:
        """Pins a directory whose children are held."""
        blobs_before, directories_before = len(holds.blobs), len(holds.directories)
        entries, depth = directory.entries, 0
        for child in directory.children:
            below = self._directories[child]
            below.holders += 1
            holds.directories.append(child)
            entries, depth = entries + below.entries, max(depth, below.depth + 1)
            if pace.is_due(1):
                await pace.pause()
        if depth > TREE_DEPTH_MAX:
            raise tree_too_deep()
        if entries > TREE_ENTRIES_MAX:
            raise tree_too_large()
        for some in batches_by_length(directory.files, STEP_ENTRIES):
            holds.added += self._hold(some)
            holds.blobs += some
            if pace.is_due(len(some)):
                await pace.pause()
        if pinned := self._directories.get(digest):  # Another call has pinned it during a pause.
            pinned.holders += 1
        else:
            # The directory takes these counts over from the call.
            del holds.blobs[blobs_before:], holds.directories[directories_before:]
            self._directories[digest] = _PinnedDirectory(directory, entries, depth)
            holds.added += self._hold([digest])
        holds.directories.append(digest)

    def _let_go(self, holds: _Holds) -> None:
        """Takes the first step at once, and the rest in the background."""
        # Most often, others go on holding the one directory, so that nothing below it changes.
        if not holds.blobs and len(holds.directories) == 1:
            pinned = self._directories[holds.directories[0]]
            if pinned.holders > 1:
                pinned.holders -= 1
                return
        steps, pace = self._releases(holds), Pace(self._turns)

        async def go_on() -> None:
            await pace.pause()
            for entries in steps:
                if pace.is_due(entries):
                    await pace.pause()

        if any(map(pace.is_due, steps)):
            self._releasing.add(task := detach(go_on()))
            task.add_done_callback(self._releasing.discard)

    def _releases(self, holds: _Holds) -> Iterator[int]:
        """Lowers the counts as it is iterated over, and yields how much work it has done."""
        for some in batches_by_length(holds.blobs, STEP_ENTRIES):
            self._release(some)
            yield len(some)
        stack = holds.directories
        while stack:
            pinned = self._directories[digest := stack.pop()]
            pinned.holders -= 1
            if not pinned.holders:
                del self._directories[digest]
                stack += pinned.contents.children
                self._release([digest])
                for some in batches_by_length(pinned.contents.files, STEP_ENTRIES):
                    self._release(some)
                    yield len(some)
            yield 1

    def _hold(self, digests: Iterable[Digest]) -> int:
        """Returns the size of the blobs that were not pinned before."""
        counts, added = self._blobs, 0
        for digest in digests:
            holders = counts.get(digest, 0)
            counts[digest] = holders + 1
            if not holders:
                added += digest.size
        self.size += added
        return added

    def _release(self, digests: Iterable[Digest]) -> None:
        counts = self._blobs
        for digest in digests:
            if holders := counts.pop(digest) - 1:
                counts[digest] = holders
            else:
                self.size -= digest.size
