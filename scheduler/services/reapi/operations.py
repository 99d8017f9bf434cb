"""The Operations service, which offers other ways to reach what Execute started."""

from google.longrunning import operations_proto_pb2 as operations_pb
from google.protobuf import empty_pb2

from ....common.errors import BadRequest
from ....common.text import clip
from ....protos import jobs_pb2
from ...engine import Engine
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
        return await self._engine.operations.get(request.name, call)

    async def WaitOperation(self, request: operations_pb.WaitOperationRequest, call: Call) -> operations_pb.Operation:
        seconds = request.timeout.seconds + request.timeout.nanos / 1e9 if request.HasField("timeout") else None
        return await self._engine.operations.wait(request.name, seconds, call)

    async def ListOperations(
        self, request: operations_pb.ListOperationsRequest, call: Call
    ) -> operations_pb.ListOperationsResponse:
        instance = f"/{request.name}".removesuffix("/operations")[1:]
        call.check_instance(instance)
        if (states := _FILTERS.get(request.filter.replace(" ", "").lower())) is None:
            raise BadRequest(f"the filter '{clip(request.filter)}' is not supported: use done=true or done=false")
        chosen = jobs_pb2.JobFilter(instance_names=[instance], states=states)
        return await self._engine.operations.page(chosen, request.page_size, request.page_token, call)

    async def CancelOperation(self, request: operations_pb.CancelOperationRequest, call: Call) -> empty_pb2.Empty:
        await self._engine.operations.cancel(request.name, call)
        return empty_pb2.Empty()

    async def DeleteOperation(self, request: operations_pb.DeleteOperationRequest, call: Call) -> empty_pb2.Empty:
        await self._engine.operations.delete(request.name, call)
        return empty_pb2.Empty()
