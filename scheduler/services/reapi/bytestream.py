"""Serves ByteStream, which reads and writes blobs of any size a chunk at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from ....common.budget import Room
from ....common.errors import BadRequest, Exhausted, NotFound, Unavailable
from ....common.limits import MIB
from ....common.tasks import detach
from ....protos import bytestream_pb2 as bs_pb
from ....protos import dialect
from ....protos import remote_execution_pb2 as re_pb
from ....protos.field_encoding import encode_field
from ....storage import compression
from ....storage.digests import Digest, MissingBlobs
from ....storage.resource_names import Resource, parse_read_name, parse_write_name
from ....storage.server import SMALL_BYTES_MAX, Storage, digest_mismatch
from ...engine import ResultWriters
from ...transport.call import Call
from .result_uploads import purpose_of, refusal

_DATA = bs_pb.ReadResponse.DATA_FIELD_NUMBER
_ENCODER_BYTES = 2 * MIB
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


class _LatestMessage:
    """The fields of a write's latest message. A write that waits for its next message holds no data."""

    __slots__ = ("_requests", "data", "is_last", "name", "offset")

    def __init__(self, requests: AsyncIterator[bs_pb.WriteRequest]) -> None:
        self._requests = requests

    async def advance(self) -> bool:
        self.data = b""
        if (request := await anext(self._requests, None)) is None:
            return False
        self.name, self.offset = request.resource_name, request.write_offset
        self.data, self.is_last = request.data, request.finish_write
        return True


class ByteStreamService:
    DESCRIPTOR = bs_pb.DESCRIPTOR.services_by_name["ByteStream"]

    def __init__(self, storage: Storage, writers: ResultWriters) -> None:
        self._storage, self._writers = storage, writers

    async def Read(self, request: bs_pb.ReadRequest, call: Call) -> AsyncIterator[bytes]:
        resource = parse_read_name(request.resource_name)
        call.check_instance(resource.instance)
        if resource.compressed and request.read_limit:
            raise BadRequest("a compressed read cannot have a read limit")
        digest, offset = resource.digest, request.read_offset
        try:
            if digest.size <= SMALL_BYTES_MAX:
                data = await self._storage.read(digest, offset, request.read_limit)
                if resource.compressed:
                    data = compression.compressor().compress(data)
                if data:
                    yield encode_field(_DATA, data)
                return
            assert call.budget
            turn = Room(call.budget.downloads, call.holder)
            await turn.wait(1)
            # It never waits for bytes, since its client may need it before it reads the ones that have the room.
            pieces, encoder = Room(call.budget.streams, call.holder), Room(call.budget.streams, call.holder)
            stream = self._storage.stream(digest, offset, request.read_limit, pieces.take)
            try:
                async with contextlib.aclosing(stream) as chunks:
                    if not resource.compressed:
                        async for chunk in chunks:
                            yield encode_field(_DATA, chunk)
                        return
                    make = compression.compressor if encoder.take(_ENCODER_BYTES) else compression.small_compressor
                    frame = make().compressobj(digest.size - offset)
                    async for chunk in chunks:
                        if data := await asyncio.to_thread(frame.compress, chunk):
                            yield encode_field(_DATA, data)
                    yield encode_field(_DATA, frame.flush())
            finally:
                pieces.set(0)
                encoder.set(0)
                turn.set(0)
        except MissingBlobs:
            raise NotFound(f"blob {digest} is not in the store") from None

    async def Write(self, requests: AsyncIterator[bs_pb.WriteRequest], call: Call) -> bs_pb.WriteResponse:
        try:
            return await self._write(requests, call)
        except Exhausted as error:
            raise refusal(error, self._writers, call) from None

    async def _write(self, requests: AsyncIterator[bs_pb.WriteRequest], call: Call) -> bs_pb.WriteResponse:
        if not await (message := _LatestMessage(requests)).advance():
            raise BadRequest("the write ended before its first message")
        resource = parse_write_name(message.name)
        call.check_instance(resource.instance)
        digest = resource.digest
        self._storage.check_size(digest)
        if message.is_last and not message.offset and digest.size <= SMALL_BYTES_MAX:
            return await self._write_whole(resource, message.data, call)
        # The write is shielded, because a client may hang up once it has sent its last message.
        if message.is_last:
            return await asyncio.shield(detach(self._write_stream(resource, message, call)))
        assert call.budget
        if not (place := Room(call.budget.uploads, call.holder)).take(1):
            raise Unavailable("you have too many uploads open at once (docs/limits.md): try again")
        try:
            return await self._write_stream(resource, message, call)
        finally:
            place.set(0)

    async def _write_whole(self, resource: Resource, sent: bytes, call: Call) -> bs_pb.WriteResponse:
        digest = resource.digest
        data = compression.decompress(sent, digest.size) if resource.compressed else sent
        if (actual := Digest.of(data, digest.function)) != digest:
            raise digest_mismatch(digest, actual)
        blobs, purpose = {digest: data}, purpose_of(self._writers, call)
        try:
            await self._storage.write_verified(blobs, purpose)
        except asyncio.CancelledError:
            # A client may hang up once it has sent its last message. Shielding would cost every write a task.
            detach(self._storage.write_verified(blobs, purpose))
            raise
        return _write_reply(resource, len(sent), call)

    async def _write_stream(self, resource: Resource, message: _LatestMessage, call: Call) -> bs_pb.WriteResponse:
        digest, name, offset = resource.digest, message.name, message.offset
        if not await self._storage.missing([digest]):
            # Buck2 takes an early answer for a broken stream.
            if not message.is_last and "buck2" in _tool(call):
                while await message.advance() and not message.is_last:
                    pass
            return _write_reply(resource, -1, call)

        assert call.budget
        async with self._storage.open_upload(resource, offset, call.budget, call.holder) as upload:
            while True:
                if message.name not in ("", name):
                    raise BadRequest("the resource name changed in the middle of a write")
                if message.offset != offset:
                    raise BadRequest(f"the write of {digest} is at offset {offset}, not {message.offset}")
                offset += len(message.data)
                if offset > digest.size and not resource.compressed:
                    raise BadRequest(f"more data was sent than the size of {digest}")
                if message.is_last:
                    await self._storage.finish_upload(upload, message.data, purpose_of(self._writers, call))
                    return _write_reply(resource, offset, call)
                await upload.add(message.data)
                if not await message.advance():
                    break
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
