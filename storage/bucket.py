"""Blobs as objects in S3."""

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

from ..common.errors import Damaged, SetupError, Unavailable
from ..common.limits import MIB
from ..common.text import clip
from .batching import detach
from .digests import FUNCTION_NAMES
from .ledger import VERSION, Copy, check_version
from .store import CHUNK_BYTES

log = logging.getLogger(__name__)

# S3 takes 10,000 parts, which at this size hold the largest blob.
_PART_BYTES = 8 * MIB
_REQUESTS_MAX = 64
_URL = re.compile(r"s3://([A-Za-z0-9][A-Za-z0-9._-]*)((?:/[A-Za-z0-9._=+-]+)*)/?")


def _path(copy: Copy) -> str:
    digest = copy.digest
    return f"blobs/{digest.hash[:2]}/{FUNCTION_NAMES[digest.function]}-{digest.hash}-{digest.size}.{copy.serial:x}"


def _cause(error: Exception) -> str:
    if isinstance(error, PermissionDeniedError | UnauthenticatedError):
        return "access is denied: check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the bucket's policy"
    if isinstance(error, FileNotFoundError):
        return "there is no such bucket"
    # What follows is the service's own answer, which can quote a key.
    return clip(re.split(r"[\n<]", str(error), maxsplit=1)[0], 400)


class Bucket:
    """A read raises Damaged if the object is gone or has the wrong size."""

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
        """Marks the bucket as the one that ledger `identity` describes, or checks that it is."""
        self._marker = f"ledgers/{identity}"
        try:
            version = await self._read_text("format")
            if version is not None and not version.strip().isdigit():
                raise SetupError(f"{self.url} holds something else: choose an empty prefix")
            check_version(int(version or VERSION), self.url)
            if await self._read_text(self._marker) is None:
                # Matchyard 0.1.0 read the identity from a SQL_ASCII database as bytes, and wrote `ledgers/b'…'`.
                if expected and await self._read_text(f"ledgers/b'{identity}'") is None:
                    raise SetupError(f"this installation's blobs are not in {self.url}: name the place that it used")
                await obstore.put_async(self._s3, "format", b"%d\n" % VERSION)
                await obstore.put_async(self._s3, self._marker, b"\n")
        except (PermissionDeniedError, UnauthenticatedError, FileNotFoundError) as error:
            raise SetupError(f"cannot use {self.url}: {_cause(error)}") from None
        except BaseError as error:
            raise Unavailable(f"cannot reach {self.url}: {_cause(error)}") from None

    async def put(self, copy: Copy, source: bytes | Path) -> None:
        async with self._files if isinstance(source, Path) else contextlib.nullcontext(), self._request():
            await obstore.put_async(self._s3, _path(copy), source, chunk_size=_PART_BYTES, max_concurrency=3)

    async def get(self, copy: Copy) -> bytes:
        return await self._get(copy, {})

    async def stream(self, copy: Copy, start: int, end: int) -> AsyncGenerator[bytes]:
        """A request for each part, so that a slow reader meets no time limit."""

        def fetch(offset: int) -> asyncio.Task[bytes]:
            return detach(self._get(copy, {"range": (offset, min(offset + _PART_BYTES, end))}))

        if start or start == end:
            # A range that starts past the end of a cut object would look like an outage.
            await self._get(copy, {"range": (0, 1)})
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

    async def delete(self, copies: Sequence[Copy]) -> None:
        async with self._request():
            with contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._s3, [_path(copy) for copy in copies])

    async def _get(self, copy: Copy, options: "obstore.GetOptions") -> bytes:
        async with self._request():
            try:
                reply = await obstore.get_async(self._s3, _path(copy), options=options)
                if reply.meta["size"] == copy.digest.size:
                    return bytes(await reply.bytes_async())
            except FileNotFoundError:
                # Fails if it is the whole bucket that is out of sight, which must not empty the ledger.
                await obstore.head_async(self._s3, self._marker)
            except BaseError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
        raise Damaged(f"blob {copy.digest} is cut short or gone from S3")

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
