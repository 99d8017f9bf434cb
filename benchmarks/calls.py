"""Plain REAPI and Bots calls, so that one load runs against any server."""

import uuid

import grpc

from matchyard.protos import bots_pb2, bytestream_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.methods import methods_of
from matchyard.storage.digests import Digest

METHODS = [
    method
    for module in (re_pb, bots_pb2, bytestream_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in methods_of(service)
]
BLOBS_PER_BATCH = 500


def digest_of(data):
    return Digest.of(data).to_proto()


class Calls:
    """One connection, with an attribute for each RPC."""

    def __init__(self, address, methods=METHODS):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.aio.insecure_channel(address, options)
        for method in methods:
            make = getattr(self.channel, method.kind)
            setattr(self, method.name, make(method.path, method.request.SerializeToString, method.response.FromString))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.channel.close()

    async def upload(self, blobs):
        for start in range(0, len(blobs), BLOBS_PER_BATCH):
            request = re_pb.BatchUpdateBlobsRequest()
            for blob in blobs[start : start + BLOBS_PER_BATCH]:
                request.requests.add(digest=digest_of(blob), data=blob)
            reply = await self.BatchUpdateBlobs(request)
            assert not any(each.status.code for each in reply.responses), reply

    async def new_actions(self, number, needs=(), root=b"", arguments=("true",)):
        """Uploads that many distinct actions."""
        platform = re_pb.Platform(properties=[{"name": key, "value": value} for key, value in sorted(needs)])
        command = re_pb.Command(arguments=arguments, platform=platform).SerializeToString()
        action = re_pb.Action(command_digest=digest_of(command), input_root_digest=digest_of(root), platform=platform)
        actions = []
        for _ in range(number):
            action.salt = uuid.uuid4().bytes
            actions.append(action.SerializeToString())
        await self.upload([root, command, *actions])
        return [digest_of(action) for action in actions]

    async def run(self, action):
        """Executes one action, which has to succeed and not come from the cache. Returns its result."""
        async for operation in self.Execute(re_pb.ExecuteRequest(action_digest=action)):
            if operation.done:
                response = re_pb.ExecuteResponse.FromString(operation.response.value)
                assert response.HasField("result") and not response.cached_result, operation
                assert (response.status.code, response.result.exit_code) == (0, 0), response
                return response.result
        raise AssertionError("the stream ended before its operation was done")
