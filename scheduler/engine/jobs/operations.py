"""An operation is one caller's handle on a job. Its name holds the job's id and the caller's token."""

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import lru_cache, partial

from google.longrunning import operations_proto_pb2 as operations_pb
from google.rpc import status_pb2

from ....common.errors import Code, Denied, NotFound
from ....common.limits import HEARTBEAT_SECONDS, MESSAGE_BYTES_MAX
from ....common.text import clip
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....protos.pulled_image import image_warning
from ....storage.digests import SHA256, Digest
from ...core.model import Caller, Job, State, find_caller
from ...identity import Requester
from ..paging import PAGE_BYTES_MAX, page_size, parse_token
from ..state.job_record import AnyJob, JobRecord
from ..state.state import EngineState
from ..views import FarmView

_NAME = re.compile(r"(?:.*/)?operations/([0-9]{1,18})-([0-9a-f]{1,32})", re.DOTALL)
_METADATA_URL = f"type.googleapis.com/{re_pb.ExecuteOperationMetadata.DESCRIPTOR.full_name}"
_RESPONSE_URL = f"type.googleapis.com/{re_pb.ExecuteResponse.DESCRIPTOR.full_name}"
_Stage = re_pb.ExecutionStage
_QUEUED, _EXECUTING, _COMPLETED = _Stage.QUEUED, _Stage.EXECUTING, _Stage.COMPLETED
_STAGE_FIELDS = {
    stage: re_pb.ExecuteOperationMetadata(stage=stage).SerializeToString() for stage in _Stage.Value.values()
}


class Operations:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def get(self, name: str, requester: Requester) -> operations_pb.Operation:
        """This counts as a poll, which shows that the caller still wants the result."""
        view = FarmView(self._state, requester)
        job, caller = await find_operation(view, name)
        self._watch(job, caller, 0)
        return await _operation(self._state, job, caller, view)

    def follow(self, name: str, requester: Requester) -> AsyncGenerator[operations_pb.Operation]:
        view = FarmView(self._state, requester)
        return self.follow_job(partial(find_operation, view, name), view)

    async def follow_job(
        self, find: Callable[[], Awaitable[tuple[AnyJob, Caller]]], view: FarmView
    ) -> AsyncGenerator[operations_pb.Operation]:
        """Yields the operation now, at each new stage and as a heartbeat, until it is done.

        `find` finds or starts the job. The caller is watching from the moment that it returns.
        """
        state, time = self._state, asyncio.get_running_loop().time
        job, caller = await find()
        self._watch(job, caller, 1)
        try:
            with state.signals.on([job.id]) as signal:
                while True:
                    told = _stage_of(job, caller)
                    # A caller that goes on to watch its queued job loses nothing by hearing of it a little later.
                    can_wait = told == _QUEUED and not caller.detached
                    yield await _operation(state, job, caller, view, can_wait=can_wait)
                    if told == _COMPLETED:
                        return
                    # A change that leaves the stage as it is, such as a retry, must not put the heartbeat off.
                    resend_at = time() + HEARTBEAT_SECONDS
                    while _stage_of(job, caller) == told and not state.trouble():
                        if not await signal.wait(resend_at - time()):
                            break
        finally:
            self._watch(job, caller, -1)

    async def wait(self, name: str, seconds: float | None, requester: Requester) -> operations_pb.Operation:
        """Returns the operation once it is done, or as it stands after `seconds`."""
        view = FarmView(self._state, requester)
        job, caller = await find_operation(view, name)

        async def found() -> tuple[AnyJob, Caller]:
            return job, caller

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), contextlib.aclosing(self.follow_job(found, view)) as operations:
                async for _ in operations:
                    pass
        return await _operation(self._state, job, caller, view)

    async def page(
        self, chosen: jobs_pb2.JobFilter, asked_size: int, token: str, requester: Requester
    ) -> operations_pb.ListOperationsResponse:
        """The newest job comes first. A token may end with how many of its first job's callers have been listed."""
        state = self._state
        job_token, _, caller_token = token.partition("-")
        size, before = page_size(asked_size), parse_token(job_token)
        listed = parse_token(caller_token) if caller_token else 0
        view = FarmView(state, requester)
        ids = await view.find_job_ids(chosen, before, size + 1)
        jobs, loaded = await view.load_page(ids[:size], with_results=True)

        async def reserve(size: int) -> None:
            requester.charge(min(PAGE_BYTES_MAX - room + size, MESSAGE_BYTES_MAX))

        reply, room = operations_pb.ListOperationsResponse(), PAGE_BYTES_MAX
        for index, job_id in enumerate(ids):
            if index == loaded or len(reply.operations) >= size or room <= 0:
                reply.next_page_token = str(job_id + 1)
                break
            for place, caller in enumerate(jobs[job_id].callers if job_id in jobs else ()):
                if caller.deleted or (job_id == before - 1 and place < listed):
                    continue
                if len(reply.operations) >= size or room <= 0:
                    reply.next_page_token = f"{job_id + 1}-{place}"
                    return reply
                reply.operations.append(await _operation(state, jobs[job_id], caller, view, reserve))
                room -= reply.operations[-1].ByteSize()
        return reply

    async def cancel(self, name: str, requester: Requester) -> None:
        """The job goes on while any other caller wants it."""
        job, caller = await self._own(name, requester)
        if isinstance(job, Job):
            jobs, why = self._state.core.jobs, f"cancelled by {requester.user}"
            await self._state.transact(lambda now: jobs.cancel_caller(job, caller, why, now))

    async def delete(self, name: str, requester: Requester) -> None:
        """Forgets the operation without cancelling the job."""
        state = self._state
        job, caller = await self._own(name, requester)
        if isinstance(job, JobRecord):
            deleted = dataclasses.replace(caller, deleted=True, detached=True)
            callers = tuple(deleted if one is caller else one for one in job.callers)
            await state.transact(lambda _: state.amend(dataclasses.replace(job, callers=callers)))
        else:
            await state.transact(lambda _: state.core.jobs.delete_caller(job, caller))

    async def _own(self, name: str, requester: Requester) -> tuple[AnyJob, Caller]:
        view = FarmView(self._state, requester)
        job, caller = await find_operation(view, name)
        if not requester.may_act_for(caller.user):
            raise Denied(f"the operation belongs to {clip(caller.user)}: only they or an operator can change it")
        return job, caller

    def _watch(self, job: AnyJob, caller: Caller, change: int) -> None:
        """Who watches is not stored, so this needs no transaction. The core acts on it in its next `settle`."""
        if isinstance(job, Job):
            self._state.touch(self._state.core.jobs.watchers.watch, job, caller, change)


