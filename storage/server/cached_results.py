"""Looks up and stores the action cache's entries, and answers from memory when it can."""

import contextlib
import time
from collections.abc import Sequence
from typing import Protocol

from ...common.batching import Batcher
from ...common.errors import MatchyardError
from ...common.limits import MIB
from ...common.lru import LruCache
from .catalog.bloom_filter import BloomFilter

KEYS_PER_QUERY_MAX = 256
RECENT_BYTES_MAX = 16 * MIB
_RECENT_OVERHEAD_BYTES = 250
# With 64 clients whose actions all miss, the filter gives about 10% more actions a second.
_FILTER_BYTES = 4 * MIB


class ResultTable(Protocol):
    """Holds the entries. The caller supplies it, so that it can commit an entry together with data of its own."""

    async def look_up(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Returns the entries that exist. This counts as a use of them."""

    def note_use(self, key: bytes) -> None:
        """Counts a use of an entry that was not looked up."""

    async def stored_after(self, key: bytes, moment: float) -> bytes | None:
        """Returns the entry if it is newer than a result of that moment, and so will outlast it."""

    async def store(self, key: bytes, result: bytes, source: bytes | None) -> None:
        """`source` is a CacheEntrySource."""

    async def store_uses(self) -> None:
        """Brings the entries' times of last use up to date."""

    async def keys_after(self, last: bytes) -> list[bytes]:
        """Returns the next page of all keys, in order."""


class CachedResults:
    """The table's owner may commit an entry to a journal first, and fold it into the table later."""

    def __init__(self, table: ResultTable) -> None:
        self._table = table
        self._unfolded: dict[bytes, tuple[bytes, float]] = {}  # Journalled at that time, and not yet in the table.
        self._filter = BloomFilter(_FILTER_BYTES)
        # Copies of the table's entries, which spare a hit its query. They are kept only while this process is alone.
        self._recent: LruCache[bytes, bytes] = LruCache(RECENT_BYTES_MAX)
        self._changes = 0  # What a query found is not kept if this has moved meanwhile.
        # Lookups that arrive together share one query.
        self._lookups: Batcher[tuple[bytes], dict[bytes, bytes]] = Batcher(self._look_up_all, KEYS_PER_QUERY_MAX)

    async def load_keys(self) -> None:
        """Reads every key, after which a miss needs no query. Call this only if no other process writes the table."""
        with contextlib.suppress(MatchyardError):
            last = b""
            while keys := await self._table.keys_after(last):
                self._filter.add(keys)
                last = keys[-1]
            self._filter.is_complete = True

    def note_journalled(self, results: dict[bytes, bytes]) -> None:
        """Serves these entries from memory until `note_folded` is called."""
        for key, result in results.items():
            self._unfolded[key] = result, time.time()
            self._forget(key)
        self._filter.add(results)

    def note_folded(self) -> None:
        """Says that every journalled entry is now in the table."""
        self._changes += 1
        self._unfolded.clear()

    def note_deleted(self) -> None:
        """Says that entries may have been deleted from the table."""
        self._changes += 1
        self._recent.clear()

    async def get(self, key: bytes) -> bytes | None:
        if (recent := self._recent.get(key)) is not None:
            self._table.note_use(key)
            return recent
        if self._filter.rules_out(key):
            return None
        if unfolded := self._unfolded.get(key):
            result, since = unfolded
            # Unless this process is alone, a client may have stored a newer entry through another replica.
            newer = None if self._filter.is_complete else await self._table.stored_after(key, since)
            return result if newer is None else newer
        return (await self._lookups.submit((key,))).get(key)

    async def put(self, key: bytes, result: bytes, source: bytes | None = None) -> None:
        self._filter.add([key])
        self._forget(key)
        await self._table.store(key, result, source)
        self._unfolded.pop(key, None)
        self._changes += 1
        self._remember(key, result)

    async def store_uses(self) -> None:
        await self._table.store_uses()

    async def _look_up_all(self, requests: list[tuple[bytes]]) -> dict[bytes, bytes]:
        changes = self._changes
        found = await self._table.look_up([key for (key,) in requests])
        if changes == self._changes:
            for key in found.keys() - self._unfolded.keys():
                self._remember(key, found[key])
        return found

    def _remember(self, key: bytes, result: bytes) -> None:
        if self._filter.is_complete:
            self._recent.put(key, result, len(result) + _RECENT_OVERHEAD_BYTES)

    def _forget(self, key: bytes) -> None:
        self._changes += 1
        self._recent.discard(key)
