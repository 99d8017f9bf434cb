"""REAPI's Execution service, through which build tools run their actions."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from hashlib import sha256

from google.longrunning import operations_proto_pb2 as operations_pb
from google.protobuf.message import DecodeError

from ....common.limits import NAME_CHARS_MAX
from ....protos import dialect, records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, digest_function
from ....storage.resource_names import check_instance_name
from ...engine import LABEL_CHARS_MAX, Engine
from ...transport.call import Call
from ..holding import held_through_trouble

INLINE_FILES_MAX = 1000
# The limit on their paths together, which are stored with each change to the job.
INLINE_PATH_CHARS_MAX = 100_000


class ExecutionService:
    DESCRIPTOR = re_pb.DESCRIPTOR.services_by_name["Execution"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def Execute(self, request: re_pb.ExecuteRequest, call: Call) -> AsyncGenerator[operations_pb.Operation]:
        check_instance_name(request.instance_name)
        call.check_instance(request.instance_name)
        digest = Digest.from_proto(request.action_digest, digest_function(request.digest_function))
        operations = self._engine.executions.execute(
            _origin(request, digest, call),
            digest,
            call,
            detached=bool(call.header(dialect.DETACHED_HEADER)),
            is_first_try=bool(call.header(dialect.FIRST_TRY_HEADER)),
            inline=_inlining(request),
        )
        return self._held(operations, call)

    def WaitExecution(self, request: re_pb.WaitExecutionRequest, call: Call) -> AsyncGenerator[operations_pb.Operation]:
        return self._held(self._engine.operations.follow(request.name, call), call)

    def _held(
        self, operations: AsyncGenerator[operations_pb.Operation], call: Call
    ) -> AsyncGenerator[operations_pb.Operation]:
        engine = self._engine
        return held_through_trouble(
            engine, operations, lambda latest: engine.operations.follow(latest.name, call), lambda latest: latest
        )


def _inlining(request: re_pb.ExecuteRequest) -> bytes:
    if not (request.inline_stdout or request.inline_stderr or request.inline_output_files):
        return b""
    return re_pb.ExecuteRequest(
        inline_stdout=request.inline_stdout,
        inline_stderr=request.inline_stderr,
        inline_output_files=_first_paths(request.inline_output_files),
    ).SerializeToString()


def _first_paths(paths: Sequence[str]) -> Iterator[str]:
    room = INLINE_PATH_CHARS_MAX
    for path in paths[:INLINE_FILES_MAX]:
        if len(path) <= room:
            room -= len(path)
            yield path


def _origin(request: re_pb.ExecuteRequest, digest: Digest, call: Call) -> records_pb2.JobOrigin:
    origin = records_pb2.JobOrigin(instance_name=request.instance_name, user=call.user)
    if request_id := call.header(dialect.REQUEST_ID_HEADER):
        # Hashed with the action, so that an id which is used again for other work finds nothing.
        origin.request_id = sha256(f"{digest} {request_id!r} {request.instance_name}".encode()).hexdigest()
    spec = origin.spec
    spec.action_digest.hash, spec.action_digest.size_bytes = digest.hash, digest.size
    spec.digest_function, spec.priority = request.digest_function, request.execution_policy.priority
    if request.skip_cache_lookup:
        spec.skip_cache_lookup = True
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
