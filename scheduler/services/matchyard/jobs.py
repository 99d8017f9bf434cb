"""The Jobs service, with which people submit, find, follow and end jobs."""

import contextlib
import math
from collections.abc import AsyncGenerator

from google.protobuf.empty_pb2 import Empty

from ....common.errors import BadRequest, Denied
from ....common.limits import JOBS_PER_REQUEST_MAX
from ....protos import jobs_pb2
from ...engine import Engine
from ...transport.call import Call
from ...transport.heartbeats import with_heartbeats
from ..holding import held_through_trouble

VALUES_PER_FILTER_MAX = 1000
TAGS_PER_FILTER_MAX = 64
GOT_AT_ONCE_MAX = 1000
# What the first release lacked, and would ignore in a request.
FEATURES = [
    "await-restart",
    "device-reservations",
    "forget",
    "pipelines",
    "preemption",
    "rerun",
    "retries",
    "throttles",
]


class JobsService:
    DESCRIPTOR = jobs_pb2.DESCRIPTOR.services_by_name["Jobs"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetFeatures(self, request: Empty, call: Call) -> jobs_pb2.Features:
        return jobs_pb2.Features(names=FEATURES)

    async def SubmitJobs(self, request: jobs_pb2.SubmitJobsRequest, call: Call) -> jobs_pb2.JobIds:
        call.check_instance(request.instance_name)
        return jobs_pb2.JobIds(ids=await self._engine.submissions.submit(request, call))

    async def RetryJobs(self, request: jobs_pb2.RetryJobsRequest, call: Call) -> jobs_pb2.JobIds:
        _check_count(len(request.ids), "job ids", JOBS_PER_REQUEST_MAX)
        if request.HasField("filter"):
            if not (request.filter.ids or request.filter.groups or request.filter.tags):
                raise BadRequest("say which jobs to retry: by id, group or tag")
            _check_filter(request.filter)
        return jobs_pb2.JobIds(ids=await self._engine.submissions.retry(request, call))

    async def GetJobs(self, request: jobs_pb2.JobIds, call: Call) -> jobs_pb2.JobList:
        _check_count(len(request.ids), "job ids", GOT_AT_ONCE_MAX)
        return await self._engine.jobs.get(request.ids, call)

    async def ListJobs(self, request: jobs_pb2.ListJobsRequest, call: Call) -> jobs_pb2.JobList:
        _check_filter(request.filter)
        return await self._engine.jobs.page(request, call)

    async def GetGroups(self, request: jobs_pb2.GetGroupsRequest, call: Call) -> jobs_pb2.GroupList:
        _check_count(len(request.names), "groups", VALUES_PER_FILTER_MAX)
        return await self._engine.jobs.groups(request.names, call)

    def WatchJobs(self, request: jobs_pb2.JobIds, call: Call) -> AsyncGenerator[jobs_pb2.JobList]:
        ids = list(dict.fromkeys(request.ids))
        _check_count(len(ids), "job ids", JOBS_PER_REQUEST_MAX)

        def watch(*_: object) -> AsyncGenerator[jobs_pb2.JobList]:
            return with_heartbeats(self._engine.jobs.watch(ids, call), jobs_pb2.JobList)

        return held_through_trouble(self._engine, watch(), watch, lambda _: jobs_pb2.JobList())

    async def ExplainJob(self, request: jobs_pb2.ExplainJobRequest, call: Call) -> jobs_pb2.Explanation:
        return await self._engine.jobs.explain(request, call)

    async def CancelJobs(self, request: jobs_pb2.CancelJobsRequest, call: Call) -> jobs_pb2.JobIds:
        chosen = request.filter
        if not (chosen.ids or chosen.groups or chosen.tags):
            raise BadRequest("say which jobs to cancel: by id, group or tag")
        _check_filter(chosen)
        chosen.states[:] = chosen.states or [jobs_pb2.PENDING, jobs_pb2.RUNNING]
        return jobs_pb2.JobIds(ids=await self._engine.removal.cancel(chosen, call))

    async def UpdateJobs(self, request: jobs_pb2.UpdateJobsRequest, call: Call) -> jobs_pb2.JobIds:
        chosen = request.filter
        if not (chosen.ids or chosen.groups or chosen.tags):
            raise BadRequest("say which jobs to change: by id, group or tag")
        if not request.HasField("priority"):
            raise BadRequest("say what to change: give a priority")
        _check_filter(chosen)
        chosen.states[:] = [jobs_pb2.PENDING]
        return jobs_pb2.JobIds(ids=await self._engine.updates.change_priority(chosen, request.priority, call))

    async def PruneJobs(self, request: jobs_pb2.PruneJobsRequest, call: Call) -> jobs_pb2.PruneJobsResponse:
        if call.instances is not None:
            raise Denied("pruning covers every instance, so it takes an operator who is not limited to some")
        if not request.older_than_seconds >= 0:
            raise BadRequest(f"an age is 0 seconds or more, not {request.older_than_seconds:g}")
        return jobs_pb2.PruneJobsResponse(pruned=await self._engine.retention.prune(request.older_than_seconds))

    async def ReadLog(self, request: jobs_pb2.ReadLogRequest, call: Call) -> AsyncGenerator[jobs_pb2.LogChunk]:
        log = await self._engine.logs.open(request, call)
        chunks = with_heartbeats(log.chunks(), log.empty_chunk) if request.follow else log.chunks()
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield chunk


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
