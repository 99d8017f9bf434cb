"""The interface through which the server reads and writes blobs, wherever their bytes are kept."""

from collections.abc import AsyncGenerator, Collection, Mapping
from pathlib import Path
from typing import Protocol

from ....common.budget import HasRoom
from ...digests import Digest
from ..blobs.incoming import IncomingBlob
from ..catalog.interface import Catalog


class BlobStore(Protocol):
    """Callers verify what they put, and never ask for the empty blob. Every read counts as a use."""

    @property
    def catalog(self) -> Catalog: ...

    @property
    def incoming(self) -> Path:
        """The folder for files on their way to `put_file`. It is emptied at each start."""

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        """Returns the blobs that are present."""

    def stream(self, digest: Digest, start: int, end: int, has_room: HasRoom) -> AsyncGenerator[bytes]:
        """Yields a range of a large blob, or raises `MissingBlobs`."""

    async def put(self, blobs: Mapping[Digest, bytes]) -> None:
        """Returns once the blobs would survive a kill."""

    async def put_file(self, digest: Digest, path: Path) -> None:
        """Stores a large blob. It may move the file away."""

    async def check(self, digests: Collection[Digest]) -> list[Digest]:
        """Hashes the stored copies and drops the damaged ones. Returns the blobs that are now absent."""


async def put_incoming(store: BlobStore, blob: IncomingBlob) -> None:
    """Stores a blob that has arrived whole. The caller verifies it first, and discards it afterwards."""
    content = blob.content()
    if isinstance(content, Path):
        await store.put_file(blob.digest, content)
    else:
        await store.put({blob.digest: content})
