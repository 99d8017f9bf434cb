"""Keeping a store within its size, least recently used first."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Protocol

from ..common.errors import Exhausted, MatchyardError
from ..common.units import format_size
from .digests import Digest
from .store import Store

log = logging.getLogger(__name__)

# What the index spends on a blob, so that a flood of tiny ones is bounded too.
OVERHEAD_BYTES = 128
# A pass frees more than it must, so that passes are rare.
_LOW_WATER = 0.9


class Claims(Protocol):
    def __contains__(self, digest: Digest, /) -> bool:
        """Whether this blob must stay."""

    def claimed_bytes(self) -> int:
        """The room that jobs need."""

    def let_go(self) -> None:
        """Gives up whatever is claimed only in case it is wanted again."""


class NoClaims(frozenset[Digest]):
    def claimed_bytes(self) -> int:
        return 0

    def let_go(self) -> None:
        """There is nothing to give up."""


class Evictor:
    """Claimed blobs always stay. Kept ones stay while they fill at most half of the room that is left."""

    def __init__(self, store: Store, max_bytes: int, claims: Claims) -> None:
        self._store, self._claims = store, claims
        self.max_bytes = max_bytes
        self.active = False
        self.evicted = 0
        self._arriving = 0
        self._one_pass = asyncio.Lock()

    def set_active(self, active: bool) -> None:
        self.active = active
        self._store.set_evicting(active)

    def check_fits(self, digest: Digest) -> None:
        if digest.size + OVERHEAD_BYTES > self.max_bytes:
            raise Exhausted(
                f"blob {digest} is larger than the whole store, {format_size(self.max_bytes)}: raise --max-storage"
            )

    def is_tight(self, size: int, blobs: int) -> bool:
        """Whether so many new bytes and blobs would have to evict others."""
        return self.active and self._filled() + self._arriving + size + blobs * OVERHEAD_BYTES > self.max_bytes

    async def room(self, size: int, blobs: int = 1) -> contextlib.AbstractContextManager[None]:
        """Makes room for new blobs. Write them within what this returns."""
        size += blobs * OVERHEAD_BYTES
        if self.is_tight(size, 0):
            async with self._one_pass:
                if self.is_tight(size, 0) and not await self._evict(size):
                    raise Exhausted(
                        f"no room for {format_size(size)} more in a store of {format_size(self.max_bytes)}, "
                        "beside what queued and running jobs need: try again later, or raise --max-storage"
                    )
        return self._reserved(size)

    async def watch(self) -> None:
        """Catches what `room` does not: a lowered limit, and other servers' writes."""
        while True:
            await asyncio.sleep(0.5)
            try:
                async with self._one_pass:
                    if self.active and self._filled() > self.max_bytes:
                        await self._evict(0)
            except MatchyardError as error:
                log.debug("eviction has to wait: %s", error)

    @contextlib.contextmanager
    def _reserved(self, size: int) -> Iterator[None]:
        self._arriving += size
        try:
            yield
        finally:
            self._arriving -= size

    def _filled(self) -> int:
        return self._store.size + self._store.blobs * OVERHEAD_BYTES

    async def _is_hopeless(self, wanted: int) -> bool:
        """Keeps a large write from emptying the store only to be refused. A claim alone may be on an absent blob."""
        room = self.max_bytes - wanted
        if room >= min(self.max_bytes * _LOW_WATER, self._claims.claimed_bytes()):
            return False
        last = None
        while room >= 0 and (page := await self._store.oldest(last)):
            room -= sum(entry.digest.size + OVERHEAD_BYTES for entry in page if entry.digest in self._claims)
            last = page[-1]
        return room < 0

    async def _evict(self, wanted: int) -> bool:
        """Whether `wanted` more bytes fit beside what is claimed. What is only in use just now can go later."""
        store, claims = self._store, self._claims
        claims.let_go()
        if await self._is_hopeless(wanted):
            return False
        target = min(self.max_bytes * _LOW_WATER, self.max_bytes - wanted - self._arriving)
        kept_excess = await store.kept_bytes() - max(0, self.max_bytes - claims.claimed_bytes() - wanted) // 2
        claimed, last, staying = set(), None, 0
        while self._filled() > target and (page := await store.oldest(last)) and self.active:
            excess, victims = self._filled() - target, []
            for entry in page:
                if excess <= 0:
                    break
                last, digest = entry, entry.digest
                if digest in claims:
                    claimed.add(digest)
                    staying += digest.size + OVERHEAD_BYTES
                elif not entry.kept or kept_excess > 0:
                    victims.append(entry)
                    excess -= digest.size + OVERHEAD_BYTES
                    kept_excess -= digest.size if entry.kept else 0
            if victims:
                self.evicted += await store.evict(victims)
        # They are in use now, and the next pass need not step over them again.
        if claimed:
            await store.missing(claimed)
        return staying + wanted <= self.max_bytes
