"""Opening and closing the server's blobs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ...storage.local import open_local
from .content import Content


@contextlib.asynccontextmanager
async def open_content(folder: Path, *, max_bytes: int, fsync: bool) -> AsyncIterator[Content]:
    async with open_local(folder, max_bytes=max_bytes, fsync=fsync) as store:
        content = Content(store, max_bytes)
        upkeep = asyncio.create_task(content.maintain())
        try:
            yield content
        finally:
            upkeep.cancel()
            await asyncio.wait([upkeep])
            await content.uploads.close()
