"""Cancels unfinished jobs. That goes a little at a time, so that other calls run in between."""

from collections.abc import Sequence
from functools import partial

from ....common.errors import Denied
from ....common.text import clip
from ....protos import jobs_pb2
from ...core.model import Job
from ...database import history
from ...identity import Requester
from ..state.pacing import paced
from ..state.state import EngineState
from ..views import FarmView

JOBS_CANCELLED_PER_STEP = 20


class JobRemoval:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def cancel(self, chosen: jobs_pb2.JobFilter, requester: Requester) -> list[int]:
        """Returns the ids of the jobs that were still unfinished, oldest first."""
        state = self._state
        ids = await FarmView(state, requester).find_job_ids(chosen, history.ID_MAX, history.ID_MAX)
        jobs = [job for job_id in ids if (job := state.core.jobs.live.get(job_id))]
        async for job in paced(jobs, state.clock):
            if not any(map(requester.may_act_for, [job.user, *(caller.user for caller in job.callers)])):
                raise Denied(f"job {job.id} belongs to {clip(job.user)}: only they or an operator can cancel it")
        # The newest go first, so that a job is cancelled before the end of its dependency can fail it or start it.
        async for start in paced(range(0, len(jobs), JOBS_CANCELLED_PER_STEP), state.clock):
            state.apply(partial(self._cancel, jobs[start : start + JOBS_CANCELLED_PER_STEP], requester))
        await state.work_off()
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
