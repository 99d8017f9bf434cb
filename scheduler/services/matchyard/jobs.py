"""Our Jobs service."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ....common.errors import BadRequest, Denied, NotReady
from ....common.limits import JOBS_PER_REQUEST_MAX
from ....common.text import clip
from ....protos import jobs_pb2
from ....storage.digests import MissingBlobs
from ...core.model import Job
from ...database import history
from ...engine.engine import Engine
from ...engine.jobs.operations import find_operation
from ...engine.jobs.retention import prune_jobs
from ...engine.jobs.retries import copies
from ...engine.jobs.submissions import Submissions
from ...engine.jobs.views import explain_job, job_view
from ...engine.paging import PAGE_BYTES_MAX, page_size, parse_token
from ...transport.call import Call
from ...transport.heartbeats import with_heartbeats
from .logs import read_log

VALUES_PER_FILTER_MAX = 1000
TAGS_PER_FILTER_MAX = 64
GOT_AT_ONCE_MAX = 1000
JOBS_PER_MESSAGE = 200
# A waiting job's reason follows the fleet, and nothing announces that.
REASONS_CHECKED_EVERY_SECONDS = 2.0


class JobsService:
    DESCRIPTOR = jobs_pb2.DESCRIPTOR.services_by_name["Jobs"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._submissions = Submissions(engine)

    async def SubmitJobs(self, request: jobs_pb2.SubmitJobsRequest, call: Call) -> jobs_pb2.JobIds:
        call.check_instance(request.instance_name)
        if call.instances is not None:
            others = {other for spec in request.jobs for other in (*spec.after, *spec.after_any) if other > 0}
            await self._get(sorted(others), call)
        specs = [(request.instance_name, spec) for spec in request.jobs]
        return jobs_pb2.JobIds(ids=await self._submissions.submit(specs, call.user, request.request_id))

    async def RetryJobs(self, request: jobs_pb2.RetryJobsRequest, call: Call) -> jobs_pb2.JobIds:
        jobs = await self._get(request.ids, call)
        for job in jobs:
            if job.outcome is None:
                raise NotReady(f"job {job.id} is still {job.state.name}: cancel it first, or wait for it to end")
        order = sorted(range(len(jobs)), key=lambda index: jobs[index].id)
        try:
            ids = await self._submissions.submit(
                copies([jobs[index] for index in order]), call.user, request.request_id
            )
        except MissingBlobs:
            raise NotReady("the command or inputs are no longer in the store: submit the job afresh") from None
        return jobs_pb2.JobIds(ids=[new_id for _, new_id in sorted(zip(order, ids, strict=False))])

    async def GetJobs(self, request: jobs_pb2.JobIds, call: Call) -> jobs_pb2.JobList:
        _check_count(len(request.ids), "job ids", GOT_AT_ONCE_MAX)
        jobs = await self._engine.get_jobs(request.ids, call.instances)
        reply = jobs_pb2.JobList(jobs=[job_view(job, with_result=True) for job in jobs])
        for job, view in zip(jobs, reply.jobs, strict=True):
            with contextlib.suppress(MissingBlobs, BadRequest):
                view.arguments[:] = (await self._engine.parts.storage.open_action(job.payload.digest)).command.arguments
        await self._engine.journal.committed()
        return reply

    async def ListJobs(self, request: jobs_pb2.ListJobsRequest, call: Call) -> jobs_pb2.JobList:
        size, before = page_size(request.page_size), parse_token(request.page_token)
        ids = await self._find(request.filter, call, before, size + 1)
        jobs = await self._engine.find_jobs(ids[:size], with_results=request.with_timings)
        reply, room = jobs_pb2.JobList(), PAGE_BYTES_MAX
        for index, job_id in enumerate(ids):
            if index == size or room <= 0:
                reply.next_page_token = str(job_id + 1)
                break
            # It may have been pruned, or have moved on, since the query.
            if (job := jobs.get(job_id)) and (
                not request.filter.states or job.state in list[int](request.filter.states)
            ):
                reply.jobs.append(job_view(job, with_timings=request.with_timings))
                room -= reply.jobs[-1].ByteSize()
        await self._engine.journal.committed()
        return reply

    def WatchJobs(self, request: jobs_pb2.JobIds, call: Call) -> AsyncGenerator[jobs_pb2.JobList]:
        return with_heartbeats(self._watch(request, call), jobs_pb2.JobList)

    async def _watch(self, request: jobs_pb2.JobIds, call: Call) -> AsyncGenerator[jobs_pb2.JobList]:
        engine, ids = self._engine, list(dict.fromkeys(request.ids))
        _check_count(len(ids), "job ids", JOBS_PER_REQUEST_MAX)
        with engine.signals.on(ids) as signal:
            changed = await self._get(ids, call)
            unfinished = {job.id: job for job in changed}
            told: dict[int, object] = {}
            while True:
                news = [job for job in changed if job.id in unfinished and told.get(job.id) != _standing(job)]
                for start in range(0, len(news), JOBS_PER_MESSAGE):
                    reply = jobs_pb2.JobList()
                    for job in news[start : start + JOBS_PER_MESSAGE]:
                        reply.jobs.append(job_view(job))
                        told[job.id] = _standing(job)
                        if job.outcome:
                            del unfinished[job.id]
                    await engine.journal.committed()
                    yield reply
                if not unfinished:
                    return
                engine.journal.check()
                changed = await signal.wait(REASONS_CHECKED_EVERY_SECONDS) or list(unfinished.values())

    async def ExplainJob(self, request: jobs_pb2.ExplainJobRequest, call: Call) -> jobs_pb2.Explanation:
        if request.operation_name:
            job, _ = await find_operation(self._engine, request.operation_name, call)
        else:
            [job] = await self._get([request.id], call)
        reply = explain_job(self._engine, job)
        await self._engine.journal.committed()
        return reply

    async def CancelJobs(self, request: jobs_pb2.CancelJobsRequest, call: Call) -> jobs_pb2.JobIds:
        engine, chosen = self._engine, request.filter
        if not (chosen.ids or chosen.groups or chosen.tags):
            raise BadRequest("say which jobs to cancel: by id, group or tag")
        chosen.states[:] = chosen.states or [jobs_pb2.PENDING, jobs_pb2.RUNNING]
        ids = await self._find(chosen, call, history.ID_MAX, history.ID_MAX)
        jobs = [job for job_id in ids if (job := engine.core.jobs.live.get(job_id))]
        for job in jobs:
            if not any(map(call.may_act_for, [job.user, *(caller.user for caller in job.callers)])):
                raise Denied(f"job {job.id} belongs to {clip(job.user)}: only they or an operator can cancel it")
        # Newest first, so that a job is cancelled before the end of its dependency can fail it or start it.
        for start in range(0, len(jobs), JOBS_PER_MESSAGE):
            now = engine.begin()
            for job in jobs[start : start + JOBS_PER_MESSAGE]:
                self._cancel(job, call, now)
            engine.settle(now)
            await asyncio.sleep(0)
        await engine.journal.committed()
        return jobs_pb2.JobIds(ids=[job.id for job in reversed(jobs)])

    async def PruneJobs(self, request: jobs_pb2.PruneJobsRequest, call: Call) -> jobs_pb2.PruneJobsResponse:
        if call.instances is not None:
            raise Denied("pruning covers every instance, so it takes an operator who is not limited to some")
        if not request.older_than_seconds >= 0:
            raise BadRequest(f"an age is 0 seconds or more, not {request.older_than_seconds:g}")
        pruned = await prune_jobs(self._engine, self._engine.clock() - request.older_than_seconds)
        return jobs_pb2.PruneJobsResponse(pruned=pruned)

    async def ReadLog(self, request: jobs_pb2.ReadLogRequest, call: Call) -> AsyncIterator[jobs_pb2.LogChunk]:
        [job] = await self._engine.get_jobs([request.id], call.instances)
        attempt = request.attempt

        def heartbeat() -> jobs_pb2.LogChunk:
            # A reader takes any other attempt than the last that it saw for a restart of the job.
            return jobs_pb2.LogChunk(attempt=attempt or max(len(job.attempts), 1))

        log = read_log(self._engine, job, request)
        async with contextlib.aclosing(with_heartbeats(log, heartbeat) if request.follow else log) as chunks:
            async for chunk in chunks:
                attempt = chunk.attempt
                yield chunk

    def _cancel(self, job: Job, call: Call, now: float) -> None:
        """A run that others share goes on for them."""
        why, jobs = f"cancelled by {call.user}", self._engine.core.jobs
        own = [caller for caller in job.callers if call.may_act_for(caller.user)]
        if len(own) == len(job.callers):
            jobs.cancel(job, why, now)
        for caller in own:
            jobs.cancel_caller(job, caller, why, now)

    async def _get(self, ids: Sequence[int], call: Call) -> list[Job]:
        _check_count(len(ids), "job ids", JOBS_PER_REQUEST_MAX)
        return await self._engine.get_jobs(ids, call.instances, with_results=False)

    async def _find(self, chosen: jobs_pb2.JobFilter, call: Call, before: int, limit: int) -> list[int]:
        _check_filter(chosen)
        for instance in chosen.instance_names:
            call.check_instance(instance)
        if call.instances is not None and not chosen.instance_names:
            chosen.instance_names.extend(call.instances)
        await self._engine.journal.folded()
        return await self._engine.database.read(lambda session: history.find_ids(session, chosen, before, limit))


def _standing(job: Job) -> object:
    return job.state, job.reason, len(job.attempts)


def _check_count(number: int, what: str, limit: int) -> None:
    if number > limit:
        raise BadRequest(f"the request has {number:,} {what}; the limit is {limit:,}")


def _check_filter(chosen: jobs_pb2.JobFilter) -> None:
    limits = {"ids": JOBS_PER_REQUEST_MAX, "tags": TAGS_PER_FILTER_MAX}
    for field, values in chosen.ListFields():
        if not isinstance(values, float):
            _check_count(len(values), field.name.replace("_", " "), limits.get(field.name, VALUES_PER_FILTER_MAX))
        elif math.isnan(values):
            raise BadRequest(f"the filter's `{field.name}` is not a time")
