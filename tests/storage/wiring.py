"""The storage services on a real gRPC server in the test's own process, and a plain client for them."""

import asyncio
import contextlib
import inspect
import random
import time
import uuid

import grpc
import pytest

from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos.methods import methods_of
from matchyard.scheduler.engine import ResultWriters
from matchyard.scheduler.services.matchyard.blobs import BlobsService
from matchyard.scheduler.services.reapi.bytestream import ByteStreamService
from matchyard.scheduler.services.reapi.capabilities import CapabilitiesService
from matchyard.scheduler.services.reapi.cas import CasService
from matchyard.scheduler.transport.addresses import Address
from matchyard.scheduler.transport.interface import Tuning
from matchyard.scheduler.transport.routes import routes_of
from matchyard.scheduler.transport.selection import new_transport, resolve_transport
from matchyard.storage.digests import SHA256, Digest
from matchyard.storage.resource_names import read_name, write_name
from matchyard.storage.server import open_storage
from tests.harness import TRANSPORT

KIB, MIB = 1 << 10, 1 << 20
SERVICES = (CasService, ByteStreamService, BlobsService, CapabilitiesService)


def noise(size, seed=0):
    return random.Random(f"{size} {seed}").randbytes(size)


@contextlib.contextmanager
def refused(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert text in caught.value.details()


def messages(name, data, offset=0, chunk=256 * KIB, finish=True):
    starts = range(0, max(len(data), 1), chunk)
    return [
        bs_pb.WriteRequest(
            resource_name="" if start else name,
            write_offset=offset + start,
            data=data[start : start + chunk],
            finish_write=finish and start == starts[-1],
        )
        for start in starts
    ]


def upload_name(digest, compressed=False):
    return write_name("", digest, str(uuid.uuid4()), compressed)


class Cas:
    """Has each RPC as an attribute. Like a default client, it takes replies of up to 4 MiB."""

    def __init__(self, channel, address, storage=None):
        self.address, self.storage = address, storage
        for service in SERVICES:
            for method in methods_of(service.DESCRIPTOR):
                call = getattr(channel, method.kind)(
                    method.path, method.request.SerializeToString, method.response.FromString
                )
                setattr(self, method.name, call)

    async def write(self, requests, **options):
        """Through the threaded client: grpc.aio's may turn an answer that comes in mid-write into INTERNAL."""
        loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
        with grpc.insecure_channel(
            self.address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        ) as channel:
            send = channel.stream_unary(
                "/google.bytestream.ByteStream/Write",
                bs_pb.WriteRequest.SerializeToString,
                bs_pb.WriteResponse.FromString,
            )
            call = send.future(iter(requests), **options)
            call.add_done_callback(lambda _: loop.call_soon_threadsafe(has_ended.set))
            await has_ended.wait()
            return call.result().committed_size

    async def put(self, data, function=SHA256):
        digest = Digest.of(data, function)
        assert await self.write(messages(upload_name(digest), data)) == len(data)
        return digest

    async def read(self, name, offset=0, limit=0):
        name = read_name("", name) if isinstance(name, Digest) else name
        request = bs_pb.ReadRequest(resource_name=name, read_offset=offset, read_limit=limit)
        return b"".join([reply.data async for reply in self.Read(request)])

    async def status(self, name):
        reply = await self.QueryWriteStatus(bs_pb.QueryWriteStatusRequest(resource_name=name))
        return reply.committed_size, reply.complete

    async def missing(self, *digests):
        function = digests[0].function
        request = re_pb.FindMissingBlobsRequest(blob_digests=[d.to_proto() for d in digests], digest_function=function)
        return [Digest.from_proto(d, function) for d in (await self.FindMissingBlobs(request)).missing_blob_digests]

    async def put_batch(self, *blobs, function=SHA256):
        request = re_pb.BatchUpdateBlobsRequest(digest_function=function)
        digests = [Digest.of(data, function) for data in blobs]
        for digest, data in zip(digests, blobs, strict=True):
            request.requests.add(digest=digest.to_proto(), data=data)
        replies = (await self.BatchUpdateBlobs(request)).responses
        assert [(reply.digest, reply.status.code) for reply in replies] == [(d.to_proto(), 0) for d in digests]
        return digests

    async def read_batch(self, *digests, **fields):
        request = re_pb.BatchReadBlobsRequest(
            digests=[d.to_proto() for d in digests], digest_function=digests[0].function, **fields
        )
        return list((await self.BatchReadBlobs(request)).responses)


def connect(address):
    return grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@contextlib.asynccontextmanager
async def serve(folder, max_bytes=1024 * MIB, evicting=True, fsync=False, **where):
    async with open_storage(folder, max_bytes=max_bytes, fsync=fsync, **where) as storage:
        if evicting:
            storage.start_evicting()
        server = new_transport(resolve_transport(TRANSPORT, None), Tuning())
        port = server.listen(Address("127.0.0.1", 0, "--listen"), None).port
        writers = ResultWriters()
        services = (
            CasService(storage, writers),
            ByteStreamService(storage, writers),
            BlobsService(storage),
            CapabilitiesService(),
        )
        await server.start(routes_of(services))
        try:
            async with connect(f"127.0.0.1:{port}") as channel:
                yield Cas(channel, f"127.0.0.1:{port}", storage)
        finally:
            await server.stop()


def directory(files=(), directories=()):
    """A Directory's bytes, from (name, digest) pairs."""
    message = re_pb.Directory()
    for name, digest in files:
        message.files.add(name=name, digest=digest.to_proto())
    for name, digest in directories:
        message.directories.add(name=name, digest=digest.to_proto())
    return message.SerializeToString()


async def action_on(storage, root, salt=b""):
    command = await storage.write(re_pb.Command(arguments=["true"]).SerializeToString(), root.function)
    action = re_pb.Action(command_digest=command.to_proto(), input_root_digest=root.to_proto(), salt=salt)
    return await storage.open_action(await storage.write(action.SerializeToString(), root.function))


async def eventually(condition, seconds=60):
    """Polls an async or plain `condition` without holding up the servers on this loop."""
    give_up_at = time.monotonic() + seconds
    while not (await value if inspect.isawaitable(value := condition()) else value):
        assert time.monotonic() < give_up_at, f"waited {seconds} s"
        await asyncio.sleep(0.02)


async def churn(cas, size, seed=0):
    """Writes `size` bytes that nothing needs."""
    for number in range(size // (200 * KIB)):
        await cas.put(noise(200 * KIB, f"churn {seed} {number}"))


def spoil(folder, data):
    """Changes one byte of a blob, wherever in `folder` it lies."""
    places = [(path, path.read_bytes().find(data[:64])) for path in folder.rglob("*") if path.is_file()]
    places = [(path, offset) for path, offset in places if offset >= 0]
    assert places
    for path, offset in places:
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes([data[0] ^ 1]))
