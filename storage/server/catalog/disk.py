"""The catalog of the blobs on this machine's disk, for one process.

It keeps its tables and the blob files consistent with each other, through crashes too. One thread makes every change,
so changes happen in the order in which they were asked for. The state in memory belongs to the event loop.

Because no other process shares the folder, it may remember which blobs are present and write uses down only every few
seconds. Several processes on one folder would need a catalog that does neither, as the one for a bucket does.
"""

import asyncio
import contextlib
import itertools
import logging
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any, TypeVar

from ....common.batching import Batcher
from ....common.errors import MatchyardError, Unavailable
from ....common.sql.threads import ConnectionThreads
from ....common.tasks import background, detach
from ...batches import batches_by_length
from ...digests import Digest, Function
from ..blobs.disk_io import DiskThreads
from ..blobs.files import SHARDS, BlobFiles, sync_path
from ..blobs.sizes import SMALL_BYTES_MAX
from .disk_tables import DiskTables
from .interface import CatalogEntry
from .known_absent import KnownAbsent
from .known_present import KnownPresent
from .unrecorded_uses import UnrecordedUses

log = logging.getLogger(__name__)
T = TypeVar("T")

# Uses are written down this often, or sooner once this many are waiting.
_RECORD_USES_SECONDS = 10
_UNRECORDED_USES_MAX = 50_000
# By then the kernel has written a file out by itself, and making sure of it costs little.
_SYNC_AFTER_SECONDS = 40
_ANY_TIME = 2**63 - 1
# Lookups and reads of up to this many blobs share a query with those that arrive at the same time.
_SHARED_LOOKUP_MAX, _SHARED_READ_MAX = 256, 8


