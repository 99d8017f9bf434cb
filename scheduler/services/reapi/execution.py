"""REAPI's Execution service."""

import random
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing

from google.longrunning import operations_proto_pb2 as operations_pb
from google.protobuf.message import DecodeError

from ....common.limits import NAME_CHARS_MAX
from ....common.needs.language import Needs
from ....protos import dialect, records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs, digest_function
from ....storage.resources import check_instance_name
from ...core.model import Caller, Job
from ...engine.engine import Engine
from ...engine.jobs.intake import Arrival, cached, describe_action, lacking
from ...engine.jobs.operations import find_operation, follow
from ...engine.jobs.submissions import LABEL_CHARS_MAX
from ...engine.state.encoding import action_key
from ...transport.call import Call

INLINE_FILES_MAX = 1000
# Of their paths together, which are stored with each change to the job.
INLINE_PATH_CHARS_MAX = 100_000

_random = random.Random()


class ExecutionService:
    DESCRIPTOR = re_pb.DESCRIPTOR.services_by_name["Execution"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Execute(self, request: re_pb.ExecuteRequest, call: Call) -> AsyncIterator[operations_pb.Operation]:
        caller = Caller(f"{_random.getrandbits(64):016x}", call.user, bool(call.header(dialect.DETACHED_HEADER)))
        if request.inline_stdout or request.inline_stderr or request.inline_output_files:
            caller.inline = re_pb.ExecuteRequest(
                inline_stdout=request.inline_stdout,
                inline_stderr=request.inline_stderr,
                inline_output_files=_first_paths(request.inline_output_files),
            ).SerializeToString()
        job = await self._start(request, call, caller)
        async with aclosing(follow(self._engine, job, caller)) as operations:
            async for operation in operations:
                yield operation

    async def WaitExecution(
        self, request: re_pb.WaitExecutionRequest, call: Call
    ) -> AsyncIterator[operations_pb.Operation]:
        job, caller = await find_operation(self._engine, request.name, call)
        async with aclosing(follow(self._engine, job, caller)) as operations:
            async for operation in operations:
                yield operation

    async def _start(self, request: re_pb.ExecuteRequest, call: Call, caller: Caller) -> Job:
        engine, instance = self._engine, request.instance_name
        check_instance_name(instance)
        call.check_instance(instance)
        digest = Digest.from_proto(request.action_digest, digest_function(request.digest_function))
        origin = _origin(request, digest, call)
        arrival = await self._prepare(origin, digest, look_up=not request.skip_cache_lookup)
        job = None
        try:
            now = engine.begin()
            if origin.cacheable and not arrival.outcome:
                job = engine.core.jobs.join(action_key(instance, digest), caller, origin.spec.priority, now)
                engine.parts.counters.merged += job is not None
            if job is None:
                new = arrival.to_job(engine.last_job_id + 1, now)
                new.callers, caller.watchers = (caller,), 1  # Spares it a timer for the moment before `follow`.
                engine.core.jobs.submit([new], now)
                engine.last_job_id, caller.watchers, job = new.id, 0, new
        finally:
            if arrival.pin is not None and (job is None or job.callers[0] is not caller):
                engine.parts.storage.release(arrival.pin)
        engine.settle(now)
        return job

    async def _prepare(self, origin: records_pb2.JobOrigin, digest: Digest, *, look_up: bool) -> Arrival:
        parts, needs = self._engine.parts, Needs()
        try:
            opened = await parts.storage.open_action(digest)
            needs = describe_action(self._engine, opened, origin)
            if look_up and origin.cacheable:
                result = await parts.cache.get(origin.instance_name, digest)
                if result is not None:
                    return Arrival(origin, needs, outcome=cached(result))
            return Arrival(origin, needs, await parts.storage.pin_inputs(opened))
        except MissingBlobs as error:
            # In the response and not the call's status: Pants recovers from no other form.
            return Arrival(origin, needs, outcome=lacking(error))


def _first_paths(paths: Sequence[str]) -> Iterator[str]:
    room = INLINE_PATH_CHARS_MAX
    for path in paths[:INLINE_FILES_MAX]:
        if len(path) <= room:
            room -= len(path)
            yield path


def _origin(request: re_pb.ExecuteRequest, digest: Digest, call: Call) -> records_pb2.JobOrigin:
    origin = records_pb2.JobOrigin(instance_name=request.instance_name, user=call.user)
    spec = origin.spec
    spec.action_digest.hash, spec.action_digest.size_bytes = digest.hash, digest.size
    spec.digest_function, spec.priority = request.digest_function, request.execution_policy.priority
    if not (header := call.header(dialect.REQUEST_METADATA_HEADER)):
        return origin
    try:
        metadata = re_pb.RequestMetadata.FromString(header)
    except DecodeError:
        return origin
    spec.group = metadata.tool_invocation_id[:NAME_CHARS_MAX]
    spec.name = origin.target = metadata.target_id[: LABEL_CHARS_MAX - len("target=")]
    origin.mnemonic = metadata.action_mnemonic[:NAME_CHARS_MAX]
    tags = {"invocation": spec.group, "target": origin.target, "mnemonic": origin.mnemonic}
    spec.tags.extend(f"{key}={value}" for key, value in tags.items() if value)
    return origin
