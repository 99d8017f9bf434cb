"""Forgetting what is old, a little at a time, so that commits go on in between."""

import asyncio
import contextlib
from collections.abc import Callable

from ....common.errors import Exhausted, Unavailable
from ...database import history
from ...database.connections import Session
from ..engine import Engine

ROWS_PER_STEP = 500
CHECK_EVERY_SECONDS_MAX = 600.0
# An action cache entry goes once it has been unused for this long.
UNUSED_RESULT_SECONDS = 90 * 86400.0


async def _in_steps(engine: Engine, prune: Callable[[Session, float, int], int], before: float) -> None:
    pruned = ROWS_PER_STEP
    while pruned == ROWS_PER_STEP:
        pruned = await engine.database.write(lambda session: prune(session, before, ROWS_PER_STEP))


async def prune_jobs(engine: Engine, ended_before: float) -> int:
    """With what is left of their live logs."""
    await engine.journal.folded()
    total = 0
    while pruned := await engine.database.write(lambda db: history.prune_jobs(db, ended_before, ROWS_PER_STEP)):
        total += len(pruned)
        for job in pruned:
            for attempt in job.attempts:
                engine.parts.live_logs.discard(attempt.lease_id)
    return total


async def keep_pruning(engine: Engine) -> None:
    retention = engine.parts.retention_seconds
    while True:
        with contextlib.suppress(Exhausted, Unavailable):
            await prune_jobs(engine, engine.clock() - retention)
            await _in_steps(engine, history.prune_events, engine.clock() - retention)
            await _in_steps(engine, history.prune_results, engine.clock() - UNUSED_RESULT_SECONDS)
        await asyncio.sleep(min(max(retention / 10, 1), CHECK_EVERY_SECONDS_MAX))
