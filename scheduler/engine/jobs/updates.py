"""Changes jobs that wait. That goes a little at a time, so that other calls run in between."""

from collections.abc import Sequence
from functools import partial

from ....common.errors import Denied
from ....common.text import clip
from ....protos import jobs_pb2
from ...core.model import Job, State
from ...database import history
from ...identity import Requester
from ..state.pacing import paced
from ..state.state import EngineState
from ..views import FarmView

JOBS_CHANGED_PER_STEP = 20


class JobUpdates:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def change_priority(self, chosen: jobs_pb2.JobFilter, priority: int, requester: Requester) -> list[int]:
        """Returns the ids of the jobs that were still waiting, oldest first."""
        state = self._state
        ids = await FarmView(state, requester).find_job_ids(chosen, history.ID_MAX, history.ID_MAX)
        jobs = [job for job_id in reversed(ids) if (job := state.core.jobs.live.get(job_id))]
        async for job in paced(jobs, state.clock):
            for user in [caller.user for caller in job.callers if not caller.cancelled] or [job.user]:
                if not requester.may_act_for(user):
                    raise Denied(f"job {job.id} runs for {clip(user)}: only an operator can change another user's job")
        changed = []
        async for start in paced(range(0, len(jobs), JOBS_CHANGED_PER_STEP), state.clock):
            changed += state.apply(partial(self._change, jobs[start : start + JOBS_CHANGED_PER_STEP], priority))
        return await state.confirmed(changed)

    def _change(self, jobs: Sequence[Job], priority: int, now: float) -> list[int]:
        waiting = [job for job in jobs if job.state == State.PENDING]
        for job in waiting:
            self._state.core.jobs.change_priority(job, priority, now)
        return [job.id for job in waiting]
