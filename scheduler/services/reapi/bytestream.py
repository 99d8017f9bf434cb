"""Serves ByteStream, which reads and writes blobs of any size a chunk at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from ....common.errors import BadRequest, NotFound
from ....common.tasks import detach
from ....protos import bytestream_pb2 as bs_pb
from ....protos import dialect
from ....protos import remote_execution_pb2 as re_pb
from ....protos.field_encoding import encode_field
from ....storage import compression
from ....storage.digests import Digest, MissingBlobs
from ....storage.resource_names import Resource, parse_read_name, parse_write_name
from ....storage.server import SMALL_BYTES_MAX, Storage, digest_mismatch
from ...transport.call import Call

_DATA = bs_pb.ReadResponse.DATA_FIELD_NUMBER
# Programs built on the Go SDK (remote-apis-sdks) send these names: its default, Reclient, Please, and LUCI's two.
_GO_SDK_TOOLS = frozenset({"remote-client", "re-client", "please", "cas", "isolate"})


def _tool(call: Call) -> str:
    try:
        metadata = re_pb.RequestMetadata.FromString(call.header(dialect.REQUEST_METADATA_HEADER) or b"")
    except DecodeError:
        return ""
    return metadata.tool_details.tool_name.lower()


def _write_reply(resource: Resource, compressed_size: int, call: Call) -> bs_pb.WriteResponse:
    """Returns the reply to a finished write. The protocol leaves open what a compressed write has committed.

    Bazel and Buck2 insist on the bytes that they sent. Siso and the Go SDK's `cas` package insist on the blob's size.
    Siso's tool name includes the path of its package.
    """
    plain = not resource.compressed or (tool := _tool(call)) in _GO_SDK_TOOLS or "siso" in tool
    return bs_pb.WriteResponse(committed_size=resource.digest.size if plain else compressed_size)


class ByteStreamService:
    DESCRIPTOR = bs_pb.DESCRIPTOR.services_by_name["ByteStream"]

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def Read(self, request: bs_pb.ReadRequest, call: Call) -> AsyncIterator[bytes]:
        resource = parse_read_name(request.resource_name)
        call.check_instance(resource.instance)
        if resource.compressed and request.read_limit:
            raise BadRequest("a compressed read cannot have a read limit")
        encoder = compression.compressor() if resource.compressed else None
        sent = False
        try:
            stream = self._storage.stream(resource.digest, request.read_offset, request.read_limit)
            async with contextlib.aclosing(stream) as chunks:
                if encoder and resource.digest.size > SMALL_BYTES_MAX:
                    frame = encoder.compressobj(resource.digest.size - request.read_offset)
                    async for chunk in chunks:
                        if data := await asyncio.to_thread(frame.compress, chunk):
                            yield encode_field(_DATA, data)
                    yield encode_field(_DATA, frame.flush())
                    return
                async for chunk in chunks:
                    sent = True
                    yield encode_field(_DATA, encoder.compress(chunk) if encoder else chunk)
        except MissingBlobs:
            raise NotFound(f"blob {resource.digest} is not in the store") from None
        if encoder and not sent:
            yield encode_field(_DATA, encoder.compress(b""))

    async def Write(self, requests: AsyncIterator[bs_pb.WriteRequest], call: Call) -> bs_pb.WriteResponse:
        if (request := await anext(requests, None)) is None:
            raise BadRequest("the write ended before its first message")
        resource = parse_write_name(request.resource_name)
        call.check_instance(resource.instance)
        digest = resource.digest
        self._storage.check_size(digest)
        if request.finish_write and not request.write_offset and digest.size <= SMALL_BYTES_MAX:
            return await self._write_whole(resource, request.data, call)
        # The write is shielded, because a client may hang up once it has sent its last message.
        if request.finish_write:
            return await asyncio.shield(detach(self._write_stream(resource, request, requests, call)))
        return await self._write_stream(resource, request, requests, call)

    async def _write_whole(self, resource: Resource, sent: bytes, call: Call) -> bs_pb.WriteResponse:
        digest = resource.digest
        data = compression.decompress(sent, digest.size) if resource.compressed else sent
        if (actual := Digest.of(data, digest.function)) != digest:
            raise digest_mismatch(digest, actual)
        await asyncio.shield(detach(self._storage.write_verified({digest: data})))
        return _write_reply(resource, len(sent), call)

    async def _write_stream(
        self, resource: Resource, request: bs_pb.WriteRequest, rest: AsyncIterator[bs_pb.WriteRequest], call: Call
    ) -> bs_pb.WriteResponse:
        digest, name, offset = resource.digest, request.resource_name, request.write_offset
        if not await self._storage.missing([digest]):
            # Buck2 takes an early answer for a broken stream.
            if not request.finish_write and "buck2" in _tool(call):
                async for request in rest:
                    if request.finish_write:
                        break
            return _write_reply(resource, -1, call)

        async with self._storage.open_upload(resource, offset) as upload:
            while True:
                if request.resource_name not in ("", name):
                    raise BadRequest("the resource name changed in the middle of a write")
                if request.write_offset != offset:
                    raise BadRequest(f"the write of {digest} is at offset {offset}, not {request.write_offset}")
                data = request.data
                offset += len(data)
                if offset > digest.size and not resource.compressed:
                    raise BadRequest(f"more data was sent than the size of {digest}")
                if request.finish_write:
                    await self._storage.finish_upload(upload, data)
                    return _write_reply(resource, offset, call)
                await upload.add(data)
                if (following := await anext(rest, None)) is None:
                    break
                request = following
            await upload.settle()
        # A reply with the full size would be taken for success.
        if resource.compressed or offset == digest.size:
            raise BadRequest(f"the write of {digest} ended without finish_write")
        return bs_pb.WriteResponse(committed_size=offset)

    async def QueryWriteStatus(
        self, request: bs_pb.QueryWriteStatusRequest, call: Call
    ) -> bs_pb.QueryWriteStatusResponse:
        """Reports an unknown upload as being at offset 0, because some clients cannot recover from NOT_FOUND."""
        resource = parse_write_name(request.resource_name)
        call.check_instance(resource.instance)
        offset = await self._storage.upload_progress(resource)
        if await self._storage.missing([resource.digest]):
            return bs_pb.QueryWriteStatusResponse(committed_size=offset)
        return bs_pb.QueryWriteStatusResponse(committed_size=resource.digest.size, complete=True)
