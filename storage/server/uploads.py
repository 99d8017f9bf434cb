"""Receives streamed uploads. An upload outlives a broken stream, so that a later stream can resume it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from ...common.budget import SMALL_PIECE_BYTES, Budget, Holder, Room
from ...common.errors import Aborted, BadRequest, MatchyardError
from ...common.tasks import detach
from ..digests import Digest
from ..resource_names import Resource
from .blobs.incoming import IncomingBlob
from .blobs.sizes import CHUNK_BYTES
from .catalog.result_room import PurposeOf
from .decoding import UploadDecoder

RESUMABLE_SECONDS = 600
RESUMABLE_MAX = 256
# One piece arrives while a thread has the one before it, and joins it.
_BUFFER_BYTES = 3 * CHUNK_BYTES


class Upload:
    """Takes one stream's part of a blob.

    With room in the budget, a thread decodes, hashes and writes one piece while the next arrives. Without it, the
    stream waits for each small piece to be written.
    """

    def __init__(
        self, resource: Resource, blob: IncomingBlob, offset: int, folder: Path, budget: Budget, holder: Holder
    ) -> None:
        self.resource, self.blob = resource, blob
        self._overlap = blob.size - offset
        self._room, self._decoder = Room(budget.streams, holder), None
        if resource.compressed:
            rooms = Room(budget.streams, holder), Room(budget.windows, holder)
            self._decoder = UploadDecoder(self._take, blob.digest.size - offset, folder, *rooms)
        self._pieces: list[bytes] = []
        self._buffered = 0
        self._work: asyncio.Task[None] | None = None
        self._has_ended = False
        self.replaced = False
        self.finishing: asyncio.Task[None] | None = None

    def append(self, data: bytes) -> None:
        if self.replaced:
            raise Aborted("a newer stream has taken over this upload")
        self._pieces.append(data)
        self._buffered += len(data)

    async def add(self, data: bytes) -> None:
        """Appends `data`, and waits if the thread has fallen behind."""
        self.append(data)
        has_room = self._room.take(min(_BUFFER_BYTES, 2 * self.blob.digest.size))
        if self._buffered >= (CHUNK_BYTES if has_room else SMALL_PIECE_BYTES) or len(self._pieces) >= 1024:
            earlier, may_overlap = self._work, has_room and self._buffered <= 2 * CHUNK_BYTES
            self._hand_over()
            if awaited := earlier if may_overlap else self._work:
                await asyncio.shield(awaited)

    async def settle(self) -> None:
        """Returns once all that was added has been hashed and written, except what waits for `end` to be decoded."""
        if self._pieces:
            self._hand_over()
        if self._work:
            await asyncio.shield(self._work)

    def end(self) -> None:
        """Says that nothing more will be added. The rest is then written, and the upload's memory is given up."""

        async def end(earlier: asyncio.Task[None] | None) -> None:
            try:
                if earlier:
                    await earlier
                if self._decoder and not self.replaced:
                    await self._decoder.catch_up()
            finally:
                self._room.set(0)
                if self._decoder:
                    await self._decoder.close()

        if not self._has_ended:
            self._has_ended = True
            if self._pieces:
                self._hand_over()
            self._work = detach(end(self._work))

    async def discard(self) -> None:
        self._pieces.clear()
        self.end()
        assert self._work
        await asyncio.wait([self._work])
        await asyncio.to_thread(self.blob.discard)

    def _hand_over(self) -> None:
        async def work(earlier: asyncio.Task[None] | None, pieces: list[bytes]) -> None:
            try:
                if earlier:
                    await earlier
                if self._decoder:
                    await self._decoder.feed(b"".join(pieces))
                else:
                    await asyncio.to_thread(lambda: self._take(b"".join(pieces)))
            finally:
                pieces.clear()  # A failed task keeps its frame.

        self._work = detach(work(self._work, self._pieces))
        self._pieces, self._buffered = [], 0

    def _take(self, data: bytes) -> None:
        # An earlier stream may have got further than its client was told.
        skipped = min(self._overlap, len(data))
        self._overlap -= skipped
        self.blob.write(data[skipped:])


