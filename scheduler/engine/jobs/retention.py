"""Forgets old jobs, events and cached results, by age and by size, and gives their disk space back."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from functools import partial

from ....common.errors import Exhausted, Unavailable
from ...database import large_results, trimming
from ...database.trimming import Deleted
from ...database.usage.reports import delete_old_sums
from ..state.state import EngineState

PRUNE_EVERY_SECONDS_MAX = 600.0
# An action cache entry goes once it has been unused for this long.
UNUSED_RESULT_SECONDS = 90 * 86400.0
# What has passed its size is trimmed to this share of it, so that trimming is rare.
TRIMMED_TO_SHARE = 0.9
# Measuring reads every row. It is done once a second, or less often if it would take over this share of the time.
MEASURING_SHARE_MAX = 0.02


class Retention:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def prune(self, older_than_seconds: float) -> int:
        """Forgets the jobs that ended so long ago, with what is left of their live logs. Returns how many."""
        pruned = await self._delete_jobs(older_than_seconds)
        with contextlib.suppress(Exhausted, Unavailable):  # The jobs are gone either way.
            await self._state.database.shrink(is_asked=True)
        return pruned

    async def keep_pruning(self) -> None:
        state, retention = self._state, self._state.resources.retention_seconds
        await state.clock.settled()
        while True:
            with contextlib.suppress(Exhausted, Unavailable):
                rows = await self._delete_jobs(retention)
                rows += await self._delete(partial(trimming.delete_events, before=state.clock() - retention))
                rows += await self._delete_entries(state.clock() - UNUSED_RESULT_SECONDS)
                rows += await self._delete(partial(delete_old_sums, now=state.clock()))
                if rows:
                    await state.database.shrink()
            await asyncio.sleep(min(max(retention / 10, 1), PRUNE_EVERY_SECONDS_MAX))

    async def keep_trimming(self) -> None:
        seconds = 0.0
        while True:
            await asyncio.sleep(min(max(seconds / MEASURING_SHARE_MAX, 1), PRUNE_EVERY_SECONDS_MAX))
            with contextlib.suppress(Exhausted, Unavailable):
                seconds = await self._trim()

    async def _trim(self) -> float:
        """Returns how long the measuring took."""
        state, started = self._state, time.monotonic()
        cache_max, history_max = state.resources.cache_bytes_max, state.resources.history_bytes_max
        cache_size, unused = await trimming.cache_size(state.database), await trimming.unused_results(state.database)
        history_size = await trimming.history_size(state.database) if history_max else 0
        seconds, rows = time.monotonic() - started, len(unused)
        for result_hash in unused:
            await state.erase(partial(large_results.delete_unused, hashes=[result_hash]))
        if cache_size > cache_max:
            await state.resources.cache.results.store_uses()
            rows += await self._delete_entries(math.inf, cache_size - cache_max * TRIMMED_TO_SHARE)
        if history_max and history_size > history_max:
            rows += await self._delete_jobs(0, history_size - history_max * TRIMMED_TO_SHARE)
        if rows:
            await state.database.shrink()
        return seconds

    async def _delete_jobs(self, older_than_seconds: float, size_wanted: float = math.inf) -> int:
        state = self._state
        ended_before = state.clock() - older_than_seconds
        await state.work_off()  # After a restart, a job's dependents would otherwise never learn how it ended.
        await state.catch_up()
        step = partial(trimming.delete_jobs, before=ended_before, spared=state.core.jobs.handovers.takers.keys())
        return await self._delete(step, size_wanted)

    async def _delete_entries(self, unused_since: float, size_wanted: float = math.inf) -> int:
        try:
            return await self._delete(partial(trimming.delete_entries, before=unused_since), size_wanted)
        finally:
            # This also sends each entry's next hit to the table, which keeps its time of last use from going stale.
            self._state.resources.cache.results.note_deleted()

    async def _delete(self, step: Callable[..., Deleted], size_wanted: float = math.inf) -> int:
        """Repeats the step until that much is gone, or nothing is left for it. Returns the number of rows."""
        rows = 0
        while size_wanted > 0 and (deleted := await self._state.erase(partial(step, size_wanted=size_wanted))).rows:
            rows, size_wanted = rows + deleted.rows, size_wanted - deleted.size
            for lease_id in deleted.lease_ids:
                self._state.resources.live_logs.discard(lease_id)
        return rows