class _TableThreads(ConnectionThreads):
    def call(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return self.run(lambda _: work(*arguments))


class DiskCatalog:
    """A `Catalog`. `on_gone` is told of each blob that can no longer be counted on."""

    def __init__(self, tables: DiskTables, files: BlobFiles, *, fsync: bool, on_gone: Callable[[Digest], None]) -> None:
        self._tables, self._files, self._fsync, self._on_gone = tables, files, fsync, on_gone
        self.blobs, self.size = tables.totals
        self.losses = self.removals = 0

        self._writer = _TableThreads("blob-writer", [tables], confirm=tables.check)
        self._readers = _TableThreads("blob-reader", [tables, tables])
        self._checkers = DiskThreads(8, "blob-checker")
        self._janitor = _TableThreads("blob-janitor", [tables])
        self._small_lookups = Batcher(self._look_up_together, 4 * _SHARED_LOOKUP_MAX)
        self._small_reads = Batcher(self._read_together, 4 * _SHARED_READ_MAX)

        self._known = KnownPresent()
        self._absent = KnownAbsent(lambda last: self._readers.call(tables.hashes_after, last))
        self.uses = UnrecordedUses()
        # A blob that is being looked up, read or written is held. Eviction never starts to remove a held blob.
        self._held: dict[object, Collection[Digest]] = {}
        self._being_removed: set[Digest] = set()
        # The last run did not see these files safely onto the disk, so each is hashed before its first use.
        self._unverified = tables.unsynced_at_start
        # These files of this run are still to be synced. Each comes with the time at which it was written.
        self._unsynced: dict[Digest, float] = {}
        self._checks: dict[Digest, asyncio.Task[bool]] = {}

    # The `Catalog` interface

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        present, others = self.split_known(digests)
        if others and (len(others) > _SHARED_LOOKUP_MAX or not self._absent.covers(others)):
            with self.holding(digests):
                found = await self._find(others)
            self._known.update(found)
            present += found
            others = list(filterfalse(set(found).__contains__, others))
        self.uses.note(present, keep_seconds)
        return others

    def use_if_known(self, digests: Collection[Digest], keep_seconds: float = 0) -> bool:
        if is_known := not (self._tables.trouble or self._known.split(digests)[1]):
            self.uses.note(digests, keep_seconds)
        return is_known

    def use_found(self, digests: Collection[Digest]) -> bool:
        if is_sound := not self._tables.trouble:
            self.uses.note(digests)
        return is_sound

    async def with_hash(self, hash_: str, function: Function) -> list[Digest]:
        return await self._readers.call(self._tables.with_hash, hash_, function)

    async def oldest(self, after: CatalogEntry | None) -> list[CatalogEntry]:
        if after is None:
            await self._record_uses()
        return await self._readers.call(self._tables.oldest, after)

    async def kept_bytes(self) -> int:
        await self._record_uses()
        return await self._readers.call(self._tables.kept_bytes)

    def set_evicting(self, evicting: bool) -> None:
        """No other server shares this catalog, so there are no turns to take."""

    async def evict(self, entries: Sequence[CatalogEntry]) -> int:
        used = self.uses.latest()
        used_by = {entry.digest: entry.used for entry in entries if entry.digest not in used}
        for held in self._held.values():
            for digest in used_by.keys() & held:
                del used_by[digest]
        return len(await self._remove(used_by))

    # What the disk store needs besides

    @contextlib.contextmanager
    def holding(self, digests: Collection[Digest]) -> Iterator[None]:
        """Keeps the blobs from being evicted within the block."""
        token = object()
        self._held[token] = digests
        try:
            yield
        finally:
            del self._held[token]

    def split_known(self, digests: Iterable[Digest]) -> tuple[list[Digest], list[Digest]]:
        """Returns the blobs that are known to be present without a query, and the others."""
        if trouble := self._tables.trouble:
            raise Unavailable(trouble)
        return self._known.split(digests)

    async def add_packed(self, blobs: Mapping[Digest, bytes]) -> None:
        """Stores small blobs in one commit."""
        self.uses.note(await self._add(blobs, self._tables.add, blobs))
        self._known.update(blobs)

    async def add_file(self, digest: Digest, path: Path) -> None:
        """Moves the file of a large blob into its place, unless a sound copy is there already."""
        await self._add([digest], self._place_file, digest, path)
        self._unverified.discard(digest)
        if not self._fsync:
            self._unsynced[digest] = time.monotonic()
        self._known.update([digest])
        self.uses.note([digest])

    async def read_packed(self, digests: list[Digest]) -> dict[Digest, bytes]:
        """Returns the small blobs that are present, and drops any of the wrong size. The caller is `holding` them."""
        if not (digests := self._not_being_removed(digests)):
            return {}
        if len(digests) > _SHARED_READ_MAX:
            found = await self._readers.call(self._tables.read, digests)
        else:
            shared = await self._small_reads.submit(digests)
            found = {digest: shared[digest] for digest in digests if digest in shared}
        if truncated := [digest for digest, data in found.items() if len(data) != digest.size]:
            await self._drop_damaged(truncated)
            found = {digest: data for digest, data in found.items() if len(data) == digest.size}
        if len(found) < len(digests):
            for digest in set(digests).difference(found):
                if not self._absent.covers([digest]):  # Or it was never here, so nothing remembers it.
                    self._forget(digest)
        self._known.update(found)
        return found

    async def check_packed(self, digests: list[Digest]) -> list[Digest]:
        """Hashes small blobs and drops the damaged ones. Returns those that are now absent."""

        def not_intact() -> list[Digest]:
            found = self._tables.read(digests)
            return [digest for digest in digests if Digest.of(found.get(digest, b""), digest.function) != digest]

        absent = await self._readers.call(not_intact)
        await self._drop_damaged(absent)
        return absent

    async def check_file(self, digest: Digest) -> bool:
        """Hashes a large blob, drops it if it is damaged or gone, and returns whether it is intact.

        All who ask while the file is being hashed share the answer.
        """

        async def check() -> bool:
            try:
                if not await self._checkers.run(self._files.is_intact, digest):
                    await self._drop_damaged([digest])
                    return False
                if digest in self._unverified:
                    self._unverified.discard(digest)
                    self._unsynced[digest] = time.monotonic()
                return True
            finally:
                del self._checks[digest]

        if digest not in self._checks:
            self._checks[digest] = detach(check())
        return await asyncio.shield(self._checks[digest])

    async def faults(self) -> list[str]:
        """Returns what is wrong with the database's own structure."""
        return await self._readers.call(self._tables.faults)

    async def maintain(self) -> None:
        """Runs for ever. It records uses, gives free pages back, syncs files, and sweeps each shard once."""
        async with background(self._keep_filter()):
            await self._keep_tables()

    async def close(self) -> None:
        await self._record_uses()
        await asyncio.to_thread(self._checkers.shutdown)
        for threads in (self._readers, self._janitor, self._writer):
            await threads.close()
        await asyncio.to_thread(self._tables.release)

    # Lookups

    def _not_being_removed(self, digests: list[Digest]) -> list[Digest]:
        return list(filterfalse(self._being_removed.__contains__, digests)) if self._being_removed else digests

    async def _find(self, digests: list[Digest]) -> list[Digest]:
        found: list[Digest] = []
        for some in batches_by_length(self._not_being_removed(digests), 10_000):
            if len(some) > _SHARED_LOOKUP_MAX:
                present, suspects = await self._readers.call(self._look_up, some)
            else:
                listed, doubted = await self._small_lookups.submit(some)
                present, suspects = list(listed.intersection(some)), doubted.intersection(some)
            if self._unverified:
                suspects |= self._unverified.intersection(present)
            damaged = {digest for digest in suspects if not await self.check_file(digest)}
            found += filterfalse(damaged.__contains__, present) if damaged else present
        return found

    async def _look_up_together(self, requests: list[Sequence[Digest]]) -> tuple[set[Digest], set[Digest]]:
        present, suspects = await self._readers.call(self._look_up, list(set().union(*requests)))
        return set(present), suspects

    def _read_together(self, requests: list[list[Digest]]) -> asyncio.Future[dict[Digest, bytes]]:
        return self._readers.call(self._tables.read, list(set().union(*requests)))

    def _look_up(self, digests: Sequence[Digest]) -> tuple[list[Digest], set[Digest]]:
        """Returns the blobs that the tables list, and those of them whose file is gone or has the wrong size."""
        present = self._tables.present(digests)
        return present, {d for d in present if d.size > SMALL_BYTES_MAX and not self._files.has(d)}

    def _forget(self, digest: Digest) -> None:
        self.removals += 1
        self._known.discard(digest)
        self._on_gone(digest)

    # Changes

    async def _add(self, digests: Collection[Digest], work: Callable[..., T], *arguments: Any) -> T:
        try:
            with self.holding(digests):
                return await self._change(work, *arguments)
        finally:
            self._absent.note_added(digests)

    def _change(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Runs `work` on the writer's thread, and then takes the new totals."""

        def change() -> T:
            outcome = work(*arguments)
            self.blobs, self.size = self._tables.totals
            return outcome

        return self._writer.call(change)

    def _place_file(self, digest: Digest, path: Path) -> None:
        if digest not in self._unverified and self._tables.present([digest]) and self._files.has(digest):
            return
        self._files.place(digest, path, fsync=self._fsync)
        try:
            self._tables.add({digest: b""}, unsynced=not self._fsync)
        except (sqlite3.Error, Unavailable):
            self._files.remove(digest)
            raise

    async def _drop_damaged(self, digests: list[Digest]) -> None:
        for digest in await self._remove(dict.fromkeys(digests, _ANY_TIME)):
            log.warning("blob %s was damaged on disk, and has been dropped", digest)
            self._forget(digest)
            self.losses += 1

    async def _remove(self, used_by: dict[Digest, int]) -> list[Digest]:
        """Removes each blob that was last used at or before its time, and returns the removed ones."""
        if not used_by:
            return []
        for digest in used_by:
            self._forget(digest)
        self._being_removed.update(used_by)
        removal = self._change(self._delete, used_by)
        removal.add_done_callback(lambda _: self._being_removed.difference_update(used_by))
        removed = await asyncio.shield(removal)
        self._unverified.difference_update(removed)
        return removed

    def _delete(self, used_by: dict[Digest, int]) -> list[Digest]:
        removed = self._tables.remove(used_by)
        if large := [digest for digest in removed if digest.size > SMALL_BYTES_MAX]:
            for digest in large:
                self._files.remove(digest)
            self._tables.mark_synced(large)
        return removed

    # Upkeep

    async def _keep_tables(self) -> None:
        shards = list(SHARDS)
        for tick in itertools.count(1):
            await asyncio.sleep(1)
            try:
                await self._watch()
                if tick % _RECORD_USES_SECONDS == 0 or len(self.uses.latest()) > _UNRECORDED_USES_MAX:
                    await self._record_uses()
                await self._janitor.call(self._tables.checkpoint)
                for _ in range(32):
                    if not await self._writer.call(self._tables.shrink):
                        break
                await self._sync_files()
                for _ in range(min(8, len(shards))):
                    await self._writer.call(self._remove_stray_files, shards.pop())
            except MatchyardError as error:
                log.debug("upkeep of the blob store has to wait: %s", error)

    async def _keep_filter(self) -> None:
        while True:
            with contextlib.suppress(MatchyardError):
                await self._absent.refresh(self.blobs)
            await asyncio.sleep(10)

    async def _watch(self) -> None:
        """Notices what has been deleted under the server."""
        if await self._writer.call(self._files.take_losses):
            log.warning("a folder of blobs has been deleted: they count as missing, so clients will upload them again")
            self._known = KnownPresent()
            self.losses += 1
            self.removals += 1
        await self._writer.call(self._tables.watch)

    async def _record_uses(self) -> None:
        """Writes the waiting uses to the tables in several commits, so that uploads get their turns in between."""
        uses = self.uses
        for digests in batches_by_length(list(uses.latest()), 2000):
            used, kept_until = uses.take(digests)
            try:
                await self._writer.call(self._tables.record_uses, used, kept_until)
            except MatchyardError as error:
                # Reading goes on while the disk is full. The uses wait for room, unless there are too many of them.
                log.debug("could not record which blobs were used: %s", error)
                if len(uses.latest()) < _UNRECORDED_USES_MAX:
                    uses.put_back(used, kept_until)
                else:
                    uses.take(list(uses.latest()))
                return

    async def _sync_files(self) -> None:
        before = time.monotonic() - _SYNC_AFTER_SECONDS
        due = dict(itertools.takewhile(lambda item: item[1] < before, self._unsynced.items()))
        for digest in due:
            await self._janitor.call(sync_path, self._files.path(digest))
        if synced := [digest for digest in due if self._unsynced.pop(digest) == due[digest]]:
            await self._writer.call(self._tables.mark_synced, synced)

    def _remove_stray_files(self, shard: str) -> None:
        """A crash between moving a file into place and committing leaves a file that the tables do not list."""
        if found := self._files.in_shard(shard):
            for digest in set(found).difference(self._tables.present(found)):
                self._files.remove(digest)
