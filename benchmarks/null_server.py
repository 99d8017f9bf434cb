"""What grpc.aio alone costs: a server that passes each action to any bot, and matches, checks and stores nothing.

python -m benchmarks.null_server HOST:PORT
"""

import asyncio
import itertools
import sys

import grpc
import uvloop
from google.longrunning import operations_proto_pb2 as operations_pb

from benchmarks.calls import METHODS
from matchyard.protos import bots_pb2
from matchyard.protos import remote_execution_pb2 as re_pb


class Relay:
    def __init__(self):
        self._blobs, self._waiting, self._work = {}, {}, asyncio.Queue()
        self._names = map(str, itertools.count())

    async def BatchUpdateBlobs(self, request, context):
        self._blobs.update((each.digest.hash, each.data) for each in request.requests)
        return re_pb.BatchUpdateBlobsResponse()

    async def Execute(self, request, context):
        lease = bots_pb2.Lease(id=next(self._names), state=bots_pb2.PENDING)
        lease.payload.Pack(re_pb.Action.FromString(self._blobs[request.action_digest.hash]))
        ended = self._waiting[lease.id] = asyncio.get_running_loop().create_future()
        self._work.put_nowait(lease)
        await context.write(operations_pb.Operation(name=lease.id))
        done = operations_pb.Operation(name=lease.id, done=True)
        done.response.Pack(re_pb.ExecuteResponse(result=re_pb.ActionResult.FromString(await ended)))
        await context.write(done)

    async def CreateBotSession(self, request, context):
        return bots_pb2.BotSession(name=next(self._names), bot_id=request.bot_session.bot_id, status=bots_pb2.OK)

    async def UpdateBotSession(self, request, context):
        session = request.bot_session
        for lease in list(session.leases):
            if lease.state == bots_pb2.COMPLETED:
                self._waiting.pop(lease.id).set_result(lease.result.value)
                session.leases.remove(lease)
        if not session.leases:
            session.leases.append(await self._work.get())
        return session


async def serve(address):
    server, relay = grpc.aio.server(), Relay()
    for method in METHODS:
        if behaviour := getattr(relay, method.name, None):
            wrap = getattr(grpc, f"{method.kind}_rpc_method_handler")
            handler = wrap(behaviour, method.request.FromString, method.response.SerializeToString)
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(method.service, {method.name: handler})]
            )
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
