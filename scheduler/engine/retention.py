"""Forgetting what is old, a little at a time, so that commits go on in between."""

import asyncio
import contextlib
from collections.abc import Callable

from ...common.errors import Exhausted, Unavailable
from ..store import history
from ..store.database import Session
from .engine import Engine

ROWS_PER_STEP = 500
CHECK_EVERY_SECONDS_MAX = 600.0
# An action cache entry goes once it has been unused for this long.
UNUSED_RESULT_SECONDS = 90 * 86400.0


async def _in_steps(engine: Engine, prune: Callable[[Session, float, int], int], before: float) -> int:
    total = 0
    while True:
        pruned = await engine.database.write(lambda session: prune(session, before, ROWS_PER_STEP))
        total += pruned
        if pruned < ROWS_PER_STEP:
            return total


async def prune_jobs(engine: Engine, ended_before: float) -> int:
    await engine.journal.folded()
    return await _in_steps(engine, history.prune_jobs, ended_before)


async def keep_pruning(engine: Engine) -> None:
    retention = engine.parts.retention_seconds
    while True:
        with contextlib.suppress(Exhausted, Unavailable):
            await prune_jobs(engine, engine.clock() - retention)
            await _in_steps(engine, history.prune_events, engine.clock() - retention)
            await _in_steps(engine, history.prune_results, engine.clock() - UNUSED_RESULT_SECONDS)
        await asyncio.sleep(min(max(retention / 10, 1), CHECK_EVERY_SECONDS_MAX))
