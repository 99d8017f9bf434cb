"""Cancels unfinished jobs, and forgets what is old. Both go a little at a time, so that other calls run in between."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from ....common.errors import Denied, Exhausted, Unavailable
from ....common.text import clip
from ....protos import jobs_pb2
from ...core.model import Job
from ...database import history
from ...database.connections import Session
from ...identity import Requester
from ..state.state import EngineState
from ..views import FarmView

JOBS_CANCELLED_PER_STEP = 200
ROWS_PRUNED_PER_STEP = 500
PRUNE_EVERY_SECONDS_MAX = 600.0
# An action cache entry goes once it has been unused for this long.
UNUSED_RESULT_SECONDS = 90 * 86400.0


class JobRemoval:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def cancel(self, chosen: jobs_pb2.JobFilter, requester: Requester) -> list[int]:
        """Returns the ids of the jobs that were still unfinished, oldest first."""
        state = self._state
        ids = await FarmView(state, requester).find_job_ids(chosen, history.ID_MAX, history.ID_MAX)
        jobs = [job for job_id in ids if (job := state.core.jobs.live.get(job_id))]
        for job in jobs:
            if not any(map(requester.may_act_for, [job.user, *(caller.user for caller in job.callers)])):
                raise Denied(f"job {job.id} belongs to {clip(job.user)}: only they or an operator can cancel it")
        # The newest go first, so that a job is cancelled before the end of its dependency can fail it or start it.
        for start in range(0, len(jobs), JOBS_CANCELLED_PER_STEP):
            state.apply(partial(self._cancel, jobs[start : start + JOBS_CANCELLED_PER_STEP], requester))
            await asyncio.sleep(0)
        return await state.confirmed([job.id for job in reversed(jobs)])

    def _cancel(self, jobs: Sequence[Job], requester: Requester, now: float) -> None:
        """A run that other users share goes on for them."""
        why, core = f"cancelled by {requester.user}", self._state.core
        for job in jobs:
            own = [caller for caller in job.callers if requester.may_act_for(caller.user)]
            if len(own) == len(job.callers):
                core.jobs.cancel(job, why, now)
            for caller in own:
                core.jobs.cancel_caller(job, caller, why, now)

    async def prune(self, older_than_seconds: float) -> int:
        """Forgets the jobs that ended so long ago, with what is left of their live logs. Returns how many."""
        state, total = self._state, 0
        step = partial(history.prune_jobs, ended_before=state.clock() - older_than_seconds, limit=ROWS_PRUNED_PER_STEP)
        await state.catch_up()
        while pruned := await state.erase(step):
            total += len(pruned)
            for job in pruned:
                for attempt in job.attempts:
                    state.resources.live_logs.discard(attempt.lease_id)
        return total

    async def keep_pruning(self) -> None:
        retention = self._state.resources.retention_seconds
        while True:
            with contextlib.suppress(Exhausted, Unavailable):
                await self.prune(retention)
                await self._prune_rows(history.prune_events, retention)
                await self._prune_rows(history.prune_results, UNUSED_RESULT_SECONDS)
            await asyncio.sleep(min(max(retention / 10, 1), PRUNE_EVERY_SECONDS_MAX))

    async def _prune_rows(self, prune: Callable[[Session, float, int], int], older_than_seconds: float) -> None:
        before, pruned = self._state.clock() - older_than_seconds, ROWS_PRUNED_PER_STEP
        while pruned == ROWS_PRUNED_PER_STEP:
            pruned = await self._state.erase(lambda session: prune(session, before, ROWS_PRUNED_PER_STEP))
