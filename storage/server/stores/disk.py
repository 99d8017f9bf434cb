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
from ....common.limits import KIB, MIB
from ....common.lru import LruCache
from ....common.tasks import background
from ...batches import batches_by_size
from ...digests import Digest, MissingBlobs
from ..blobs.disk_io import DiskThreads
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
_TINY_OVERHEAD_BYTES = 400
_READ_BYTES_MAX = 8 * MIB


class DiskStore:
    """A `BlobStore`. It is made by `open_disk_store`."""

    def __init__(self, folder: Path, max_bytes: int, fsync: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        log_bytes = min(max(max_bytes // 32, MIB), 256 * MIB)
        tables = DiskTables(folder / CATALOG_FILE_NAME, fsync=fsync, log_bytes=log_bytes)
        self._files, self._fsync = BlobFiles(folder / "files"), fsync
        self.incoming = folder / "incoming"
        shutil.rmtree(self.incoming, ignore_errors=True)
        self.incoming.mkdir(exist_ok=True)
        self._tiny: LruCache[Digest, bytes] = LruCache(16 * MIB)
        self.catalog = DiskCatalog(tables, self._files, fsync=fsync, on_gone=self._tiny.discard)
        self._threads = DiskThreads(8, "blob-file")
        self._small_puts = Batcher(self._commit_small, items_max=4096)

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        found, small, large = {}, [], []
        for digest in digests:
            if digest.size > SMALL_BYTES_MAX:
                large.append(digest)
            elif digest.size <= _TINY_BYTES_MAX and (data := self._tiny.get(digest)):
                found[digest] = data
            else:
                small.append(digest)
        if small or large:
            with self.catalog.holding(digests):
                for batch in batches_by_size(small, _READ_BYTES_MAX):
                    packed = await self.catalog.read_packed(batch)
                    self._cache_tiny(packed)
                    found |= packed
                for digest in set(large).difference(await self.catalog.missing(large)):
                    if data := await self._threads.run(self._files.read, digest):
                        found[digest] = data
                    else:
                        await self.catalog.check_file(digest)
        self.catalog.mark_used(found)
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
        if small:
            await self._small_puts.submit(small)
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
        self._cache_tiny(blobs)

    def _cache_tiny(self, blobs: Mapping[Digest, bytes]) -> None:
        for digest, data in blobs.items():
            if digest.size <= _TINY_BYTES_MAX:
                self._tiny.put(digest, data, _TINY_OVERHEAD_BYTES + digest.size)


@contextlib.asynccontextmanager
async def open_disk_store(folder: Path, *, max_bytes: int, fsync: bool) -> AsyncIterator[DiskStore]:
    """The caller makes sure that no other process has `folder` open."""
    try:
        store = await asyncio.to_thread(DiskStore, folder, max_bytes, fsync)
    except OSError as error:
        raise SetupError(f"cannot open the blob store in {folder}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot open the blob store in {folder}: {error}") from None
    except sqlite3.DatabaseError as error:
        raise SetupError(f"the blob store in {folder} is damaged ({error}): restore that folder or remove it") from None
    try:
        async with background(store.catalog.maintain()):
            yield store
    finally:
        await store.close()