class Uploads:
    """Keeps the unfinished uploads of this process. `store` is called with each blob that is complete and verified."""

    def __init__(
        self, folder: Path, store: Callable[[IncomingBlob, PurposeOf], Awaitable[None]], bytes_max: int
    ) -> None:
        self._folder, self._store, self._bytes_max = folder, store, bytes_max
        self._latest: dict[Resource, Upload] = {}
        self._broken: dict[Upload, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def progress(self, resource: Resource) -> int:
        """Returns the offset, in uncompressed bytes, at which a stream may resume."""
        if not (upload := self._latest.get(resource)):
            return 0
        try:
            await (asyncio.shield(upload.finishing) if upload.finishing else upload.settle())
        except Exception:
            return 0  # The stream whose upload failed reports the error.
        return upload.blob.size

    @contextlib.asynccontextmanager
    async def open(self, resource: Resource, offset: int, budget: Budget, holder: Holder) -> AsyncIterator[Upload]:
        """If the block ends before `finish`, the upload can be resumed, unless a `MatchyardError` refused it."""
        upload = await self._begin(resource, offset, budget, holder)
        try:
            yield upload
        except MatchyardError:
            self._abandon(upload)
            raise
        finally:
            self._suspend(upload)

    async def _begin(self, resource: Resource, offset: int, budget: Budget, holder: Holder) -> Upload:
        earlier = self._latest.get(resource)
        if not offset:
            # A stream that is still open keeps its own data, because it may be a second live upload.
            if earlier in self._broken:
                self._abandon(earlier)
            blob = IncomingBlob(resource.digest, self._folder)
        else:
            have = await self.progress(resource)
            if not earlier or earlier is not self._latest.get(resource) or not 0 < offset <= have:
                raise _cannot_resume(resource.digest, offset, have)
            earlier.replaced = True
            self._broken.pop(earlier, None)
            del self._latest[resource]
            earlier.end()
            try:
                await earlier.settle()
            except BaseException:
                self._track(detach(earlier.discard()))
                raise
            blob = earlier.blob
        upload = self._latest[resource] = Upload(resource, blob, offset, self._folder, budget, holder)
        return upload

    async def finish(self, upload: Upload, data: bytes, purpose_of: PurposeOf) -> None:
        """Stores the blob even if the caller is cancelled, because some clients hang up after their last message."""

        async def finish() -> None:
            try:
                await upload.settle()
                upload.blob.verify()
                await self._store(upload.blob, purpose_of)
            finally:
                self._abandon(upload)

        upload.append(data)
        upload.end()
        upload.finishing = self._track(detach(finish()))
        await asyncio.shield(upload.finishing)

    def _suspend(self, upload: Upload) -> None:
        """Keeps an unfinished upload for a stream that resumes it."""
        if upload.finishing:
            return
        if self._latest.get(upload.resource) is not upload:
            self._abandon(upload)
            return
        upload.end()
        self._broken[upload] = time.monotonic()
        self.expire()

    def _abandon(self, upload: Upload) -> None:
        self._broken.pop(upload, None)
        if self._latest.get(upload.resource) is upload:
            del self._latest[upload.resource]
        if not upload.replaced:
            upload.replaced = True
            self._track(detach(upload.discard()))

    def expire(self) -> None:
        """Drops broken uploads, oldest first, until the rest are within the limits of age, number and size."""
        size = sum(upload.blob.size for upload in self._broken)
        for upload, since in list(self._broken.items()):
            fresh = time.monotonic() - since < RESUMABLE_SECONDS
            if fresh and len(self._broken) <= RESUMABLE_MAX and size <= self._bytes_max:
                break
            size -= upload.blob.size
            self._abandon(upload)

    async def close(self) -> None:
        for upload in list(self._broken):
            self._abandon(upload)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _cannot_resume(digest: Digest, offset: int, have: int) -> BadRequest | Aborted:
    # Clients retry after ABORTED. The offset may have been right before a restart, or on another replica.
    kind = Aborted if 0 < offset <= digest.size and not have else BadRequest
    return kind(f"the upload of {digest} cannot go on at offset {offset}: the server has {have} bytes of it")
