"""Keeps a catalog's blobs within a size limit, by evicting the least recently used ones."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Iterator
from typing import Protocol

from ....common.errors import Exhausted, MatchyardError, NeverFits
from ....common.units import format_size
from ...digests import Digest
from .interface import Catalog
from .result_room import Purpose, PurposeOf, ResultRoom

log = logging.getLogger(__name__)

# Each blob is charged for its place in the catalog, so that a flood of tiny ones is bounded too.
OVERHEAD_BYTES = 128
# A pass evicts down to this share of the limit, so that passes are rare.
_LOW_WATER = 0.9


class Claims(Protocol):
    """Tells the evictor which blobs are pinned."""

    def __contains__(self, digest: Digest, /) -> bool:
        """Returns whether this blob must stay."""

    def claimed_bytes(self) -> int:
        """Returns the room that pinned blobs need, including those that are still to be uploaded."""

    async def release_lingering(self) -> None:
        """Gives up whatever is claimed only in case it is wanted again."""


class NoClaims(frozenset[Digest]):
    def claimed_bytes(self) -> int:
        return 0

    async def release_lingering(self) -> None:
        """There is nothing to give up."""


class _Reservation:
    """Counts bytes as arriving within its block. Every upload makes one, and a generator would cost twice as much."""

    __slots__ = ("_evictor", "_size")

    def __init__(self, evictor: "Evictor", size: int) -> None:
        self._evictor, self._size = evictor, size

    def __enter__(self) -> None:
        self._evictor.arriving += self._size

    def __exit__(self, *_: object) -> None:
        self._evictor.arriving -= self._size


class Evictor:
    """Never evicts a claimed blob. It spares kept blobs while they fill at most half of the room that claims leave."""

    def __init__(self, catalog: Catalog, max_bytes: int, claims: Claims) -> None:
        self._catalog, self._claims = catalog, claims
        self.max_bytes = max_bytes
        self.active = False
        self.evicted = 0
        self.arriving = 0
        self._results = ResultRoom(OVERHEAD_BYTES)
        self._one_pass = asyncio.Lock()

    def set_active(self, active: bool) -> None:
        self.active = active
        self._catalog.set_evicting(active)

    def check_fits(self, digest: Digest) -> None:
        if digest.size + OVERHEAD_BYTES > self.max_bytes:
            raise NeverFits(
                f"blob {digest} is larger than the whole store, {format_size(self.max_bytes)}: raise --max-storage"
            )

    def is_tight(self, size: int, blobs: int) -> bool:
        """Returns whether others would have to be evicted to fit this many new bytes and blobs."""
        return self.active and self._filled() + self.arriving + size + blobs * OVERHEAD_BYTES > self.max_bytes

    async def room(self, size: int, blobs: int = 1) -> contextlib.AbstractContextManager[None]:
        """Makes room for new blobs. The room stays reserved within the context manager that this returns."""
        size += blobs * OVERHEAD_BYTES
        if self.is_tight(size, 0):
            async with self._one_pass:
                if self.is_tight(size, 0) and not await self._evict(size):
                    raise Exhausted(
                        f"no room for {format_size(size)} more in a store of {format_size(self.max_bytes)}, "
                        "beside what queued and running actions need: try again later, or raise --max-storage"
                    )
        return _Reservation(self, size)

    async def room_for(
        self, digests: Collection[Digest], purpose_of: PurposeOf
    ) -> contextlib.AbstractContextManager[None]:
        """Like `room`, but a result goes into the result room if it and the claims would take over half the store."""
        size = sum([digest.size for digest in digests])
        is_crowded = self.active and self._claims.claimed_bytes() + size > self.max_bytes // 2
        if not is_crowded and not self.is_tight(size, len(digests)):
            return _Reservation(self, size + len(digests) * OVERHEAD_BYTES)
        purpose = purpose_of()
        if purpose == Purpose.RESENT_RESULT or (purpose and is_crowded):
            async with self._one_pass:
                if (new := self._results.enter(digests, self.max_bytes)) is not None:
                    with contextlib.ExitStack() as stack:
                        stack.enter_context(self._entering(new))
                        # Older results may have had to leave that room, and now count towards the limit.
                        if self._filled() + self.arriving > self.max_bytes:
                            await self._evict(0)
                        return stack.pop_all()  # type: ignore[return-value]
        return await self.room(size, len(digests))

    async def watch(self) -> None:
        """Runs for ever, and evicts when a lowered limit or other servers' writes have left the catalog too full."""
        while True:
            await asyncio.sleep(0.5)
            try:
                async with self._one_pass:
                    self._results.expire()
                    if self.active and self._filled() > self.max_bytes:
                        await self._evict(0)
            except MatchyardError as error:
                log.debug("eviction has to wait: %s", error)

    @contextlib.contextmanager
    def _entering(self, results: list[Digest]) -> Iterator[None]:
        """Until the catalog lists these blobs, the reservation makes up for `_filled` leaving them out."""
        try:
            with _Reservation(self, sum(digest.size + OVERHEAD_BYTES for digest in results)):
                yield
        except BaseException:
            self._results.leave(results)
            raise

    def _filled(self) -> int:
        return self._catalog.size + self._catalog.blobs * OVERHEAD_BYTES - self._results.size

    async def _is_hopeless(self, wanted: int) -> bool:
        """Returns whether the claimed blobs leave too little room, so that a large write evicts nothing in vain.

        A claim can be on a blob that is absent, so only the claimed blobs that the catalog lists are counted.
        """
        room = self.max_bytes - wanted
        if room >= min(self.max_bytes * _LOW_WATER, self._claims.claimed_bytes()):
            return False
        last = None
        while room >= 0 and (page := await self._catalog.oldest(last)):
            room -= sum(entry.digest.size + OVERHEAD_BYTES for entry in page if entry.digest in self._claims)
            last = page[-1]
        return room < 0

    async def _evict(self, wanted: int) -> bool:
        """Makes one pass, and returns whether `wanted` more bytes fit beside the claimed blobs.

        A blob that is being read or written just now survives the pass. A later pass can evict it.
        """
        catalog, claims = self._catalog, self._claims
        await claims.release_lingering()
        if await self._is_hopeless(wanted):
            return False
        target = min(self.max_bytes * _LOW_WATER, self.max_bytes - wanted - self.arriving)
        kept_excess = await catalog.kept_bytes() - max(0, self.max_bytes - claims.claimed_bytes() - wanted) // 2
        claimed, last, staying = set(), None, 0
        while self._filled() > target and (page := await catalog.oldest(last)) and self.active:
            excess, victims = self._filled() - target, []
            for entry in page:
                if excess <= 0:
                    break
                last, digest = entry, entry.digest
                if digest in self._results:
                    continue
                if digest in claims:
                    claimed.add(digest)
                    staying += digest.size + OVERHEAD_BYTES
                elif not entry.kept or kept_excess > 0:
                    victims.append(entry)
                    excess -= digest.size + OVERHEAD_BYTES
                    kept_excess -= digest.size if entry.kept else 0
            if victims:
                self.evicted += await catalog.evict(victims)
        # Looking the claimed blobs up counts as a use, so the next pass need not step over them again.
        if claimed:
            await catalog.missing(claimed)
        return staying + wanted <= self.max_bytes
