"""A small content store over real gRPC, which misbehaves on request and records what it is asked."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from matchyard.common.errors import Code
from matchyard.common.limits import KIB
from matchyard.protos import bytestream_pb2 as bs_pb
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.protos import reports_pb2
from matchyard.protos.methods import methods_of
from matchyard.storage.digests import Digest
from matchyard.storage.resource_names import parse_read_name, parse_write_name

SERVICES = [
    re_pb.DESCRIPTOR.services_by_name["ContentAddressableStorage"],
    bs_pb.DESCRIPTOR.services_by_name["ByteStream"],
    reports_pb2.DESCRIPTOR.services_by_name["Blobs"],
]
READ_CHUNK_BYTES = 256 * KIB


class FaultyStore:
    """Keeps gRPC's default limit of 4 MiB on a message, as many servers do."""

    def __init__(self):
        self.blobs = {}
        self.calls = []
        self.reported = []
        self.streamed_bytes = 0
        # Faults: how many messages each coming stream lasts, and what the store cannot do.
        self.breaks = []
        self.unimplemented = set()
        self.forgets_partial_uploads = False
        self.wrong_offset_code = "INVALID_ARGUMENT"
        self._partial = {}
        self._server = grpc.server(ThreadPoolExecutor(8), [self._handlers(service) for service in SERVICES])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()

    def put(self, content):
        data = content if isinstance(content, bytes) else content.SerializeToString()
        self.blobs[Digest.of(data)] = data
        return Digest.of(data)

    def _handlers(self, service):
        handlers = {}
        for method in methods_of(service):

            def handle(request, context, name=method.name):
                self.calls.append(name)
                if name in self.unimplemented:
                    context.abort(grpc.StatusCode.UNIMPLEMENTED, name)
                return getattr(self, name)(request, context)

            handlers[method.name] = getattr(grpc, f"{method.kind}_rpc_method_handler")(
                handle, method.request.FromString, method.response.SerializeToString
            )
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _until_broken(self, messages, context):
        lasts = self.breaks.pop(0) if self.breaks else None
        for number, message in enumerate(messages):
            if number == lasts:
                context.abort(grpc.StatusCode.UNAVAILABLE, "the connection broke")
            self.streamed_bytes += len(message.data)
            yield message

    def FindMissingBlobs(self, request, context):
        missing = [digest for digest in request.blob_digests if Digest.from_proto(digest) not in self.blobs]
        return re_pb.FindMissingBlobsResponse(missing_blob_digests=missing)

    def BatchUpdateBlobs(self, request, context):
        reply = re_pb.BatchUpdateBlobsResponse()
        for entry in request.requests:
            matches = self.put(entry.data) == Digest.from_proto(entry.digest)
            reply.responses.add(digest=entry.digest, status={"code": Code.OK if matches else Code.INVALID_ARGUMENT})
        return reply

    def BatchReadBlobs(self, request, context):
        reply = re_pb.BatchReadBlobsResponse()
        for digest in reversed(request.digests):
            data = self.blobs.get(Digest.from_proto(digest))
            reply.responses.add(digest=digest, data=data, status={"code": Code.NOT_FOUND if data is None else Code.OK})
        return reply

    def Read(self, request, context):
        data = self.blobs.get(parse_read_name(request.resource_name).digest)
        if data is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such blob")
        starts = range(request.read_offset, len(data), READ_CHUNK_BYTES)
        return self._until_broken((bs_pb.ReadResponse(data=data[at : at + READ_CHUNK_BYTES]) for at in starts), context)

    def Write(self, requests, context):
        name = ""
        for request in self._until_broken(requests, context):
            name = name or request.resource_name
            data = self._partial.setdefault(name, bytearray())
            if request.write_offset not in (0, len(data)):
                context.abort(grpc.StatusCode[self.wrong_offset_code], "wrong offset")
            data[request.write_offset :] = request.data
            if request.finish_write and self.put(bytes(data)) == parse_write_name(name).digest:
                return bs_pb.WriteResponse(committed_size=len(data))
        return context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the data does not match its digest")

    def QueryWriteStatus(self, request, context):
        if request.resource_name not in self._partial:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such upload")
        reply = bs_pb.QueryWriteStatusResponse(committed_size=len(self._partial[request.resource_name]))
        if self.forgets_partial_uploads:
            self._partial.clear()
        return reply

    def CheckBlobs(self, request, context):
        self.reported += map(Digest.from_proto, request.digests)
        return reports_pb2.CheckBlobsResponse()
