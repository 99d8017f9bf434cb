"""The Operations service: other ways to reach what Execute started."""

import asyncio
import contextlib

from google.longrunning import operations_proto_pb2 as operations_pb
from google.protobuf import empty_pb2

from ....common.errors import BadRequest, Denied
from ....common.text import clip
from ....protos import jobs_pb2
from ...core.model import Caller, Job
from ...database import history
from ...engine.engine import Engine
from ...engine.jobs.operations import find_operation, follow, operation
from ...engine.paging import PAGE_BYTES_MAX, page_size, parse_token
from ...transport.call import Call

_FILTERS = {
    "": (),
    "done=true": (jobs_pb2.COMPLETED, jobs_pb2.FAILED, jobs_pb2.CANCELLED),
    "done=false": (jobs_pb2.PENDING, jobs_pb2.RUNNING),
}


class OperationsService:
    DESCRIPTOR = operations_pb.DESCRIPTOR.services_by_name["Operations"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetOperation(self, request: operations_pb.GetOperationRequest, call: Call) -> operations_pb.Operation:
        job, caller = await find_operation(self._engine, request.name, call)
        self._engine.core.jobs.watch(job, caller, 0, self._engine.clock())
        return await operation(self._engine, job, caller)

    async def WaitOperation(self, request: operations_pb.WaitOperationRequest, call: Call) -> operations_pb.Operation:
        job, caller = await find_operation(self._engine, request.name, call)
        seconds = request.timeout.seconds + request.timeout.nanos / 1e9 if request.HasField("timeout") else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), contextlib.aclosing(follow(self._engine, job, caller)) as operations:
                async for _ in operations:
                    pass
        return await operation(self._engine, job, caller)

    async def ListOperations(
        self, request: operations_pb.ListOperationsRequest, call: Call
    ) -> operations_pb.ListOperationsResponse:
        """Newest job first. A token may end with how many of its first job's callers have been listed."""
        engine, instance = self._engine, f"/{request.name}".removesuffix("/operations")[1:]
        call.check_instance(instance)
        if (states := _FILTERS.get(request.filter.replace(" ", "").lower())) is None:
            raise BadRequest(f"the filter '{clip(request.filter)}' is not supported: use done=true or done=false")
        chosen = jobs_pb2.JobFilter(instance_names=[instance], states=states)
        job_token, _, caller_token = request.page_token.partition("-")
        size, before = page_size(request.page_size), parse_token(job_token)
        listed = parse_token(caller_token) if caller_token else 0
        await engine.journal.folded()
        ids = await engine.database.read(lambda session: history.find_ids(session, chosen, before, size + 1))
        jobs = await engine.find_jobs(ids[:size])
        reply, room = operations_pb.ListOperationsResponse(), PAGE_BYTES_MAX
        for index, job_id in enumerate(ids):
            if index == size or len(reply.operations) >= size or room <= 0:
                reply.next_page_token = str(job_id + 1)
                break
            for place, caller in enumerate(jobs[job_id].callers if job_id in jobs else ()):
                if caller.deleted or (job_id == before - 1 and place < listed):
                    continue
                if len(reply.operations) >= size or room <= 0:
                    reply.next_page_token = f"{job_id + 1}-{place}"
                    return reply
                reply.operations.append(await operation(engine, jobs[job_id], caller))
                room -= reply.operations[-1].ByteSize()
        return reply

    async def CancelOperation(self, request: operations_pb.CancelOperationRequest, call: Call) -> empty_pb2.Empty:
        job, caller = await self._own(request.name, call)
        self._engine.core.jobs.cancel_caller(job, caller, f"cancelled by {call.user}", now := self._engine.begin())
        return await self._settle(now)

    async def DeleteOperation(self, request: operations_pb.DeleteOperationRequest, call: Call) -> empty_pb2.Empty:
        job, caller = await self._own(request.name, call)
        now = self._engine.begin()
        self._engine.core.jobs.delete_caller(job, caller)
        return await self._settle(now)

    async def _own(self, name: str, call: Call) -> tuple[Job, Caller]:
        job, caller = await find_operation(self._engine, name, call)
        if not call.may_act_for(caller.user):
            raise Denied(f"the operation belongs to {clip(caller.user)}: only they or an operator can change it")
        return job, caller

    async def _settle(self, now: float) -> empty_pb2.Empty:
        self._engine.settle(now)
        await self._engine.journal.committed()
        return empty_pb2.Empty()
