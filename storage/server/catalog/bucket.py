"""The catalog of the blobs in an S3 bucket, which several servers may share.

A blob that was looked up or added within the last grain is answered from memory, because its row keeps every server
from evicting it for that long (see `bucket_tables`). Other lookups go to the tables, where concurrent callers share
their statements. So all servers agree on what is present, but they hear of a damaged blob only at their next poll.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from functools import partial

from ....common.batching import Batcher
from ....common.errors import MatchyardError, Unavailable
from ....common.limits import GIB
from ....common.tasks import background
from ...batches import batches_by_length
from ...digests import Digest, Function
from ..blobs.objects import BucketObject
from .bucket_tables import GRAIN_SECONDS_MAX, ROWS_MAX, BucketTables, CatalogState
from .interface import CatalogEntry

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# A replica that lost its leadership hears of it long before this many polls. So one that is still told to evict by
# then is the real leader, and it takes its turn back.
_POLLS_TO_RECLAIM = 120
_RECENT_BLOBS_MAX = 100_000


def grain_seconds(max_bytes: int) -> int:
    """A store in which every blob is in use cannot evict, so a smaller store records uses more finely."""
    return min(max_bytes // (2 * GIB), GRAIN_SECONDS_MAX)


class _Recent:
    """Holds the answers of statements that began after it was made. They all hold for a grain from then."""

    def __init__(self, seconds: float) -> None:
        self.ends_at = time.monotonic() + seconds
        self.serials: dict[Digest, int] = {}
        self.kept: dict[float, dict[Digest, int]] = {}  # These are the serials of the blobs kept for so many seconds.
        # These may have been uploaded elsewhere since, so they only spare an upload its first lookup.
        self.absent: set[Digest] = set()

    def covering(self, keep_seconds: float) -> dict[Digest, int]:
        return self.kept.setdefault(keep_seconds, {}) if keep_seconds else self.serials


class BucketCatalog:
    """A `Catalog`. It calls `delete` to remove the objects of evicted blobs from the bucket."""

    def __init__(
        self, tables: BucketTables, delete: Callable[[Sequence[BucketObject]], Awaitable[None]], grain_seconds: int
    ) -> None:
        self._tables, self._delete, self._grain_seconds = tables, delete, grain_seconds
        self._latest = _Recent(0)
        self.blobs = self.size = self.losses = self.removals = 0
        # Lookups can share a statement only if they keep their blobs for the same time.
        self._uses: dict[float, Batcher[Sequence[Digest], dict[Digest, int]]] = {}
        self._announcements = Batcher(self._announce_all, ROWS_MAX)
        self._records = Batcher(self._record_all, ROWS_MAX)
        # While this server is to evict, it has a random number. It can evict once the tables name that number.
        self._evictor = 0
        self._appointed = False
        self._polls_since_deposed = 0

    # The `Catalog` interface

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        serials = await self.look_up(digests, keep_seconds)
        return [digest for digest in digests if digest not in serials]

    def use_if_known(self, digests: Collection[Digest], keep_seconds: float = 0) -> bool:
        return all(map(self._recent().covering(keep_seconds).__contains__, digests))

    def use_found(self, digests: Collection[Digest]) -> bool:
        """Another server may have evicted them, so an earlier answer counts only within its grain."""
        return self.use_if_known(digests)

    async def with_hash(self, hash_: str, function: Function) -> list[Digest]:
        return await self._tables.with_hash(hash_, function)

    async def oldest(self, after: CatalogEntry | None) -> list[CatalogEntry]:
        return await self._tables.oldest(after)

    async def kept_bytes(self) -> int:
        return await self._tables.kept_bytes()

    def set_evicting(self, evicting: bool) -> None:
        self._evictor, self._appointed = secrets.randbits(62) + 1 if evicting else 0, False

    async def evict(self, entries: Sequence[CatalogEntry]) -> int:
        await self._appoint()
        # A use of a blob that was listed as in use may have left its row as it was, so the tables could not tell.
        idle = [entry for entry in entries if not entry.in_use]
        evicted = await self._tables.evict(idle, self._evictor) if self._evictor and idle else 0
        if not await self.refresh():
            raise Unavailable("another replica has taken over eviction")
        return evicted

    # What the S3 store needs besides

    async def look_up(self, digests: Collection[Digest], keep_seconds: float = 0) -> dict[Digest, int]:
        """Returns the serial of the object of each blob that is present. Like `missing`, this counts as a use."""
        known = self._recent().covering(keep_seconds)
        found = {digest: known[digest] for digest in digests if digest in known}
        if len(found) == len(digests):
            return found
        if keep_seconds not in self._uses:
            self._uses[keep_seconds] = Batcher(partial(self._use_all, keep_seconds), ROWS_MAX)
        for some in batches_by_length([digest for digest in digests if digest not in found], ROWS_MAX):
            serials = await self._uses[keep_seconds].submit(some)
            found |= {digest: serials[digest] for digest in some if digest in serials}
        return found

    async def worth_adding(self, digests: Collection[Digest]) -> list[Digest]:
        """Like `missing`, but it trusts a recent answer that a blob is absent. Adding a blob twice does no harm."""
        absent = self._recent().absent.intersection(digests)
        return [*absent, *await self.missing([digest for digest in digests if digest not in absent])]

    async def add(self, digests: Sequence[Digest], upload: Callable[[list[BucketObject]], Awaitable[None]]) -> None:
        """Names a new object for each blob, has `upload` write those objects, and then makes the blobs present."""
        for some in batches_by_length(digests, ROWS_MAX):
            objects = [BucketObject(digest, secrets.randbits(63)) for digest in some]
            await self._announcements.submit(objects)
            await upload(objects)
            # A blob that was not recorded has most likely been uploaded by someone else meanwhile.
            if not await self._records.submit(objects) and await self.missing(some):
                raise Unavailable("an upload could not be recorded: send it again")

    async def drop_damaged(self, stored: BucketObject) -> None:
        log.warning("blob %s is damaged or gone in S3, and has been dropped", stored.digest)
        await self._tables.lose([stored])
        await self.refresh()

    async def refresh(self) -> bool:
        """Reads the totals, and returns whether this server is the one that evicts."""
        self._follow(state := await self._tables.state())
        return state.evictor == self._evictor != 0

    async def maintain(self) -> None:
        """Runs for ever. It follows the other servers' changes, and deletes the objects that are no longer served."""
        async with background(self._delete_garbage()):
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                with contextlib.suppress(MatchyardError):
                    await self._appoint()
                    self._polls_since_deposed = 0 if await self.refresh() else self._polls_since_deposed + 1
                    if self._polls_since_deposed > _POLLS_TO_RECLAIM:
                        self._appointed = False

    def _follow(self, state: CatalogState) -> None:
        if state.losses != self.losses:
            self._latest = _Recent(0)
        self.blobs, self.size, self.losses = state.blobs, state.size, state.losses

    def _recent(self) -> _Recent:
        latest = self._latest
        if time.monotonic() >= latest.ends_at or len(latest.serials) + len(latest.absent) > _RECENT_BLOBS_MAX:
            self._latest = _Recent(self._grain_seconds)
        return self._latest

    async def _appoint(self) -> None:
        if (evictor := self._evictor) and not self._appointed:
            await self._tables.appoint(evictor)
            self._appointed, self._polls_since_deposed = evictor == self._evictor, 0

    async def _delete_garbage(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(MatchyardError):
                while self._evictor and (objects := await self._tables.garbage()):
                    await self._delete(objects)
                    await self._tables.forget(objects)

    async def _use_all(self, keep_seconds: float, requests: list[Sequence[Digest]]) -> dict[Digest, int]:
        serials: dict[Digest, int] = {}
        for some in batches_by_length(list(set().union(*requests)), ROWS_MAX):
            recent = self._recent()
            found = await self._tables.use(some, int(keep_seconds * 1e6), self._grain_seconds * 10**6)
            recent.serials |= found
            if keep_seconds:
                recent.covering(keep_seconds).update(found)
            recent.absent.update(some)
            recent.absent.difference_update(found)
            serials |= found
        return serials

    async def _announce_all(self, requests: list[list[BucketObject]]) -> None:
        for some in _statements(requests):
            await self._tables.announce(some)

    async def _record_all(self, requests: list[list[BucketObject]]) -> bool:
        """Returns whether every object was recorded."""
        is_complete = True
        for some in _statements(requests):
            recent = self._recent()
            recorded, state = await self._tables.record(some, self._grain_seconds * 10**6)
            self._follow(state)
            recent.absent.difference_update(digest for digest, _ in some)
            if recorded == len(some):
                recent.serials.update(some)
            else:
                is_complete = False
        return is_complete


def _statements(requests: list[list[BucketObject]]) -> Iterator[Sequence[BucketObject]]:
    """Splits the objects of all requests into as many as one statement takes."""
    return batches_by_length([stored for request in requests for stored in request], ROWS_MAX)
