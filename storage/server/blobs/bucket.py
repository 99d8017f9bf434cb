"""Reads, writes and deletes blobs as objects in an S3 bucket. Importing this module needs the `s3` extra."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from ....common.budget import SMALL_PIECE_BYTES, HasRoom, any_room
from ....common.errors import Damaged, SetupError, Unavailable
from ....common.limits import KIB, MIB
from ....common.tasks import detach
from ....common.text import clip
from ...batches import batches_by_length
from .objects import FORMAT_VERSION, BucketObject, check_format
from .sizes import CHUNK_BYTES, CHUNK_COPIES

log = logging.getLogger(__name__)

# S3 accepts 10,000 parts for one object. At this size, that is enough for the largest blob.
_PART_BYTES = 8 * MIB
_SMALL_PART_BYTES = MIB // 2  # For a download that has no room in the budget.
_REQUESTS_MAX = 64
# One try of a request may take this long.
_TRY_SECONDS = 30.0
# After SlowDown, another 5xx or a broken connection, a request is tried again for this long, with growing pauses.
_RETRY_SECONDS = 20.0
# This takes its place where a failure is met in another way: at the start, and in a bulk delete.
_BRIEF_RETRY_SECONDS = 3.0
# A call's deadline covers its last try, and grows by a second for each of these bytes that it uploads.
_UPLOAD_BYTES_PER_SECOND_MIN = 256 * KIB
_BULK_DELETE_TRIED_EVERY_SECONDS = 3600.0
_DELETES_AT_ONCE = 16
_OUTAGE = "S3 is unavailable; the server's log has the cause"
_URL = re.compile(r"s3://([A-Za-z0-9][A-Za-z0-9._-]*)((?:/[A-Za-z0-9._=+-]+)*)/?")


def _cause(error: Exception) -> str:
    if isinstance(error, PermissionDeniedError | UnauthenticatedError):
        return "access is denied: check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, FileNotFoundError):
        return "there is no such bucket"
    # The rest of the text is the service's own answer, which can quote an access key.
    return clip(re.split(r"[\n<]", str(error), maxsplit=1)[0], 400)


def _check_size(stored: BucketObject, found: "obstore.ObjectMeta") -> None:
    if found["size"] != stored.digest.size:
        raise Damaged(f"blob {stored.digest} has the wrong size in S3")


class Bucket:
    """A read raises `Damaged` if the object is gone or has the wrong size. An outage raises `Unavailable`."""

    def __init__(self, url: str) -> None:
        if not (match := _URL.fullmatch(url)):
            raise SetupError("the place for blobs is malformed: write s3://BUCKET or s3://BUCKET/PREFIX")
        self.url = url
        endpoints = (os.environ.get(name, "") for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
        endpoint = next(filter(None, endpoints), "")
        if endpoint and not re.fullmatch(r"https?://[A-Za-z0-9._:\[\]-]+(/[A-Za-z0-9._/-]*)?", endpoint):
            raise SetupError("AWS_ENDPOINT_URL is malformed: write https://HOST or http://HOST:PORT")

        def connect(retry_seconds: float, *, disable_bulk_delete: bool) -> S3Store:
            timeout = timedelta(seconds=_TRY_SECONDS)
            return S3Store(
                match[1],
                prefix=match[2].strip("/") or None,
                disable_bulk_delete=disable_bulk_delete,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": timeout},
                retry_config={
                    "max_retries": 100,
                    "retry_timeout": timedelta(seconds=retry_seconds),
                    "backoff": {"base": 3, "max_backoff": timedelta(seconds=retry_seconds / 4)},
                },
            )

        try:
            self._s3 = connect(_RETRY_SECONDS, disable_bulk_delete=True)
            self._impatient = connect(_BRIEF_RETRY_SECONDS, disable_bulk_delete=False)
        except (BaseError, ValueError) as error:
            raise SetupError(f"cannot use {url}: {_cause(error)}") from None
        self._requests = asyncio.Semaphore(_REQUESTS_MAX)
        self._files = asyncio.Semaphore(4)
        self._marker = ""
        self._logged_at = self._answered_at = self._failed_at = self._bulk_refused_at = float("-inf")

    async def claim(self, identity: str, *, expected: bool) -> None:
        """Marks the bucket as the one that the catalog `identity` describes.

        If the mark is `expected`, because that catalog already lists blobs, a bucket without it is refused.
        """
        self._marker = f"ledgers/{identity}"
        try:
            version = await self._read_text("format")
            if version is not None and not version.strip().isdigit():
                raise SetupError(f"{self.url} holds something else: choose an empty prefix")
            check_format(int(version or FORMAT_VERSION), self.url)
            if await self._read_text(self._marker) is None:
                # Matchyard 0.1.0 read the identity from a SQL_ASCII database as bytes, and wrote `ledgers/b'…'`.
                if expected and await self._read_text(f"ledgers/b'{identity}'") is None:
                    raise SetupError(f"this installation's blobs are not in {self.url}: name the place that it used")
                await obstore.put_async(self._impatient, "format", b"%d\n" % FORMAT_VERSION)
                await obstore.put_async(self._impatient, self._marker, b"\n")
        except (PermissionDeniedError, UnauthenticatedError, FileNotFoundError) as error:
            raise SetupError(f"cannot use {self.url}: {_cause(error)}") from None
        except BaseError as error:
            raise Unavailable(f"cannot reach {self.url}: {_cause(error)}") from None

    async def put(self, stored: BucketObject, source: bytes | Path) -> None:
        async with self._request(stored.digest.size, is_file=isinstance(source, Path)):
            await obstore.put_async(self._s3, stored.path, source, chunk_size=_PART_BYTES, max_concurrency=3)

    async def get(self, stored: BucketObject) -> bytes:
        return await self._get(stored, {})

    async def stream(
        self, stored: BucketObject, start: int, end: int, has_room: HasRoom = any_room
    ) -> AsyncGenerator[bytes]:
        """Makes a request for each part, so that a slow reader meets no time limit."""
        is_wide = has_room(min(end - start, 2 * _PART_BYTES) + CHUNK_COPIES * min(end - start, CHUNK_BYTES))
        part_bytes, piece_bytes = (_PART_BYTES, CHUNK_BYTES) if is_wide else (_SMALL_PART_BYTES, SMALL_PIECE_BYTES)

        def fetch(offset: int) -> asyncio.Task[bytes]:
            last = min(offset + part_bytes, end)
            return detach(self._get(stored, {} if is_one_request else {"range": (offset, last)}))

        # S3 refuses a range past the end of a truncated object, which would look like an outage. So only an object
        # whose size has been checked is read by ranges.
        is_one_request = start == 0 and end == stored.digest.size <= part_bytes
        if not is_one_request:
            async with self._reading(stored):
                _check_size(stored, await obstore.head_async(self._s3, stored.path))
        ahead = None
        try:
            for offset in range(start, end, part_bytes):
                part = await (ahead or fetch(offset))
                ahead = fetch(offset + part_bytes) if is_wide and offset + part_bytes < end else None
                for at in range(0, len(part), piece_bytes):
                    yield part[at : at + piece_bytes]
        finally:
            if ahead:
                ahead.cancel()

    async def delete(self, objects: Sequence[BucketObject]) -> None:
        """Deletes in bulk, or one by one where the service or the bucket's policy refuses that."""
        paths, refusal = [stored.path for stored in objects], None
        if time.monotonic() - self._bulk_refused_at > _BULK_DELETE_TRIED_EVERY_SECONDS:
            try:
                async with asyncio.timeout(2 * _TRY_SECONDS):
                    await obstore.delete_async(self._impatient, paths)
                return
            except (BaseError, OSError, NotImplementedError) as error:
                refusal = error
        for some in batches_by_length(paths, _DELETES_AT_ONCE):
            await asyncio.gather(*map(self._delete_one, some))
        if refusal:
            self._bulk_refused_at = time.monotonic()
            log.info("%s refused a bulk delete, so objects are deleted one by one: %s", self.url, _cause(refusal))

    async def _delete_one(self, path: str) -> None:
        async with self._request():
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._s3, path)

    async def _get(self, stored: BucketObject, options: "obstore.GetOptions") -> bytes:
        async with self._reading(stored):
            reply = await obstore.get_async(self._s3, stored.path, options=options)
            _check_size(stored, reply.meta)
            return bytes(await reply.bytes_async())

    @contextlib.asynccontextmanager
    async def _reading(self, stored: BucketObject) -> AsyncIterator[None]:
        async with self._request():
            try:
                yield
            except FileNotFoundError:
                # This fails if the whole bucket is out of sight, which must not empty the catalog.
                await obstore.head_async(self._s3, self._marker)
                raise Damaged(f"blob {stored.digest} is gone from S3") from None

    async def _read_text(self, path: str) -> str | None:
        try:
            reply = await obstore.get_async(self._impatient, path)
            return bytes(await reply.bytes_async()).decode("ascii", "replace")
        except FileNotFoundError:
            return None

    @contextlib.asynccontextmanager
    async def _request(self, upload_bytes: int = 0, *, is_file: bool = False) -> AsyncIterator[None]:
        """Waits for a turn, and gives the block a deadline."""
        queued_at = time.monotonic()
        seconds = _RETRY_SECONDS + _TRY_SECONDS + upload_bytes / _UPLOAD_BYTES_PER_SECOND_MIN
        async with self._files if is_file else contextlib.nullcontext(), self._requests:
            # In an outage, the calls that have waited fail with those ahead of them, so that no queue builds up.
            if self._answered_at < queued_at < self._failed_at:
                raise Unavailable(_OUTAGE)
            try:
                async with asyncio.timeout(seconds):
                    yield
            except (BaseError, OSError) as error:
                self._failed_at = time.monotonic()
                if self._failed_at - self._logged_at > 10:
                    self._logged_at = self._failed_at
                    log.warning("cannot use %s: %s", self.url, _cause(error))
                raise Unavailable(_OUTAGE) from error
            self._answered_at = time.monotonic()
