"""Tells without a query that the disk catalog lacks a blob, as it does the new inputs and outputs of each action."""

from collections.abc import Awaitable, Callable, Collection

from ....common.limits import MIB
from ...digests import Digest
from .bloom_filter import BloomFilter

_BYTES_PER_BLOB = 2
_BYTES_MIN, _BYTES_MAX = MIB, 32 * MIB


class KnownAbsent:
    """A filter cannot forget an evicted blob, so a new one is made whenever the last one is full.

    `hashes_after` returns the next page of the catalog's hashes, in order.
    """

    def __init__(self, hashes_after: Callable[[str], Awaitable[list[str]]]) -> None:
        self._hashes_after = hashes_after
        # The first is in use. A second is being filled.
        self._filters = [BloomFilter(1)]
        self._room = 0

    def covers(self, digests: Collection[Digest]) -> bool:
        """Says whether all of these are certainly absent."""
        rules_out = self._filters[0].rules_out
        return all(rules_out(digest.hash) for digest in digests)

    def note_added(self, digests: Collection[Digest]) -> None:
        """Call this after the commit, so that a filter which is being filled either reads a blob or is told of it."""
        self._room -= len(digests)
        for each in self._filters:
            each.add([digest.hash for digest in digests])

    async def refresh(self, blobs: int) -> None:
        """Makes a new filter if one is due, with room for twice as many blobs as the catalog has."""
        if self._room > 0:
            return
        new = BloomFilter(min(max(2 * blobs * _BYTES_PER_BLOB, _BYTES_MIN), _BYTES_MAX))
        self._filters[1:], last = [new], ""
        while hashes := await self._hashes_after(last):
            new.add(hashes)
            last = hashes[-1]
        new.is_complete = True
        self._filters, self._room = [new], max(new.size_bytes // _BYTES_PER_BLOB - blobs, blobs)
