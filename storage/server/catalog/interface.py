"""The interface of the catalog, which is the only authority on whether a blob is present.

All state that servers must share in order to serve the same blobs lies behind this interface: presence, the order of
use, how long outputs are kept, and which server may evict. Eviction, pins and the action cache use nothing else.
"""

import time
from collections.abc import AsyncIterator, Collection, Sequence
from typing import NamedTuple, Protocol

from ...digests import Digest, Function

# This many entries make one page of `Catalog.oldest`.
PAGE_ENTRIES_MAX = 2000


class CatalogEntry(NamedTuple):
    """A stored blob's place in the order of use."""

    digest: Digest
    used: int  # The time of its last use, as `now` gives it.
    serial: int  # This orders the blobs that were used at the same time.
    kept: bool  # Whether the time for which a lookup asked to keep it is still running.
    in_use: bool = False  # Whether its last use was dated ahead, to a time that has not come yet.


class Catalog(Protocol):
    """Callers never ask about the empty blob, which is not stored."""

    # These are the number of blobs present, and their total size.
    blobs: int
    size: int
    # This goes up whenever a blob turns out to be gone or damaged. Eviction does not count.
    losses: int
    # This goes up whenever a blob may have gone, unless `use_found` checks each blob anyway.
    removals: int

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        """Returns the blobs that are absent. The others count as used now, and as kept for `keep_seconds`."""

    def use_if_known(self, digests: Collection[Digest], keep_seconds: float = 0) -> bool:
        """Does what `missing` does, if memory alone shows that none is absent. Returns whether it did."""

    def use_found(self, digests: Collection[Digest]) -> bool:
        """Like `use_if_known`, for blobs that were all looked up and found since `removals` last changed."""

    async def with_hash(self, hash_: str, function: Function) -> list[Digest]:
        """Returns the blob that has this hash, if there is one. This does not count as a use."""

    async def oldest(self, after: CatalogEntry | None) -> list[CatalogEntry]:
        """Returns the next page of all blobs, least recently used first."""

    async def kept_bytes(self) -> int:
        """Returns the total size of the blobs that count as kept."""

    def set_evicting(self, evicting: bool) -> None:
        """Starts or stops this server's turn to evict. Of those that share a catalog, only the last to start can."""

    async def evict(self, entries: Sequence[CatalogEntry]) -> int:
        """Removes the blobs that have not been used since they were listed, and returns how many that was."""


def now() -> int:
    """Returns the time as catalogs store it, in microseconds since 1970."""
    return time.time_ns() // 1000


async def pages_by_use(catalog: Catalog) -> AsyncIterator[list[CatalogEntry]]:
    """Lists all blobs, least recently used first. A blob that is used meanwhile can come up again at the end."""
    last = None
    while page := await catalog.oldest(last):
        last = page[-1]
        yield page