def _name_of(job: AnyJob, caller: Caller) -> str:
    instance = job.instance
    return f"{instance}{'/' if instance else ''}operations/{job.id}-{caller.token}"


async def find_operation(view: FarmView, name: str) -> tuple[AnyJob, Caller]:
    if match := _NAME.fullmatch(name):
        for job in (await view.find_jobs([int(match[1])])).values():
            if caller := find_caller(job.callers, match[2]):
                return job, caller
    raise NotFound(f"there is no operation '{clip(name)}': it may have been deleted or pruned")


def _stage_of(job: AnyJob, caller: Caller) -> "_Stage.Value.ValueType":
    if job.outcome or caller.cancelled:
        return _COMPLETED
    # Once it has started it stays so through retries: Pants gives up after five steps back.
    return _EXECUTING if job.attempts else _QUEUED


def stage_metadata(stage: "_Stage.Value.ValueType", action: Digest) -> bytes:
    """A serialized ExecuteOperationMetadata."""
    return _STAGE_FIELDS[stage] + _action_fields(action)


@lru_cache(maxsize=2048)
def _action_fields(action: Digest) -> bytes:
    metadata = re_pb.ExecuteOperationMetadata()
    digest = metadata.action_digest
    digest.hash, digest.size_bytes, function = action
    if function != SHA256:
        metadata.digest_function = function
    return metadata.SerializeToString()


async def _operation(
    state: EngineState,
    job: AnyJob,
    caller: Caller,
    view: FarmView,
    reserve: Callable[[int], Awaitable[None]] | None = None,
    *,
    can_wait: bool = False,
) -> operations_pb.Operation:
    """The operation as it stands, once that is safely stored."""
    stage = _stage_of(job, caller)
    reply = operations_pb.Operation(name=_name_of(job, caller))
    metadata = reply.metadata
    metadata.type_url, metadata.value = _METADATA_URL, stage_metadata(stage, job.request.action)
    if stage == _COMPLETED:
        reserve = reserve or view.requester.reserve
        if job.outcome and job.outcome.result is not None:
            await reserve(job.outcome.result.ByteSize())
        response = _response(job, caller, view, state.resources.web_url)
        if caller.inline and response.HasField("result"):
            wanted = re_pb.ExecuteRequest.FromString(caller.inline)
            await state.storage.inline(
                response.result,
                job.request.action.function,
                stdout=wanted.inline_stdout,
                stderr=wanted.inline_stderr,
                files=wanted.inline_output_files,
                reserve=reserve,
            )
        packed = reply.response
        reply.done, packed.type_url, packed.value = True, _RESPONSE_URL, response.SerializeToString()
    return await state.confirmed(reply, can_wait)


def _response(job: AnyJob, caller: Caller, view: FarmView, web_url: str) -> re_pb.ExecuteResponse:
    outcome = job.outcome
    if caller.cancelled or outcome is None:
        return re_pb.ExecuteResponse(status=status_pb2.Status(code=Code.CANCELLED, message=caller.cancelled))
    response = re_pb.ExecuteResponse(result=outcome.result, cached_result=outcome.cached, status=outcome.status)
    if outcome.code:
        response.status.code, response.status.message = outcome.code, view.failure(job)
    if job.state == State.FAILED:
        response.message = f"Matchyard job {job.id}" + (f": {web_url}/jobs/{job.id}" if web_url else "")
    if warning := image_warning(outcome.result):
        response.message = f"{response.message}\nWarning: {warning}".lstrip()
    return response
