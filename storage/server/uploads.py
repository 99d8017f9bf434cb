"""Streamed uploads, which outlive a broken stream so that the next one can go on from there."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from ...common.errors import Aborted, BadRequest
from ..batching import detach
from ..compression import Decoder
from ..digests import Digest
from ..resources import Resource
from ..spool import Spool
from ..store import CHUNK_BYTES

RESUMABLE_SECONDS = 600
RESUMABLE_MAX = 256


class Upload:
    """One stream's part in a blob. A thread decodes, hashes and writes one piece while the next arrives."""

    def __init__(self, resource: Resource, spool: Spool, offset: int) -> None:
        self.resource, self.spool = resource, spool
        self._overlap = spool.size - offset
        self._feed = Decoder(self._take, spool.digest.size - offset).feed if resource.compressed else self._take
        self._pieces: list[bytes] = []
        self._buffered = 0
        self._work: asyncio.Task[None] | None = None
        self.replaced = False
        self.finishing: asyncio.Task[None] | None = None

    def append(self, data: bytes) -> None:
        if self.replaced:
            raise Aborted("a newer stream has taken over this upload")
        self._pieces.append(data)
        self._buffered += len(data)

    async def add(self, data: bytes) -> None:
        """`append`, and wait if the thread has fallen behind."""
        self.append(data)
        if self._buffered >= CHUNK_BYTES or len(self._pieces) >= 1024:
            earlier = self._work
            self._hand_over()
            if earlier:
                await asyncio.shield(earlier)

    async def settle(self) -> None:
        """Returns when all that was added is in the spool."""
        if self._pieces:
            self._hand_over()
        if self._work:
            await asyncio.shield(self._work)

    async def discard(self) -> None:
        if self._work:
            await asyncio.wait([self._work])
        await asyncio.to_thread(self.spool.discard)

    def _hand_over(self) -> None:
        async def work(earlier: asyncio.Task[None] | None, pieces: list[bytes]) -> None:
            if earlier:
                await earlier
            await asyncio.to_thread(lambda: self._feed(b"".join(pieces)))

        self._work = detach(work(self._work, self._pieces))
        self._pieces, self._buffered = [], 0

    def _take(self, data: bytes) -> None:
        # An earlier stream may have got further than its client was told.
        skipped = min(self._overlap, len(data))
        self._overlap -= skipped
        self.spool.write(data[skipped:])


class Uploads:
    def __init__(self, folder: Path, commit: Callable[[Spool], Awaitable[None]], bytes_max: int) -> None:
        self._folder, self._commit, self._bytes_max = folder, commit, bytes_max
        self._latest: dict[Resource, Upload] = {}
        self._broken: dict[Upload, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def progress(self, resource: Resource) -> int:
        """The offset, in plain bytes, at which a stream may go on."""
        if not (upload := self._latest.get(resource)):
            return 0
        try:
            await (asyncio.shield(upload.finishing) if upload.finishing else upload.settle())
        except Exception:
            return 0  # The stream that it happened to reports it.
        return upload.spool.size

    async def begin(self, resource: Resource, offset: int) -> Upload:
        earlier = self._latest.get(resource)
        if not offset:
            # A stream that is still open keeps its own spool: it may be a twin, not a dead one.
            if earlier in self._broken:
                self.abandon(earlier)
            spool = Spool(resource.digest, self._folder)
        else:
            have = await self.progress(resource)
            if not earlier or earlier is not self._latest.get(resource) or not 0 < offset <= have:
                raise _cannot_resume(resource.digest, offset, have)
            earlier.replaced = True
            self._broken.pop(earlier, None)
            del self._latest[resource]
            try:
                await earlier.settle()
            except BaseException:
                self._track(detach(earlier.discard()))
                raise
            spool = earlier.spool
        upload = self._latest[resource] = Upload(resource, spool, offset)
        return upload

    async def finish(self, upload: Upload, data: bytes) -> None:
        """Goes through even if the caller is cancelled: some clients hang up right after their last message."""

        async def finish() -> None:
            try:
                await upload.settle()
                upload.spool.verify()
                await self._commit(upload.spool)
            finally:
                self.abandon(upload)

        upload.append(data)
        upload.finishing = self._track(detach(finish()))
        await asyncio.shield(upload.finishing)

    def suspend(self, upload: Upload) -> None:
        """Keeps an unfinished upload for a stream that resumes it."""
        if upload.finishing:
            return
        if self._latest.get(upload.resource) is not upload:
            self.abandon(upload)
            return
        self._broken[upload] = time.monotonic()
        self.expire()

    def abandon(self, upload: Upload) -> None:
        self._broken.pop(upload, None)
        if self._latest.get(upload.resource) is upload:
            del self._latest[upload.resource]
        if not upload.replaced:
            upload.replaced = True
            self._track(detach(upload.discard()))

    def expire(self) -> None:
        size = sum(upload.spool.size for upload in self._broken)
        for upload, since in list(self._broken.items()):
            fresh = time.monotonic() - since < RESUMABLE_SECONDS
            if fresh and len(self._broken) <= RESUMABLE_MAX and size <= self._bytes_max:
                break
            size -= upload.spool.size
            self.abandon(upload)

    async def close(self) -> None:
        for upload in list(self._broken):
            self.abandon(upload)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _cannot_resume(digest: Digest, offset: int, have: int) -> BadRequest | Aborted:
    # ABORTED is retried: the offset may have been right, for a server that has restarted or for another replica.
    kind = Aborted if 0 < offset <= digest.size and not have else BadRequest
    return kind(f"the upload of {digest} cannot go on at offset {offset}: the server has {have} bytes of it")
