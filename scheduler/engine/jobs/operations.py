"""An operation is one caller's view of a job. Its name holds the job's id and the caller's token."""

import re
import time
from collections.abc import AsyncGenerator
from functools import lru_cache

from google.longrunning import operations_proto_pb2 as operations_pb
from google.rpc import status_pb2

from ....common.errors import Code, NotFound
from ....common.text import clip
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import SHA256, Digest
from ...core.model import Caller, Job, State
from ...transport.call import Call
from ...transport.heartbeats import HEARTBEAT_SECONDS
from ..engine import Engine

RESEND_SECONDS = HEARTBEAT_SECONDS

_NAME = re.compile(r"(?:.*/)?operations/([0-9]{1,18})-([0-9a-f]{1,32})", re.DOTALL)
_METADATA_URL = f"type.googleapis.com/{re_pb.ExecuteOperationMetadata.DESCRIPTOR.full_name}"
_RESPONSE_URL = f"type.googleapis.com/{re_pb.ExecuteResponse.DESCRIPTOR.full_name}"
_Stage = re_pb.ExecutionStage


def operation_name(job: Job, caller: Caller) -> str:
    instance = job.demand.instance
    return f"{instance}{'/' if instance else ''}operations/{job.id}-{caller.token}"


async def find_operation(engine: Engine, name: str, call: Call) -> tuple[Job, Caller]:
    if match := _NAME.fullmatch(name):
        job = (await engine.find_jobs([int(match[1])])).get(int(match[1]))
        if job and call.sees(job.demand.instance) and (caller := job.caller(match[2])):
            return job, caller
    raise NotFound(f"there is no operation '{clip(name)}': it may have been deleted or pruned")


def stage_of(job: Job, caller: Caller) -> "_Stage.Value.ValueType":
    if job.outcome or caller.cancelled:
        return _Stage.COMPLETED
    # Once it has started it stays so through retries: Pants gives up after five steps back.
    return _Stage.EXECUTING if job.attempts else _Stage.QUEUED


@lru_cache(maxsize=256)
def stage_metadata(stage: "_Stage.Value.ValueType", action: Digest) -> bytes:
    metadata = re_pb.ExecuteOperationMetadata(stage=stage)
    metadata.action_digest.hash, metadata.action_digest.size_bytes, function = action
    if function != SHA256:
        metadata.digest_function = function
    return metadata.SerializeToString()


async def operation(engine: Engine, job: Job, caller: Caller) -> operations_pb.Operation:
    """As it stands, and once that is safely stored."""
    stage = stage_of(job, caller)
    reply = operations_pb.Operation(name=operation_name(job, caller))
    reply.metadata.type_url, reply.metadata.value = _METADATA_URL, stage_metadata(stage, job.payload.digest)
    if stage == _Stage.COMPLETED:
        response = _response(job, caller, engine.parts.web_url)
        if caller.inline and response.HasField("result"):
            wanted = re_pb.ExecuteRequest.FromString(caller.inline)
            await engine.parts.storage.inline(
                response.result,
                job.payload.digest.function,
                stdout=wanted.inline_stdout,
                stderr=wanted.inline_stderr,
                files=wanted.inline_output_files,
            )
        reply.done, reply.response.type_url, reply.response.value = True, _RESPONSE_URL, response.SerializeToString()
    await engine.journal.committed()
    return reply


def _response(job: Job, caller: Caller, web_url: str) -> re_pb.ExecuteResponse:
    outcome = job.outcome
    if caller.cancelled or outcome is None:
        return re_pb.ExecuteResponse(status=status_pb2.Status(code=Code.CANCELLED, message=caller.cancelled))
    response = re_pb.ExecuteResponse(result=outcome.result, cached_result=outcome.cached, status=outcome.status)
    if outcome.code:
        response.status.code, response.status.message = outcome.code, outcome.message
    if job.state == State.FAILED:
        response.message = f"Matchyard job {job.id}" + (f": {web_url}/jobs/{job.id}" if web_url else "")
    return response


async def follow(engine: Engine, job: Job, caller: Caller) -> AsyncGenerator[operations_pb.Operation]:
    """The operation now, at each new stage and as a heartbeat, until it is done. The caller counts as watching."""
    engine.core.jobs.watch(job, caller, 1, engine.clock())
    try:
        with engine.signals.on([job.id]) as signal:
            while True:
                told = stage_of(job, caller)
                yield await operation(engine, job, caller)
                if told == _Stage.COMPLETED:
                    return
                # A change that leaves the stage as it is, such as a retry, must not put the heartbeat off.
                resend_at = time.monotonic() + RESEND_SECONDS
                while stage_of(job, caller) == told and not engine.journal.failure:
                    if not await signal.wait(resend_at - time.monotonic()):
                        break
    finally:
        engine.core.jobs.watch(job, caller, -1, engine.clock())
