"""Serves REAPI's ActionCache, through which clients look up and store the results of actions."""

from ....common.errors import NotFound
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, digest_function
from ....storage.resource_names import check_instance_name
from ....storage.server import ActionCache, Storage
from ...transport.call import Call


class ActionCacheService:
    DESCRIPTOR = re_pb.DESCRIPTOR.services_by_name["ActionCache"]

    def __init__(self, cache: ActionCache, storage: Storage) -> None:
        self._cache, self._storage = cache, storage

    async def GetActionResult(self, request: re_pb.GetActionResultRequest, call: Call) -> re_pb.ActionResult:
        action = _action(request, call)
        result = await self._cache.get(request.instance_name, action)
        if result is None:
            raise NotFound(f"the action {action} has no cached result")
        if request.inline_stdout or request.inline_stderr or request.inline_output_files:
            await self._storage.inline(
                result,
                action.function,
                stdout=request.inline_stdout,
                stderr=request.inline_stderr,
                files=request.inline_output_files,
                reserve=call.reserve,
            )
        return result

    async def UpdateActionResult(self, request: re_pb.UpdateActionResultRequest, call: Call) -> re_pb.ActionResult:
        action, result = _action(request, call), request.action_result
        result.execution_metadata.SetInParent()  # Buck2 refuses a hit that has none.
        await call.reserve(result.ByteSize())
        await self._cache.put(request.instance_name, action, result, call.user)
        return result


def _action(request: re_pb.GetActionResultRequest | re_pb.UpdateActionResultRequest, call: Call) -> Digest:
    check_instance_name(request.instance_name)
    call.check_instance(request.instance_name)
    return Digest.from_proto(request.action_digest, digest_function(request.digest_function))
