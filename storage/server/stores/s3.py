"""Stores blobs in an S3 bucket, with a disk store as a cache.

Only the bucket's catalog says what is present, so all replicas agree. The cache only saves downloads, and a failure of
the cache never fails a call.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ....common.budget import HasRoom
from ....common.errors import BadRequest, Damaged, MatchyardError, SetupError
from ....common.limits import GIB, MIB
from ....common.tasks import background
from ...digests import Digest, MissingBlobs, new_hasher
from ..blobs.incoming import IncomingBlob
from ..blobs.objects import BucketObject
from ..blobs.sizes import SMALL_BYTES_MAX
from ..catalog.bucket import BucketCatalog, grain_seconds
from ..catalog.bucket_sqlite import SqliteBucketTables
from ..catalog.bucket_tables import BucketTables
from ..catalog.eviction import Evictor, NoClaims
from .disk import DiskStore, open_disk_store
from .interface import put_incoming

if TYPE_CHECKING:
    from ..blobs.bucket import Bucket

T = TypeVar("T")

CACHE_BYTES_MAX = 10 * GIB
# One call transfers this many objects at a time.
_TRANSFERS_MAX = 16


class S3Store:
    """A `BlobStore`. It is made by `open_s3_store`."""

    def __init__(self, bucket: "Bucket", catalog: BucketCatalog, cache: DiskStore, cache_evictor: Evictor) -> None:
        self.catalog, self.incoming = catalog, cache.incoming
        self._bucket, self._cache, self._cache_evictor = bucket, cache, cache_evictor

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        serials = await self.catalog.look_up(digests)
        cached: dict[Digest, bytes] = {}
        with contextlib.suppress(MatchyardError):
            cached = await self._cache.get(serials)
        if len(cached) == len(serials):
            return cached
        fetched: dict[Digest, bytes] = {}

        async def fetch(stored: BucketObject) -> None:
            with contextlib.suppress(Damaged):
                data, digest = await self._bucket.get(stored), stored.digest
                hashed = partial(Digest.of, data, digest.function)
                if digest == (hashed() if digest.size <= SMALL_BYTES_MAX else await asyncio.to_thread(hashed)):
                    fetched[digest] = data
                    return
            await self.catalog.drop_damaged(stored)

        await _concurrently([BucketObject(*row) for row in serials.items() if row[0] not in cached], fetch)
        await self._add_to_cache(fetched)
        return cached | fetched

    async def stream(self, digest: Digest, start: int, end: int, has_room: HasRoom) -> AsyncGenerator[bytes]:
        if not (serials := await self.catalog.look_up([digest])):
            raise MissingBlobs([digest])
        # If the cache fails partway, the rest comes from the bucket.
        with contextlib.suppress(MatchyardError):
            async with contextlib.aclosing(self._cache.stream(digest, start, end, has_room)) as chunks:
                async for chunk in chunks:
                    start += len(chunk)
                    yield chunk
            return
        stored = BucketObject(digest, serials[digest])
        is_whole = end - start == digest.size
        try:
            source = self._download(stored, has_room) if is_whole else self._bucket.stream(stored, start, end, has_room)
            async with contextlib.aclosing(source) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Damaged:
            await self.catalog.drop_damaged(stored)
            raise MissingBlobs([digest]) from None

    async def put(self, blobs: Mapping[Digest, bytes]) -> None:
        new = {digest: blobs[digest] for digest in await self.catalog.worth_adding(blobs)}
        await self._upload(new)
        await self._add_to_cache(new)

    async def put_file(self, digest: Digest, path: Path) -> None:
        await self._upload({digest: path})
        with contextlib.suppress(MatchyardError):
            self._cache_evictor.check_fits(digest)
            with await self._cache_evictor.room(digest.size):
                await self._cache.put_file(digest, path)

    async def check(self, digests: Collection[Digest]) -> list[Digest]:
        serials = await self.catalog.look_up(digests)
        await self._cache.check(digests)
        intact = set()

        async def check(stored: BucketObject) -> None:
            hasher = new_hasher(stored.digest.function)
            with contextlib.suppress(Damaged):
                async for chunk in self._bucket.stream(stored, 0, stored.digest.size):
                    await asyncio.to_thread(hasher.update, chunk)
            if hasher.hexdigest() == stored.digest.hash:
                intact.add(stored.digest)
            else:
                await self.catalog.drop_damaged(stored)

        await _concurrently([BucketObject(*row) for row in serials.items()], check)
        return [digest for digest in digests if digest not in intact]

    async def _upload(self, sources: Mapping[Digest, bytes | Path]) -> None:
        async def upload(objects: list[BucketObject]) -> None:
            await _concurrently(objects, lambda stored: self._bucket.put(stored, sources[stored.digest]))

        await self.catalog.add(list(sources), upload)

    async def _add_to_cache(self, blobs: Mapping[Digest, bytes]) -> None:
        if blobs:
            size = sum(digest.size for digest in blobs)
            with contextlib.suppress(MatchyardError), await self._cache_evictor.room(size, len(blobs)):
                await self._cache.put(blobs)

    async def _download(self, stored: BucketObject, has_room: HasRoom) -> AsyncGenerator[bytes]:
        """Yields a whole blob, and adds it to the cache if it fits.

        A blob that goes to the cache is hashed on the way. If it is damaged, its last chunk is held back.
        """
        digest = stored.digest
        blob, received = IncomingBlob(digest, self.incoming), 0
        try:
            async with contextlib.aclosing(self._bucket.stream(stored, 0, digest.size, has_room)) as chunks:
                async for chunk in chunks:
                    if blob.size == received and digest.size <= self._cache_evictor.max_bytes // 2:
                        with contextlib.suppress(MatchyardError):
                            await asyncio.to_thread(blob.write, chunk)
                    received += len(chunk)
                    if blob.size == digest.size:
                        try:
                            blob.verify()
                        except BadRequest as error:
                            raise Damaged(str(error)) from None
                        with contextlib.suppress(MatchyardError), await self._cache_evictor.room(digest.size):
                            await put_incoming(self._cache, blob)
                    yield chunk
        finally:
            asyncio.get_running_loop().run_in_executor(None, blob.discard)


async def _concurrently(items: Sequence[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Calls `work` for each item, several at a time. The first failure cancels the rest, and is raised."""
    if len(items) == 1:
        return await work(items[0])
    pending = iter(items)

    async def take_items() -> None:
        for item in pending:
            await work(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(_TRANSFERS_MAX, len(items))):
                tasks.create_task(take_items())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _open_tables(folder: Path, postgres_url: str | None, fsync: bool) -> BucketTables:
    if postgres_url is None:
        return await asyncio.to_thread(SqliteBucketTables, folder / "ledger.sqlite", fsync=fsync)
    try:
        from ..catalog.bucket_postgres import PostgresBucketTables
    except ImportError:
        raise SetupError("PostgreSQL needs an extra: run pip install '.[postgres]' in Matchyard's source") from None
    return await PostgresBucketTables.open(postgres_url)


