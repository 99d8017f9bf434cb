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

from ....common.errors import Damaged, SetupError, Unavailable
from ....common.limits import MIB
from ....common.tasks import detach
from ....common.text import clip
from .objects import FORMAT_VERSION, BucketObject, check_format
from .sizes import CHUNK_BYTES

log = logging.getLogger(__name__)

# S3 accepts 10,000 parts for one object. At this size, that is enough for the largest blob.
_PART_BYTES = 8 * MIB
_REQUESTS_MAX = 64
_URL = re.compile(r"s3://([A-Za-z0-9][A-Za-z0-9._-]*)((?:/[A-Za-z0-9._=+-]+)*)/?")


def _cause(error: Exception) -> str:
    if isinstance(error, PermissionDeniedError | UnauthenticatedError):
        return "access is denied: check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy"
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
        try:
            self._s3 = S3Store(
                match[1],
                prefix=match[2].strip("/") or None,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(seconds=30)},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise SetupError(f"cannot use {url}: {_cause(error)}") from None
        self._requests = asyncio.Semaphore(_REQUESTS_MAX)
        self._files = asyncio.Semaphore(4)
        self._marker = ""
        self._logged_at = float("-inf")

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
                await obstore.put_async(self._s3, "format", b"%d\n" % FORMAT_VERSION)
                await obstore.put_async(self._s3, self._marker, b"\n")
        except (PermissionDeniedError, UnauthenticatedError, FileNotFoundError) as error:
            raise SetupError(f"cannot use {self.url}: {_cause(error)}") from None
        except BaseError as error:
            raise Unavailable(f"cannot reach {self.url}: {_cause(error)}") from None

    async def put(self, stored: BucketObject, source: bytes | Path) -> None:
        async with self._files if isinstance(source, Path) else contextlib.nullcontext(), self._request():
            await obstore.put_async(self._s3, stored.path, source, chunk_size=_PART_BYTES, max_concurrency=3)

    async def get(self, stored: BucketObject) -> bytes:
        return await self._get(stored, {})

    async def stream(self, stored: BucketObject, start: int, end: int) -> AsyncGenerator[bytes]:
        """Makes a request for each part, so that a slow reader meets no time limit."""

        def fetch(offset: int) -> asyncio.Task[bytes]:
            last = min(offset + _PART_BYTES, end)
            return detach(self._get(stored, {} if is_one_request else {"range": (offset, last)}))

        # S3 refuses a range past the end of a truncated object, which would look like an outage. So only an object
        # whose size has been checked is read by ranges.
        is_one_request = start == 0 and end == stored.digest.size <= _PART_BYTES
        if not is_one_request:
            async with self._reading(stored):
                _check_size(stored, await obstore.head_async(self._s3, stored.path))
        ahead = None
        try:
            for offset in range(start, end, _PART_BYTES):
                part = await (ahead or fetch(offset))
                ahead = fetch(offset + _PART_BYTES) if offset + _PART_BYTES < end else None
                for at in range(0, len(part), CHUNK_BYTES):
                    yield part[at : at + CHUNK_BYTES]
        finally:
            if ahead:
                ahead.cancel()

    async def delete(self, objects: Sequence[BucketObject]) -> None:
        async with self._request():
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._s3, [stored.path for stored in objects])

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
            return bytes(await (await obstore.get_async(self._s3, path)).bytes_async()).decode("ascii", "replace")
        except FileNotFoundError:
            return None

    @contextlib.asynccontextmanager
    async def _request(self) -> AsyncIterator[None]:
        try:
            async with self._requests:
                yield
        except (BaseError, OSError) as error:
            if time.monotonic() - self._logged_at > 10:
                self._logged_at = time.monotonic()
                log.warning("cannot use %s: %s", self.url, _cause(error))
            raise Unavailable("S3 is unavailable; the server's log has the cause") from error
