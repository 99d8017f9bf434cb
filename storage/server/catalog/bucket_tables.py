"""The tables of a bucket's catalog, and the SQL that SQLite and PostgreSQL share for them.

Both databases have the same three tables:

- The *blobs* table lists each blob that is present, with the serial of its object and the time of its last use.
- The *loose* table lists the objects that may be in the bucket but are not served. An object is loose from before its
  upload until it is recorded, and again from its eviction until it is deleted. So a crash never leaks an object.
- The *state* table has one row, with the totals and the server that may evict.

Uses are recorded coarsely. A use is dated two *grains* ahead, and no other is written while a grain of that is left. So
a blob's time is never before its real last use. It is not evicted until that time has come, which lets any server count
on a blob for a grain after looking it up. Each row carries its own promise, so the servers' grains need not agree.

A subclass supplies the connection, and the statements that change many rows atomically, which the two databases have
to write differently.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from ....common.sql.threads import listed
from ...digests import Digest, Function
from ..blobs.objects import BucketObject
from .interface import PAGE_ENTRIES_MAX, CatalogEntry
from .keys import keys_of_hash, unpack_key

ROWS_MAX = PAGE_ENTRIES_MAX
# An upload has a day in which to be recorded. An hour after that, its object is deleted.
UPLOAD_MICROSECONDS = 24 * 3600 * 10**6
GRACE_MICROSECONDS = 3600 * 10**6
GRAIN_SECONDS_MAX = 30
# A use that is further ahead than this was dated by a wrong clock. It promises nothing, and the next use corrects it.
AHEAD_MICROSECONDS_MAX = (2 * GRAIN_SECONDS_MAX + 5) * 10**6


def covers_use(now: str, keep: str, grain: str) -> str:
    """Returns the condition on which a row needs no writing for a use, given the SQL for these three times."""
    return f"""(used - {now} BETWEEN {grain} + 1 AND {AHEAD_MICROSECONDS_MAX}
        AND ({keep} = 0 OR coalesce(kept_until, 0) > {now} + {keep} + {grain}))"""


class CatalogState(NamedTuple):
    identity: str  # This random name ties the catalog to its bucket.
    blobs: int
    size: int
    losses: int
    evictor: int  # This is the number of the one server that may evict.


class BucketTables(ABC):
    """Each call is atomic and safe to repeat. It names at most ROWS_MAX blobs, and each of them once."""

    # These are the database's names for the three tables, and its expression for the time in microseconds.
    BLOBS: ClassVar[str]
    LOOSE: ClassVar[str]
    STATE: ClassVar[str]
    NOW: ClassVar[str]

    @abstractmethod
    async def use(self, digests: Sequence[Digest], keep: int, grain: int) -> dict[Digest, int]:
        """Records a use of each blob that is present, and returns the serial of its object. Times are microseconds."""

    @abstractmethod
    async def announce(self, objects: Sequence[BucketObject]) -> None:
        """Lists objects as loose, before they are uploaded."""

    @abstractmethod
    async def record(self, objects: Sequence[BucketObject], grain: int) -> tuple[int, CatalogState]:
        """Makes uploaded objects present, and returns how many blobs were new. The other objects stay loose."""

    @abstractmethod
    async def lose(self, objects: Sequence[BucketObject]) -> None:
        """Removes the blobs whose objects turned out to be damaged or gone."""

    @abstractmethod
    async def evict(self, entries: Sequence[CatalogEntry], evictor: int) -> int:
        """Removes the blobs that are unused since they were listed, if `evictor` is the appointed one."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Runs one statement, with `?` for each parameter, and returns its rows."""

    async def state(self) -> CatalogState:
        [row] = await self._execute(f"SELECT identity, blobs, size, losses, evictor FROM {self.STATE}")
        return CatalogState(*row)

    async def appoint(self, evictor: int) -> None:
        await self._execute(f"UPDATE {self.STATE} SET evictor = ?", [evictor])

    async def oldest(self, after: CatalogEntry | None) -> list[CatalogEntry]:
        rows = await self._execute(
            f"""SELECT key, used, serial, coalesce(kept_until, 0) > {self.NOW},
                    used - {self.NOW} BETWEEN 1 AND {AHEAD_MICROSECONDS_MAX}
                FROM {self.BLOBS} WHERE (used, serial) > (CAST(? AS bigint), CAST(? AS bigint))
                ORDER BY used, serial LIMIT {PAGE_ENTRIES_MAX}""",
            (after.used, after.serial) if after else (-1, 0),
        )
        return [
            CatalogEntry(unpack_key(key), used, serial, bool(kept), bool(in_use))
            for key, used, serial, kept, in_use in rows
        ]

    async def with_hash(self, hash_: str, function: Function) -> list[Digest]:
        select = f"SELECT key FROM {self.BLOBS} WHERE key BETWEEN ? AND ?"
        return [unpack_key(key) for (key,) in await self._execute(select, keys_of_hash(hash_, function))]

    async def kept_bytes(self) -> int:
        [(size,)] = await self._execute(f"SELECT sum(size) FROM {self.BLOBS} WHERE kept_until > {self.NOW}")
        return int(size or 0)

    async def garbage(self) -> list[BucketObject]:
        """Returns some of the loose objects that are due to be deleted."""
        rows = await self._execute(f"SELECT key, serial FROM {self.LOOSE} WHERE due <= {self.NOW} LIMIT {ROWS_MAX}")
        return [BucketObject(unpack_key(key), serial) for key, serial in rows]

    async def forget(self, objects: Sequence[BucketObject]) -> None:
        """Stops listing loose objects, after they have been deleted from the bucket."""
        await self._execute(f"DELETE FROM {self.LOOSE} WHERE serial IN {listed(serial for _, serial in objects)}")
