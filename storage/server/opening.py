"""Opening and closing the server's blobs."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ..batching import background
from ..local import open_local
from ..remote import open_remote
from ..store import Store
from .storage import Storage


@contextlib.asynccontextmanager
async def open_storage(
    folder: Path, *, max_bytes: int, fsync: bool, remote: str | None = None, ledger: str | None = None
) -> AsyncIterator[Storage]:
    """Blobs are in `folder`, or in `remote` (s3://…) with a cache in `folder`.

    Servers share `remote` by sharing `ledger` (postgresql://…), which without it is not used.
    Raises SetupError, or Unavailable if either is away.
    """
    opening: contextlib.AbstractAsyncContextManager[Store]
    if remote is None:
        opening = open_local(folder, max_bytes=max_bytes, fsync=fsync)
    else:
        opening = open_remote(folder, remote, ledger, max_bytes=max_bytes, fsync=fsync)
    async with opening as store:
        content = Storage(store, max_bytes)
        try:
            async with background(content.maintain()):
                yield content
        finally:
            await content.uploads.close()
