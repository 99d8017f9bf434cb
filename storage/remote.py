"""Blobs in S3, listed in a ledger, with a local store as a cache.

The ledger alone says what is present, so all replicas agree. The cache only saves downloads, and
none of its failures fails a call.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..common.errors import BadRequest, Damaged, MatchyardError, SetupError, Unavailable
from ..common.limits import GIB, MIB
from .batching import Batcher, background
from .digests import Digest, MissingBlobs, new_hasher
from .eviction import Evictor, NoClaims
from .ledger import ROWS_MAX, Copy, Ledger, SqliteLedger
from .local import LocalStore, open_local
from .spool import Spool
from .store import SMALL_BYTES_MAX, Entry, slices

if TYPE_CHECKING:
    from .bucket import Bucket

log = logging.getLogger(__name__)
T = TypeVar("T")

CACHE_BYTES_MAX = 10 * GIB
_LANES = 16
_POLL_SECONDS = 0.5
# A replica that was deposed has heard of it long before this many polls.
_POLLS_TO_RECLAIM = 120


async def _in_lanes(items: Sequence[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Several at a time. The first failure ends them all."""
    pending = iter(items)

    async def lane() -> None:
        for item in pending:
            await work(item)

    try:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(min(_LANES, len(items))):
                lanes.create_task(lane())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class RemoteStore:
    """A `Store`. Made by `open_remote`."""

    def __init__(self, bucket: "Bucket", ledger: Ledger, cache: LocalStore, cache_bytes: int) -> None:
        self._bucket, self._ledger, self._cache = bucket, ledger, cache
        self._cache_limit = Evictor(cache, cache_bytes, NoClaims())
        self._cache_limit.set_active(True)
        self.incoming = cache.incoming
        self.blobs = self.size = self.losses = 0
        self._uses: dict[float, Batcher[Sequence[Digest], dict[Digest, int]]] = {}
        self._announcements = Batcher(partial(self._for_all, ledger.announce), ROWS_MAX)
        self._records = Batcher(self._record, ROWS_MAX)
        # While this server evicts: its number, whether the ledger has been told, and whether another has since.
        self._evictor = 0
        self._appointed = False
        self._polls_deposed = 0

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        serials = await self._use(digests, keep_seconds)
        return [digest for digest in digests if digest not in serials]

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        serials = await self._use(digests)
        found: dict[Digest, bytes] = {}
        with contextlib.suppress(MatchyardError):
            found = await self._cache.get(serials)
        fetched: dict[Digest, bytes] = {}

        async def fetch(copy: Copy) -> None:
            with contextlib.suppress(Damaged):
                data, digest = await self._bucket.get(copy), copy.digest
                hashed = partial(Digest.of, data, digest.function)
                if digest == (hashed() if digest.size <= SMALL_BYTES_MAX else await asyncio.to_thread(hashed)):
                    fetched[digest] = data
                    return
            await self._lose(copy)

        if wanted := [Copy(*row) for row in serials.items() if row[0] not in found]:
            await _in_lanes(wanted, fetch)
            await self._keep(fetched)
        return found | fetched

    async def stream(self, digest: Digest, start: int, end: int) -> AsyncGenerator[bytes]:
        if digest.size <= SMALL_BYTES_MAX:
            if not (found := await self.get([digest])):
                raise MissingBlobs([digest])
            if start < end:
                yield found[digest][start:end]
            return
        if not (serials := await self._use([digest])):
            raise MissingBlobs([digest])
        with contextlib.suppress(MatchyardError):
            async with contextlib.aclosing(self._cache.stream(digest, start, end)) as chunks:
                async for chunk in chunks:
                    start += len(chunk)
                    yield chunk
            return
        copy = Copy(digest, serials[digest])
        whole = end - start == digest.size
        try:
            async with contextlib.aclosing(
                self._download(copy) if whole else self._bucket.stream(copy, start, end)
            ) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Damaged:
            await self._lose(copy)
            raise MissingBlobs([digest]) from None

    async def put(self, blobs: Mapping[Digest, bytes]) -> None:
        new = {digest: blobs[digest] for digest in await self.missing(blobs)}
        await self._upload(new)
        await self._keep(new)

    async def put_file(self, digest: Digest, path: Path) -> None:
        await self._upload({digest: path})
        with contextlib.suppress(MatchyardError):
            self._cache_limit.check_fits(digest)
            with await self._cache_limit.room(digest.size):
                await self._cache.put_file(digest, path)

    async def check(self, digests: Collection[Digest]) -> list[Digest]:
        serials = await self._use(digests)
        await self._cache.check(digests)
        intact = set()

        async def check(copy: Copy) -> None:
            hasher = new_hasher(copy.digest.function)
            with contextlib.suppress(Damaged):
                async for chunk in self._bucket.stream(copy, 0, copy.digest.size):
                    await asyncio.to_thread(hasher.update, chunk)
            if hasher.hexdigest() == copy.digest.hash:
                intact.add(copy.digest)
            else:
                await self._lose(copy)

        await _in_lanes([Copy(*row) for row in serials.items()], check)
        return [digest for digest in digests if digest not in intact]

    async def oldest(self, after: Entry | None) -> list[Entry]:
        return await self._ledger.oldest(after)

    async def kept_bytes(self) -> int:
        return await self._ledger.kept_bytes()

    def set_evicting(self, evicting: bool) -> None:
        self._evictor, self._appointed = secrets.randbits(62) + 1 if evicting else 0, False

    async def evict(self, entries: Sequence[Entry]) -> int:
        await self._appoint()
        evicted = await self._ledger.evict(entries, self._evictor) if self._evictor else 0
        if not await self.refresh():
            raise Unavailable("another replica has taken over eviction")
        return evicted

    async def refresh(self) -> bool:
        """Reads the totals. Returns whether this server is the one that evicts."""
        state = await self._ledger.state()
        self.blobs, self.size, self.losses = state.blobs, state.size, state.losses
        return state.evictor == self._evictor != 0

    async def maintain(self) -> None:
        async with background(self._cache_limit.watch()), background(self._delete_garbage()):
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                with contextlib.suppress(MatchyardError):
                    await self._appoint()
                    self._polls_deposed = 0 if await self.refresh() else self._polls_deposed + 1
                    if self._polls_deposed > _POLLS_TO_RECLAIM:
                        self._appointed = False

    async def _appoint(self) -> None:
        if (evictor := self._evictor) and not self._appointed:
            await self._ledger.appoint(evictor)
            self._appointed, self._polls_deposed = evictor == self._evictor, 0

    async def _delete_garbage(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(MatchyardError):
                while self._evictor and (copies := await self._ledger.garbage()):
                    await self._bucket.delete(copies)
                    await self._ledger.deleted(copies)

    async def _use(self, digests: Collection[Digest], keep_seconds: float = 0) -> dict[Digest, int]:
        async def use_all(requests: list[Sequence[Digest]]) -> dict[Digest, int]:
            serials: dict[Digest, int] = {}
            for some in slices(list(set().union(*requests)), ROWS_MAX):
                serials |= await self._ledger.use(some, int(keep_seconds * 1e6))
            return serials

        if keep_seconds not in self._uses:
            self._uses[keep_seconds] = Batcher(use_all, ROWS_MAX)
        found: dict[Digest, int] = {}
        for some in slices(list(digests), ROWS_MAX):
            serials = await self._uses[keep_seconds].submit(some)
            found |= {digest: serials[digest] for digest in some if digest in serials}
        return found

    async def _upload(self, sources: Mapping[Digest, bytes | Path]) -> None:
        for digests in slices(list(sources), ROWS_MAX):
            copies = [Copy(digest, secrets.randbits(63)) for digest in digests]
            await self._announcements.submit(copies)
            await _in_lanes(copies, lambda copy: self._bucket.put(copy, sources[copy.digest]))
            # One that was not recorded has most likely been uploaded by someone else meanwhile.
            if not await self._records.submit(copies) and await self.missing(digests):
                raise Unavailable("an upload could not be recorded: send it again")

    @staticmethod
    async def _for_all(call: Callable[[Sequence[Copy]], Awaitable[T]], requests: list[list[Copy]]) -> list[T]:
        return [await call(some) for some in slices([copy for request in requests for copy in request], ROWS_MAX)]

    async def _record(self, requests: list[list[Copy]]) -> bool:
        recorded = sum(await self._for_all(self._ledger.record, requests))
        await self.refresh()
        return recorded == sum(map(len, requests))

    async def _lose(self, copy: Copy) -> None:
        log.warning("blob %s is damaged or gone in S3, and has been dropped", copy.digest)
        await self._ledger.lose([copy])
        await self.refresh()

    async def _keep(self, blobs: Mapping[Digest, bytes]) -> None:
        if blobs:
            size = sum(digest.size for digest in blobs)
            with contextlib.suppress(MatchyardError), await self._cache_limit.room(size, len(blobs)):
                await self._cache.put(blobs)

    async def _download(self, copy: Copy) -> AsyncGenerator[bytes]:
        """Fills the cache on the way, if it can, and then holds back the last chunk of a damaged blob."""
        digest = copy.digest
        spool, received = Spool(digest, self.incoming), 0
        try:
            async with contextlib.aclosing(self._bucket.stream(copy, 0, digest.size)) as chunks:
                async for chunk in chunks:
                    if spool.size == received and digest.size <= self._cache_limit.max_bytes // 2:
                        with contextlib.suppress(MatchyardError):
                            await asyncio.to_thread(spool.write, chunk)
                    received += len(chunk)
                    if spool.size == digest.size:
                        try:
                            spool.verify()
                        except BadRequest as error:
                            raise Damaged(str(error)) from None
                        with contextlib.suppress(MatchyardError), await self._cache_limit.room(digest.size):
                            await spool.put_into(self._cache)
                    yield chunk
        finally:
            asyncio.get_running_loop().run_in_executor(None, spool.discard)


async def _open_ledger(folder: Path, url: str | None, fsync: bool) -> Ledger:
    if url is None:
        return await asyncio.to_thread(SqliteLedger, folder / "ledger.sqlite", fsync=fsync)
    try:
        from .ledger_postgres import PostgresLedger
    except ImportError:
        raise SetupError("PostgreSQL needs an extra: run pip install '.[postgres]' in Matchyard's source") from None
    return await PostgresLedger.open(url)


@contextlib.asynccontextmanager
async def open_remote(
    folder: Path, url: str, ledger_url: str | None, *, max_bytes: int, fsync: bool
) -> AsyncIterator[RemoteStore]:
    try:
        from .bucket import Bucket
    except ImportError:
        raise SetupError("blobs in S3 need an extra: run pip install '.[s3]' in Matchyard's source") from None
    bucket = await asyncio.to_thread(Bucket, url)
    cache_bytes = max(MIB, min(max_bytes, CACHE_BYTES_MAX))
    async with (
        open_local(folder / "cache", max_bytes=cache_bytes, fsync=False) as cache,
        contextlib.AsyncExitStack() as stack,
    ):
        ledger = await _open_ledger(folder, ledger_url, fsync)
        stack.push_async_callback(ledger.close)
        state = await ledger.state()
        await bucket.claim(state.identity, expected=state.blobs > 0)
        store = RemoteStore(bucket, ledger, cache, cache_bytes)
        await store.refresh()
        async with background(store.maintain()):
            yield store
