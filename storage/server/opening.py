"""Opens the server's storage on the store that its settings name, and closes it again."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ...common.tasks import background
from .storage import Storage
from .stores.disk import open_disk_store
from .stores.interface import BlobStore
from .stores.s3 import open_s3_store


@contextlib.asynccontextmanager
async def open_storage(
    folder: Path, *, max_bytes: int, fsync: bool, remote: str | None = None, ledger: str | None = None
) -> AsyncIterator[Storage]:
    """Keeps blobs in `folder`, or in the bucket `remote` (s3://…) with a cache in `folder`.

    `ledger` (postgresql://…) says where the catalog of that bucket is, so that several servers can share both. It is
    ignored without `remote`. A mistake in the settings raises `SetupError`, and an outage raises `Unavailable`.
    """
    opening: contextlib.AbstractAsyncContextManager[BlobStore]
    if remote is None:
        opening = open_disk_store(folder, max_bytes=max_bytes, fsync=fsync)
    else:
        opening = open_s3_store(folder, remote, ledger, max_bytes=max_bytes, fsync=fsync)
    async with (
        opening as store,
        contextlib.aclosing(Storage(store, max_bytes)) as storage,
        background(storage.maintain()),
    ):
        yield storage
