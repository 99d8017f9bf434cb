"""The catalog of the blobs in an S3 bucket, which several servers may share.

Every lookup goes to the tables, so all servers agree on what is present. Concurrent callers share their statements.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from ....common.batching import Batcher
from ....common.errors import MatchyardError, Unavailable
from ....common.tasks import background
from ...batches import batches_by_length
from ...digests import Digest
from ..blobs.objects import BucketObject
from .bucket_tables import ROWS_MAX, BucketTables
from .interface import CatalogEntry

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 0.5
# A replica that lost its leadership hears of it long before this many polls. So one that is still told to evict by
# then is the real leader, and it takes its turn back.
_POLLS_TO_RECLAIM = 120


class BucketCatalog:
    """A `Catalog`. It calls `delete` to remove the objects of evicted blobs from the bucket."""

    def __init__(self, tables: BucketTables, delete: Callable[[Sequence[BucketObject]], Awaitable[None]]) -> None:
        self._tables, self._delete = tables, delete
        self.blobs = self.size = self.losses = 0
        # Lookups can share a statement only if they keep their blobs for the same time.
        self._uses: dict[float, Batcher[Sequence[Digest], dict[Digest, int]]] = {}
        self._announcements = Batcher(partial(_for_all, tables.announce), ROWS_MAX)
        self._records = Batcher(self._record_all, ROWS_MAX)
        # While this server is to evict, it has a random number. It can evict once the tables name that number.
        self._evictor = 0
        self._appointed = False
        self._polls_since_deposed = 0

    # The `Catalog` interface

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        serials = await self.look_up(digests, keep_seconds)
        return [digest for digest in digests if digest not in serials]

    async def oldest(self, after: CatalogEntry | None) -> list[CatalogEntry]:
        return await self._tables.oldest(after)

    async def kept_bytes(self) -> int:
        return await self._tables.kept_bytes()

    def set_evicting(self, evicting: bool) -> None:
        self._evictor, self._appointed = secrets.randbits(62) + 1 if evicting else 0, False

    async def evict(self, entries: Sequence[CatalogEntry]) -> int:
        await self._appoint()
        evicted = await self._tables.evict(entries, self._evictor) if self._evictor else 0
        if not await self.refresh():
            raise Unavailable("another replica has taken over eviction")
        return evicted

    # What the S3 store needs besides

    async def look_up(self, digests: Collection[Digest], keep_seconds: float = 0) -> dict[Digest, int]:
        """Returns the serial of the object of each blob that is present. Like `missing`, this counts as a use."""
        if keep_seconds not in self._uses:
            self._uses[keep_seconds] = Batcher(partial(self._use_all, int(keep_seconds * 1e6)), ROWS_MAX)
        found: dict[Digest, int] = {}
        for some in batches_by_length(list(digests), ROWS_MAX):
            serials = await self._uses[keep_seconds].submit(some)
            found |= {digest: serials[digest] for digest in some if digest in serials}
        return found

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
        state = await self._tables.state()
        self.blobs, self.size, self.losses = state.blobs, state.size, state.losses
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

    async def _use_all(self, keep_microseconds: int, requests: list[Sequence[Digest]]) -> dict[Digest, int]:
        serials: dict[Digest, int] = {}
        for some in batches_by_length(list(set().union(*requests)), ROWS_MAX):
            serials |= await self._tables.use(some, keep_microseconds)
        return serials

    async def _record_all(self, requests: list[list[BucketObject]]) -> bool:
        """Returns whether every object was recorded."""
        recorded = sum(await _for_all(self._tables.record, requests))
        await self.refresh()
        return recorded == sum(map(len, requests))


async def _for_all(
    call: Callable[[Sequence[BucketObject]], Awaitable[T]], requests: list[list[BucketObject]]
) -> list[T]:
    """Passes the objects of all requests to `call`, as many at a time as one statement takes."""
    objects = [stored for request in requests for stored in request]
    return [await call(some) for some in batches_by_length(objects, ROWS_MAX)]
