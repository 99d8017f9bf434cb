"""Forgets the oldest builds, by age and by size. Every replica may do this at the same time."""

import asyncio
import contextlib
import math
import time
from functools import partial

from ...common.errors import Exhausted, Unavailable
from ..database.builds import rows
from ..database.connections import Database

PRUNE_EVERY_SECONDS_MAX = 30.0
_PAUSE_SECONDS = 0.005


async def keep_pruning(database: Database, retention_seconds: float, bytes_max: int) -> None:
    while True:
        await asyncio.sleep(min(max(retention_seconds / 10, 1), PRUNE_EVERY_SECONDS_MAX))
        with contextlib.suppress(Exhausted, Unavailable):
            size = await _delete_oldest(database, time.time() - retention_seconds, math.inf)
            size += await _delete_oldest(database, math.inf, await database.read(rows.total_size) - bytes_max)
            if size:
                await database.shrink()


async def _delete_oldest(database: Database, started_before: float, size_wanted: float) -> int:
    """Returns the size of what it has deleted."""
    deleted, find = 0, partial(rows.oldest, started_before=started_before, now=time.time())
    while deleted < size_wanted and (builds := await database.read(find)):
        for key, size in builds:
            is_gone = False
            while not is_gone:
                is_gone = await database.write(partial(rows.delete_some, key=key))
                await asyncio.sleep(_PAUSE_SECONDS)
            if (deleted := deleted + size) >= size_wanted:
                break
    return deleted
