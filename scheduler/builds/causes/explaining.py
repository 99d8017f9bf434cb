"""Says why one job ran, and groups the actions of a build by why they ran."""

import time
from collections.abc import Sequence
from contextlib import aclosing

from ....common.errors import BadRequest, NotFound
from ....common.limits import MIB
from ....common.lru import LruCache
from ....common.needs.masking import MASK
from ....common.text import clip
from ....protos import causes_pb2, jobs_pb2
from ....protos.causes_pb2 import BuildCauses, Cause, Difference
from ....storage.server import Storage
from ...identity import Requester
from ..idle_turns import IdleTurns
from ..job_tables import JobTables, StoredJob, chosen_instances
from ..redaction import is_secret_name, without_evident_secrets
from . import wording
from .differences import compare
from .tracing import KnownCauses, Tracer

JOBS_PER_BUILD_MAX = 20_000
GROUPS_MAX, EXAMPLES_MAX = 100, 5
WORK_SECONDS = 1.0
JOBS_PER_STEP = 10
VALUE_CHARS_MAX = 1000
# About what it costs to explain one job.
_JOB_SECONDS = 0.001


class _Progress:
    """How far a build has been explained. A job's cause does not change, so each is worked out once."""

    def __init__(self) -> None:
        self.done: set[int] = set()
        self.groups: dict[tuple[int, str], BuildCauses.Group] = {}

    def add(self, job: StoredJob, cause: Cause) -> None:
        if (group := self.groups.get((cause.kind, cause.text))) is None:
            cause.ClearField("steps")
            group = self.groups[cause.kind, cause.text] = BuildCauses.Group(cause=cause)
        group.actions += 1
        if len(group.examples) < EXAMPLES_MAX:
            group.examples.add(job_id=job.id, target=job.origin.target or job.origin.first_output)


class Explainer:
    def __init__(self, jobs: JobTables, storage: Storage, turns: IdleTurns) -> None:
        self._jobs, self._storage, self._turns = jobs, storage, turns
        self._known: KnownCauses = LruCache(16 * MIB)
        self._builds: LruCache[tuple[object, ...], _Progress] = LruCache(32 * MIB)

    async def _job(self, job_id: int, requester: Requester) -> StoredJob:
        for job in await self._jobs.get([job_id], requester):
            return job
        raise NotFound(f"there is no job {job_id}: see `matchyard job list`")

    async def diff(self, request: causes_pb2.DiffJobRequest, requester: Requester) -> causes_pb2.JobDiff:
        if request.other_id and request.other_id == request.id:
            raise BadRequest(f"job {request.id} cannot be compared with itself: name another job, or none")
        await self._jobs.catch_up()
        tracer, job = Tracer(self._jobs, self._storage, requester, self._known), await self._job(request.id, requester)
        other = await self._job(request.other_id, requester) if request.other_id else await tracer.runs.last_run(job)
        reply = causes_pb2.JobDiff(job_id=job.id, other_id=other.id if other else 0)
        if other:
            found = await compare(self._storage, other, job)
            reply.differences.extend(_shown(one, request.with_values) for one in found.items)
            reply.has_more = found.has_more
        evident = None if request.other_id and not job.progress.cached else wording.evident(job)
        if evident or other is None:
            reply.causes.append(evident or wording.first_run())
            return reply
        async with aclosing(tracer.causes(job, other, found)) as causes:
            async for cause in causes:
                if all(cause.text != one.text for one in reply.causes):
                    reply.causes.append(cause)
        return reply

    async def build(self, request: causes_pb2.ExplainBuildRequest, requester: Requester) -> BuildCauses:
        instances = chosen_instances(requester, request.instance_names)
        await self._jobs.catch_up()
        jobs = await self._jobs.first_of_group(request.id, instances, JOBS_PER_BUILD_MAX + 1)
        key = request.id, requester.instances, *instances
        progress = self._builds.get(key) or _Progress()
        started = [one for one, state in jobs[:JOBS_PER_BUILD_MAX] if state != jobs_pb2.PENDING]
        waiting, stop_at = [one for one in started if one not in progress.done], time.monotonic() + WORK_SECONDS
        while waiting and time.monotonic() < stop_at:
            await self._explain(waiting[:JOBS_PER_STEP], progress, requester)
            del waiting[:JOBS_PER_STEP]
            await self._turns.wait(JOBS_PER_STEP * _JOB_SECONDS)
        self._builds.put(key, progress, 500 + 70 * len(progress.done) + 1500 * len(progress.groups))
        groups = sorted(progress.groups.values(), key=lambda group: -group.actions)
        return BuildCauses(
            groups=groups[:GROUPS_MAX],
            executed=sum(group.actions for group in groups),
            unlisted=sum(group.actions for group in groups[GROUPS_MAX:]),
            remaining=len(waiting),
            jobs=min(len(jobs), JOBS_PER_BUILD_MAX),
            is_cut=len(jobs) > JOBS_PER_BUILD_MAX,
        )

    async def _explain(self, ids: Sequence[int], progress: _Progress, requester: Requester) -> None:
        tracer = Tracer(self._jobs, self._storage, requester, self._known)
        for job in await self._jobs.get(ids, requester):
            if job.progress.attempts and job.id not in progress.done:
                if (cause := wording.evident(job)) is None:
                    other = await tracer.runs.last_run(job)
                    cause = await tracer.first_cause(job, other) if other else wording.first_run()
                if job.id not in progress.done:  # Another call may have got there meanwhile.
                    progress.add(job, cause)
            progress.done.add(job.id)


def _shown(found: Difference, with_values: bool) -> Difference:
    shown = Difference(part=found.part, change=found.change, name=clip(found.name, VALUE_CHARS_MAX))
    is_variable = found.part == Difference.ENVIRONMENT
    is_hidden = (is_variable and not with_values) or (
        found.part in (Difference.ENVIRONMENT, Difference.PLATFORM) and is_secret_name(found.name)
    )
    for side in ("before", "after"):
        if value := getattr(found, side)[: 4 * VALUE_CHARS_MAX]:
            setattr(shown, side, MASK if is_hidden else clip(without_evident_secrets(value), VALUE_CHARS_MAX))
    return shown