@contextlib.asynccontextmanager
async def open_s3_store(
    folder: Path, url: str, postgres_url: str | None, *, max_bytes: int, fsync: bool
) -> AsyncIterator[S3Store]:
    """The cache is in `folder`. So is the catalog, unless there is a `postgres_url`."""
    try:
        from ..blobs.bucket import Bucket
    except ImportError:
        raise SetupError("blobs in S3 need an extra: run pip install '.[s3]' in Matchyard's source") from None
    bucket = await asyncio.to_thread(Bucket, url)
    cache_bytes = max(MIB, min(max_bytes, CACHE_BYTES_MAX))
    async with (
        open_disk_store(folder / "cache", max_bytes=cache_bytes, fsync=False) as cache,
        contextlib.AsyncExitStack() as stack,
    ):
        tables = await _open_tables(folder, postgres_url, fsync)
        stack.push_async_callback(tables.close)
        state = await tables.state()
        await bucket.claim(state.identity, expected=state.blobs > 0)
        catalog = BucketCatalog(tables, bucket.delete, grain_seconds(max_bytes))
        await catalog.refresh()
        cache_evictor = Evictor(cache.catalog, cache_bytes, NoClaims())
        cache_evictor.set_active(True)
        async with background(catalog.maintain()), background(cache_evictor.watch()):
            yield S3Store(bucket, catalog, cache, cache_evictor)
