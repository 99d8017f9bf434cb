"""The server's own record of what ran where."""

import grpc
from google.longrunning import operations_pb2, operations_pb2_grpc

from matchyard.protos import remote_execution_pb2 as re_pb


def executions(farm, instance=""):
    """The ExecuteResponse of each finished operation, by its action's HASH/SIZE."""
    responses = {}
    with grpc.insecure_channel(farm.address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = operations_pb2.ListOperationsRequest(name=instance, page_size=1000)
        page = operations_pb2_grpc.OperationsStub(channel).ListOperations(request, timeout=60, wait_for_ready=True)
    assert not page.next_page_token
    for operation in page.operations:
        if operation.done:
            action = re_pb.ExecuteOperationMetadata.FromString(operation.metadata.value).action_digest
            responses[f"{action.hash}/{action.size_bytes}"] = re_pb.ExecuteResponse.FromString(operation.response.value)
    return responses


def bots_used(farm, instance=""):
    return {response.result.execution_metadata.worker for response in executions(farm, instance).values()}


def runs(farm, instance=""):
    """Each action that a bot ran, with its start, which would change if it ran again."""
    return {
        action: response.result.execution_metadata.worker_start_timestamp.ToNanoseconds()
        for action, response in executions(farm, instance).items()
    }
