"""Blobs on this machine's disk: small ones within a database, large ones as files.

One thread makes every change, so changes happen in the order in which they were asked for.
What is in memory belongs to the event loop.
"""

import asyncio
import contextlib
import io
import itertools
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..common.errors import MatchyardError, SetupError
from ..common.limits import KIB, MIB
from .batching import Batcher, background, detach
from .digests import Digest, MissingBlobs
from .index import Index
from .recent import Recent, RecentSet
from .shelf import SHARDS, Shelf, sync_path
from .spool import Spool
from .store import CHUNK_BYTES, SMALL_BYTES_MAX, Entry, batches, disk_errors, now, slices

log = logging.getLogger(__name__)
T = TypeVar("T")

INDEX_NAME = "index.sqlite"
_NOTE_SECONDS = 10
_NOTES_MAX = 50_000
# By then the kernel has written a file out by itself, and making sure of it costs little.
_SYNC_AFTER_SECONDS = 40
_TINY_BYTES_MAX = KIB
_ENTRY_BYTES = 330
_ANY_TIME = 2**63 - 1


def _guarded(work: Callable[..., T], *arguments: Any) -> T:
    with disk_errors():
        return work(*arguments)


class LocalStore:
    """A `Store`. Made by `open_local`."""

    def __init__(self, folder: Path, max_bytes: int, fsync: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._index = Index(folder / INDEX_NAME, fsync=fsync, log_bytes=min(max(max_bytes // 32, MIB), 256 * MIB))
        self._shelf = Shelf(folder / "files")
        self._fsync = fsync
        self.incoming = folder / "incoming"
        shutil.rmtree(self.incoming, ignore_errors=True)
        self.incoming.mkdir(exist_ok=True)
        self.blobs, self.size = self._index.totals()
        self.losses = 0

        self._writer = ThreadPoolExecutor(1, "blob-writer")
        self._readers = ThreadPoolExecutor(2, "blob-reader")
        self._files = ThreadPoolExecutor(8, "blob-file")
        self._janitor = ThreadPoolExecutor(1, "blob-janitor")
        self._puts = Batcher(self._commit, items_max=4096)

        # Some of the blobs that are present, and the bytes of some tiny ones.
        self._known: RecentSet[Digest] = RecentSet(60_000)
        self._tiny: Recent[Digest, bytes] = Recent(16 * MIB)
        # Not in the index yet.
        self._used: dict[Digest, int] = {}
        self._kept_until: dict[Digest, int] = {}
        # A blob is either being looked up or written, or being evicted, never both.
        self._held: dict[object, Collection[Digest]] = {}
        self._doomed: set[Digest] = set()
        # Files that the last run did not see safely onto the disk, and this run's, with when each was written.
        self._doubtful = set(self._index.unsynced())
        self._unsynced: dict[Digest, float] = {}
        self._checks: dict[Digest, asyncio.Task[bool]] = {}

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        absent = unknown = self._known.lacking(digests)
        if unknown:
            with self._holding(digests):
                found = await self._find(unknown)
            self._known.update(found)
            absent = list(itertools.filterfalse(set(found).__contains__, unknown))
        if len(absent) < len(digests):
            present = list(itertools.filterfalse(set(absent).__contains__, digests)) if absent else digests
            self._use(present)
            if keep_seconds:
                self._kept_until.update(dict.fromkeys(present, now() + int(keep_seconds * 1e6)))
        return absent

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        found, small, large = {}, [], []
        for digest in digests:
            if digest.size > SMALL_BYTES_MAX:
                large.append(digest)
            elif digest.size <= _TINY_BYTES_MAX and (data := self._tiny.get(digest)):
                found[digest] = data
            elif not self._doomed or digest not in self._doomed:
                small.append(digest)
        if small or large:
            with self._holding(digests):
                for batch in batches(small, 8 * MIB):
                    found |= await self._read_small(batch)
                for digest in set(large).difference(await self.missing(large)):
                    if data := await self._run(self._files, self._shelf.read, digest):
                        found[digest] = data
                    else:
                        await self._is_intact(digest)
        self._use(found)
        return found

    async def stream(self, digest: Digest, start: int, end: int) -> AsyncGenerator[bytes]:
        if digest.size <= SMALL_BYTES_MAX:
            if not (found := await self.get([digest])):
                raise MissingBlobs([digest])
            if start < end:
                yield found[digest][start:end]
            return
        with self._holding([digest]):
            if await self.missing([digest]):
                raise MissingBlobs([digest])
            file = await self._run(self._files, self._open, digest)
        if file is None:
            await self._is_intact(digest)
            raise MissingBlobs([digest])

        def read(offset: int) -> asyncio.Future[bytes]:
            return self._run(self._files, os.pread, file.fileno(), max(0, min(CHUNK_BYTES, end - offset)), offset)

        ahead = read(start)
        try:
            while start < end:
                if not (chunk := await asyncio.shield(ahead)):
                    await self._is_intact(digest)
                    raise MissingBlobs([digest])
                start += len(chunk)
                if start < end:
                    ahead = read(start)
                yield chunk
        finally:
            ahead.add_done_callback(lambda _: file.close())

    async def put(self, blobs: Mapping[Digest, bytes]) -> None:
        small = {digest: data for digest, data in blobs.items() if digest.size <= SMALL_BYTES_MAX}
        if small:
            await self._puts.submit(small)
        if len(small) < len(blobs):
            for digest in await self.missing(blobs.keys() - small.keys()):
                spool = Spool(digest, self.incoming)
                try:
                    await self._run(self._files, spool.write, blobs[digest])
                    await spool.put_into(self)
                finally:
                    self._files.submit(spool.discard)

    async def put_file(self, digest: Digest, path: Path) -> None:
        if self._fsync:
            await self._run(self._files, sync_path, path)
        with self._holding([digest]):
            await self._change(self._place, digest, path)
        self._doubtful.discard(digest)
        if not self._fsync:
            self._unsynced[digest] = time.monotonic()
        self._known.update([digest])
        self._use([digest])

    async def check(self, digests: Collection[Digest]) -> list[Digest]:
        absent = [digest for digest in digests if digest.size > SMALL_BYTES_MAX and not await self._is_intact(digest)]
        for batch in batches((digest for digest in digests if digest.size <= SMALL_BYTES_MAX), 8 * MIB):
            if bad := await self._run(self._readers, self._not_intact, batch):
                await self._drop(bad)
                absent += bad
        return absent

    async def oldest(self, after: Entry | None) -> list[Entry]:
        if after is None:
            await self._note()
        return await self._run(self._readers, self._index.oldest, after)

    async def kept_bytes(self) -> int:
        await self._note()
        return await self._run(self._readers, self._index.kept_bytes)

    def set_evicting(self, evicting: bool) -> None:
        """No other server shares this store."""

    async def evict(self, entries: Sequence[Entry]) -> int:
        used_by = {entry.digest: entry.used for entry in entries if entry.digest not in self._used}
        for held in self._held.values():
            for digest in used_by.keys() & held:
                del used_by[digest]
        return len(await self._remove(used_by))

    async def faults(self) -> list[str]:
        return await self._run(self._readers, self._index.faults)

    def _run(self, threads: Executor, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(threads, _guarded, work, *arguments)

    def _change(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        def change() -> T:
            outcome = work(*arguments)
            self.blobs, self.size = self._index.totals()
            return outcome

        return self._run(self._writer, change)

    @contextlib.contextmanager
    def _holding(self, digests: Collection[Digest]) -> Iterator[None]:
        token = object()
        self._held[token] = digests
        try:
            yield
        finally:
            del self._held[token]

    def _use(self, digests: Collection[Digest]) -> None:
        self._used.update(dict.fromkeys(digests, now()))

    def _remember(self, blobs: Mapping[Digest, bytes]) -> None:
        """Actions, Commands and Directories are mostly tiny, and are read right after they are written."""
        self._known.update(blobs)
        for digest, data in blobs.items():
            if digest.size <= _TINY_BYTES_MAX:
                self._tiny.put(digest, data, _ENTRY_BYTES + digest.size)

    def _forget(self, digest: Digest) -> None:
        self._known.discard(digest)
        self._tiny.discard(digest)

    async def _find(self, digests: list[Digest]) -> list[Digest]:
        if self._doomed:
            digests = [digest for digest in digests if digest not in self._doomed]
        found: list[Digest] = []
        for some in slices(digests, 10_000):
            present, suspects = await self._run(self._readers, self._look_up, some)
            if self._doubtful:
                suspects |= self._doubtful.intersection(present)
            damaged = {digest for digest in suspects if not await self._is_intact(digest)}
            found += itertools.filterfalse(damaged.__contains__, present) if damaged else present
        return found

    def _look_up(self, digests: Sequence[Digest]) -> tuple[list[Digest], set[Digest]]:
        present = self._index.present(digests)
        return present, {d for d in present if d.size > SMALL_BYTES_MAX and not self._shelf.has(d)}

    async def _read_small(self, digests: list[Digest]) -> dict[Digest, bytes]:
        found = await self._run(self._readers, self._index.read, digests)
        if cut := [digest for digest, data in found.items() if len(data) != digest.size]:
            await self._drop(cut)
            found = {digest: data for digest, data in found.items() if len(data) == digest.size}
        if len(found) < len(digests):
            for digest in set(digests).difference(found):
                self._forget(digest)
        self._remember(found)
        return found

    def _open(self, digest: Digest) -> io.FileIO | None:
        with contextlib.suppress(FileNotFoundError):
            return io.FileIO(self._shelf.path(digest)) if self._shelf.has(digest) else None
        return None

    async def _commit(self, requests: list[Mapping[Digest, bytes]]) -> None:
        blobs: dict[Digest, bytes] = {}
        for request in requests:
            blobs.update(request)
        with self._holding(blobs):
            self._use(await self._change(self._index.add, blobs))
        self._remember(blobs)

    def _place(self, digest: Digest, path: Path) -> None:
        if digest not in self._doubtful and self._index.present([digest]) and self._shelf.has(digest):
            return
        self._shelf.place(digest, path, fsync=self._fsync)
        try:
            self._index.add({digest: b""}, unsynced=not self._fsync)
        except sqlite3.Error:
            self._shelf.remove(digest)
            raise

    def _not_intact(self, digests: list[Digest]) -> list[Digest]:
        found = self._index.read(digests)
        return [digest for digest in digests if Digest.of(found.get(digest, b""), digest.function) != digest]

    async def _is_intact(self, digest: Digest) -> bool:
        """Hashes a file, once for all who ask meanwhile, and drops it if it is damaged or gone."""

        async def check() -> bool:
            try:
                if not await self._run(self._files, self._shelf.is_intact, digest):
                    await self._drop([digest])
                    return False
                if digest in self._doubtful:
                    self._doubtful.discard(digest)
                    self._unsynced[digest] = time.monotonic()
                return True
            finally:
                del self._checks[digest]

        if digest not in self._checks:
            self._checks[digest] = detach(check())
        return await asyncio.shield(self._checks[digest])

    async def _drop(self, digests: list[Digest]) -> None:
        for digest in await self._remove(dict.fromkeys(digests, _ANY_TIME)):
            log.warning("blob %s was damaged on disk, and has been dropped", digest)
            self._forget(digest)
            self.losses += 1

    async def _remove(self, used_by: dict[Digest, int]) -> list[Digest]:
        if not used_by:
            return []
        for digest in used_by:
            self._forget(digest)
        self._doomed.update(used_by)
        removal = self._change(self._delete, used_by)
        removal.add_done_callback(lambda _: self._doomed.difference_update(used_by))
        removed = await asyncio.shield(removal)
        self._doubtful.difference_update(removed)
        return removed

    def _delete(self, used_by: dict[Digest, int]) -> list[Digest]:
        removed = self._index.remove(used_by)
        if files := [digest for digest in removed if digest.size > SMALL_BYTES_MAX]:
            for digest in files:
                self._shelf.remove(digest)
            self._index.mark_synced(files)
        return removed

    async def _note(self) -> None:
        """A slice at a time, so that uploads get their turns."""
        for digests in slices(list(self._used), 2000):
            used = {digest: self._used.pop(digest) for digest in digests if digest in self._used}
            kept_until = {digest: self._kept_until.pop(digest) for digest in digests if digest in self._kept_until}
            try:
                await self._run(self._writer, self._index.note, used, kept_until)
            except MatchyardError as error:
                # Reading goes on while the disk is full. Uses wait for room, up to a point.
                log.debug("could not note which blobs were used: %s", error)
                waiting = len(self._used) < _NOTES_MAX
                self._used = used | self._used if waiting else {}
                self._kept_until = kept_until | self._kept_until if waiting else {}
                return

    async def _sync_files(self) -> None:
        before = time.monotonic() - _SYNC_AFTER_SECONDS
        due = dict(itertools.takewhile(lambda item: item[1] < before, self._unsynced.items()))
        for digest in due:
            await self._run(self._janitor, sync_path, self._shelf.path(digest))
        if synced := [digest for digest in due if self._unsynced.pop(digest) == due[digest]]:
            await self._run(self._writer, self._index.mark_synced, synced)

    def _remove_strays(self, shard: str) -> None:
        """A crash between moving a file and committing leaves a file that the index does not know."""
        if files := self._shelf.listed(shard):
            for digest in set(files).difference(self._index.present(files)):
                self._shelf.remove(digest)

    async def maintain(self) -> None:
        shards = list(SHARDS)
        for tick in itertools.count(1):
            await asyncio.sleep(1)
            try:
                if tick % _NOTE_SECONDS == 0 or len(self._used) > _NOTES_MAX:
                    await self._note()
                await self._run(self._janitor, self._index.checkpoint)
                for _ in range(32):
                    if not await self._run(self._writer, self._index.shrink):
                        break
                await self._sync_files()
                for _ in range(min(8, len(shards))):
                    await self._run(self._writer, self._remove_strays, shards.pop())
            except MatchyardError as error:
                log.debug("upkeep of the blob store has to wait: %s", error)

    async def close(self) -> None:
        await self._puts.idle()
        await self._note()
        for threads in (self._files, self._readers, self._janitor, self._writer):
            await asyncio.to_thread(threads.shutdown)
        await asyncio.to_thread(self._index.close)


@contextlib.asynccontextmanager
async def open_local(folder: Path, *, max_bytes: int, fsync: bool) -> AsyncIterator[LocalStore]:
    """The caller makes sure that no other process has `folder` open."""
    try:
        store = await asyncio.to_thread(LocalStore, folder, max_bytes, fsync)
    except OSError as error:
        raise SetupError(f"cannot open the blob store in {folder}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot open the blob store in {folder}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise SetupError(f"the blob store in {folder} is damaged ({error}): restore that folder or remove it") from None
    try:
        async with background(store.maintain()):
            yield store
    finally:
        await store.close()
