"""Opening and closing the server's blobs."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ...storage.batching import background
from ...storage.local import open_local
from ...storage.remote import open_remote
from ...storage.store import Store
from .content import Content


@contextlib.asynccontextmanager
async def open_content(
    folder: Path, *, max_bytes: int, fsync: bool, remote: str | None = None, ledger: str | None = None
) -> AsyncIterator[Content]:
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
        content = Content(store, max_bytes)
        try:
            async with background(content.maintain()):
                yield content
        finally:
            await content.uploads.close()
