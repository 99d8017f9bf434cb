"""Stores blobs on this machine's disk. Small ones are packed into the catalog's database, and large ones are files."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping
from pathlib import Path

from ....common.batching import Batcher
from ....common.budget import SMALL_PIECE_BYTES, HasRoom
from ....common.errors import SetupError
from ....common.health import Fault
from ....common.limits import KIB, MIB
from ....common.lru import LruCache
from ....common.tasks import background
from ...batches import batches_by_size
from ...digests import Digest, MissingBlobs
from ..blobs.disk_io import DiskThreads, is_disk_full
from ..blobs.files import BlobFiles, sync_path
from ..blobs.incoming import IncomingBlob
from ..blobs.sizes import CHUNK_BYTES, CHUNK_COPIES, SMALL_BYTES_MAX
from ..catalog.disk import DiskCatalog
from ..catalog.disk_tables import DiskTables
from .interface import put_incoming

CATALOG_FILE_NAME = "index.sqlite"
# Blobs up to this size are cached in memory. Most Actions, Commands and Directories are that small, and the server
# reads them right after they are written.
_TINY_BYTES_MAX = KIB
# Blobs up to this size have a cache of their own, which holds outputs between a bot's upload and a client's read.
_CACHED_BYTES_MAX = 32 * KIB
# A read of more blobs than this fetches a whole tree, which would only push the outputs out of that cache.
_CACHED_READ_MAX = 100
_CACHED_OVERHEAD_BYTES = 400
_READ_BYTES_MAX = 8 * MIB


class DiskStore:
    """A `BlobStore`. It is made by `open_disk_store`."""

    def __init__(self, tables: DiskTables, files: BlobFiles, incoming: Path, fsync: bool) -> None:
        self._files, self.incoming, self._fsync = files, incoming, fsync
        self._tiny: LruCache[Digest, bytes] = LruCache(16 * MIB)
        self._medium: LruCache[Digest, bytes] = LruCache(24 * MIB)
        self.catalog = DiskCatalog(tables, files, fsync=fsync, on_gone=self._uncache)
        self._threads = DiskThreads(8, "blob-file")
        self._small_puts = Batcher(self._commit_small, items_max=4096)

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        found, small, large = {}, [], []
        for digest in digests:
            if digest.size > SMALL_BYTES_MAX:
                large.append(digest)
            elif data := (self._tiny if digest.size <= _TINY_BYTES_MAX else self._medium).get(digest):
                found[digest] = data
            else:
                small.append(digest)
        if small or large:
            with self.catalog.holding(digests):
                for batch in batches_by_size(small, _READ_BYTES_MAX):
                    packed = await self.catalog.read_packed(batch)
                    self._cache(packed, _CACHED_BYTES_MAX if len(digests) <= _CACHED_READ_MAX else _TINY_BYTES_MAX)
                    found |= packed
                for digest in set(large).difference(await self.catalog.missing(large)) if large else ():
                    if data := await self._threads.run(self._files.read, digest):
                        found[digest] = data
                    else:
                        await self.catalog.check_file(digest)
        self.catalog.uses.note(found)
        return found

    async def stream(self, digest: Digest, start: int, end: int, has_room: HasRoom) -> AsyncGenerator[bytes]:
        # Once the file is open, evicting the blob no longer disturbs the read.
        with self.catalog.holding([digest]):
            if await self.catalog.missing([digest]):
                raise MissingBlobs([digest])
            file = await self._threads.run(self._files.open, digest)
        if file is None:
            await self.catalog.check_file(digest)
            raise MissingBlobs([digest])

        def read(offset: int) -> asyncio.Future[bytes]:
            size = max(0, min(CHUNK_BYTES, end - offset))
            if size > SMALL_PIECE_BYTES and not has_room(CHUNK_COPIES * size):
                size = SMALL_PIECE_BYTES
            return self._threads.run(os.pread, file.fileno(), size, offset)

        ahead = read(start)
        try:
            while start < end:
                if not (chunk := await asyncio.shield(ahead)):
                    await self.catalog.check_file(digest)
                    raise MissingBlobs([digest])
                start += len(chunk)
                if start < end:
                    ahead = read(start)
                yield chunk
        finally:
            ahead.add_done_callback(lambda _: file.close())

    async def put(self, blobs: Mapping[Digest, bytes]) -> None:
        small = {digest: data for digest, data in blobs.items() if digest.size <= SMALL_BYTES_MAX}
        known, new = self.catalog.split_known(small)
        if known:
            self.catalog.uses.note(small)
        if new:
            await self._small_puts.submit({digest: small[digest] for digest in new} if known else small)
        if len(small) < len(blobs):
            for digest in await self.catalog.missing(blobs.keys() - small.keys()):
                blob = IncomingBlob(digest, self.incoming)
                try:
                    await self._threads.run(blob.write, blobs[digest])
                    await put_incoming(self, blob)
                finally:
                    self._threads.submit(blob.discard)

    async def put_file(self, digest: Digest, path: Path) -> None:
        if self._fsync:
            await self._threads.run(sync_path, path)
        await self.catalog.add_file(digest, path)

    async def check(self, digests: Collection[Digest]) -> list[Digest]:
        absent = [d for d in digests if d.size > SMALL_BYTES_MAX and not await self.catalog.check_file(d)]
        for batch in batches_by_size((d for d in digests if d.size <= SMALL_BYTES_MAX), _READ_BYTES_MAX):
            absent += await self.catalog.check_packed(batch)
        return absent

    async def close(self) -> None:
        await self._small_puts.idle()
        await asyncio.to_thread(self._threads.shutdown)
        await self.catalog.close()

    async def _commit_small(self, requests: list[Mapping[Digest, bytes]]) -> None:
        blobs: dict[Digest, bytes] = {}
        for request in requests:
            blobs.update(request)
        await self.catalog.add_packed(blobs)
        self._cache(blobs, _CACHED_BYTES_MAX)

    def _cache(self, blobs: Mapping[Digest, bytes], bytes_max: int) -> None:
        for digest, data in blobs.items():
            if (size := digest.size) <= bytes_max:
                (self._tiny if size <= _TINY_BYTES_MAX else self._medium).put(
                    digest, data, _CACHED_OVERHEAD_BYTES + size
                )

    def _uncache(self, digest: Digest) -> None:
        (self._tiny if digest.size <= _TINY_BYTES_MAX else self._medium).discard(digest)


def _open(folder: Path, max_bytes: int, fsync: bool) -> tuple[DiskTables, BlobFiles, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    log_bytes = min(max(max_bytes // 32, MIB), 256 * MIB)
    tables = DiskTables(folder / CATALOG_FILE_NAME, fsync=fsync, log_bytes=log_bytes)
    try:
        shutil.rmtree(incoming := folder / "incoming", ignore_errors=True)
        incoming.mkdir(exist_ok=True)
        return tables, BlobFiles(folder / "files"), incoming
    except OSError:
        tables.release()
        raise


async def _watch_folders(folder: Path) -> None:
    """Runs for ever. It makes deleted folders again, and fails the health check while one cannot be written."""

    def find_fault() -> str:
        for path in (folder / "incoming", folder / "files"):
            try:
                path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                return (
                    ""
                    if is_disk_full(error)
                    else f"the blob store's folder {path.name}/ cannot be made ({error.strerror})"
                )
            if not os.access(path, os.W_OK | os.X_OK):
                return f"the blob store's folder {path.name}/ cannot be written"
        return ""

    fault = Fault()
    try:
        while True:
            await asyncio.sleep(1)
            if cause := await asyncio.to_thread(find_fault):
                fault.set(cause, "make it a folder that the server's user may write")
            else:
                fault.clear()
    finally:
        fault.clear()


@contextlib.asynccontextmanager
async def open_disk_store(folder: Path, *, max_bytes: int, fsync: bool) -> AsyncIterator[DiskStore]:
    """The caller makes sure that no other process has `folder` open."""
    try:
        store = DiskStore(*await asyncio.to_thread(_open, folder, max_bytes, fsync), fsync)
    except OSError as error:
        raise SetupError(f"cannot open the blob store in {folder}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot open the blob store in {folder}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise SetupError(f"the blob store in {folder} is damaged ({error}): restore that folder or remove it") from None
    try:
        async with background(store.catalog.maintain()), background(_watch_folders(folder)):
            yield store
    finally:
        await store.close()
