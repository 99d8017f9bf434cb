"""Serves REAPI's ContentAddressableStorage. All instances share one store.

The replies that carry many blobs are encoded field by field. `protos.field_encoding` has the measured gain.
"""

import asyncio
import functools
import io
from collections import deque
from collections.abc import AsyncIterator, Sequence

from google.protobuf.message import DecodeError
from google.rpc import status_pb2

from ....common.budget import SMALL_MESSAGE_BYTES_MAX
from ....common.errors import BadRequest, Exhausted, MatchyardError, NotFound
from ....common.limits import BATCH_BYTES_MAX, KIB, MESSAGE_BYTES_MAX, MIB, TREE_ENTRIES_MAX
from ....common.text import clip
from ....protos import remote_execution_pb2 as re_pb
from ....protos.field_encoding import encode_field, field_header
from ....protos.unparsed_pb2 import UnparsedFindMissingBlobsRequest
from ....storage import compression
from ....storage.batches import batches_by_size
from ....storage.digests import Digest, Function, digest_function, digests_from_protos, new_hasher
from ....storage.resource_names import check_instance_name
from ....storage.server import Storage, digest_mismatch
from ....storage.trees import tree_too_large
from ...engine import ResultWriters
from ...transport.call import Call
from ...transport.parsing import parse, slices
from .asked_digests import FoundDigests, asked_digest, asked_digests
from .result_uploads import purpose_of, refusal

BATCH_BLOBS_MAX = 100_000
# A call handles this many entries before it lets other calls run.
_ENTRIES_PER_TURN = 2000
_PAGE_BYTES = 2 * MIB
_PARSED_WHOLE_BYTES_MAX = 256 * KIB
# A blob in a batch takes this much besides its data: its digest and status, and the objects that stand for them.
_ENTRY_BYTES = 400
_ZSTD = re_pb.Compressor.ZSTD
_IS_ZSTD = re_pb.BatchReadBlobsResponse.Response(compressor=_ZSTD).SerializeToString()
_READ_OK = encode_field(3, b"")
_Item = re_pb.BatchUpdateBlobsRequest.Request


def _status(error: MatchyardError) -> bytes:
    return status_pb2.Status(code=error.code, message=str(error)).SerializeToString()


def _digest_frame(number: int, size: int) -> tuple[bytes, bytes]:
    """Returns the bytes of a field with a Digest that precede its hash of 64 digits, and those that follow it."""
    size_field = re_pb.Digest(size_bytes=size).SerializeToString()
    return field_header(number, 66 + len(size_field)) + field_header(1, 64), size_field


@functools.lru_cache(maxsize=8192)
def _read_frame(size: int) -> tuple[bytes, bytes]:
    """Returns the bytes of a batch read's reply that precede a plain blob's hash, and those from there to its data.

    With these, a blob of 1 KiB costs 0.4 µs, against 2.3 µs when each of its fields is encoded.
    """
    to_hash, size_field = _digest_frame(1, size)
    to_data = size_field + _READ_OK + field_header(2, size)
    return field_header(1, len(to_hash) + 64 + len(to_data) + size) + to_hash, to_data


@functools.lru_cache(maxsize=8192)
def _stored_frame(size: int) -> tuple[bytes, bytes]:
    """Returns the bytes of a batch update's reply that precede a stored blob's hash, and those that follow it."""
    before, size_field = _digest_frame(1, size)
    after = size_field + encode_field(2, b"")
    return field_header(1, len(before) + 64 + len(after)) + before, after


def _refused(item: _Item, status: bytes) -> bytes:
    return encode_field(1, encode_field(1, item.digest.SerializeToString()) + encode_field(2, status))


@functools.lru_cache(maxsize=8192)
def _missing_frame(size: int) -> tuple[bytes, bytes]:
    """Returns the bytes of a FindMissingBlobs reply that precede a blob's hash, and those that follow it."""
    return _digest_frame(2, size)


def _missing_reply(missing: list[Digest]) -> bytes:
    return b"".join([hash_.encode().join(_missing_frame(size)) for hash_, size, _ in dict.fromkeys(missing)])


def _checked_function(request: re_pb.FindMissingBlobsRequest | UnparsedFindMissingBlobsRequest, call: Call) -> Function:
    check_instance_name(request.instance_name)
    call.check_instance(request.instance_name)
    return digest_function(request.digest_function)


def _check_batch(sizes: list[int]) -> int:
    """Returns the room that the batch needs."""
    if len(sizes) > BATCH_BLOBS_MAX:
        raise BadRequest(f"the batch has {len(sizes):,} blobs; the limit is {BATCH_BLOBS_MAX:,}")
    if (total := sum([size for size in sizes if size > 0])) > BATCH_BYTES_MAX:
        raise BadRequest(
            f"the batch has {total:,} bytes of blobs; the limit is {BATCH_BYTES_MAX:,}: split it, or use ByteStream"
        )
    return total + len(sizes) * _ENTRY_BYTES


def _verify(items: Sequence[_Item], function: Function) -> list[tuple[Digest, bytes] | BadRequest]:
    """Decompresses and hashes each item, and returns its digest and data, or else what is wrong with it."""
    outcomes: list[tuple[Digest, bytes] | BadRequest] = []
    for item in items:
        claimed, data = item.digest, item.data
        try:
            if item.compressor == _ZSTD:
                data = compression.decompress(data, Digest.from_proto(claimed, function).size)
            elif item.compressor:
                raise BadRequest("the compressor is not supported: use zstd, or send the blob plain")
            digest = Digest(new_hasher(function, data).hexdigest(), len(data), function)
            if digest.hash != claimed.hash or digest.size != claimed.size_bytes:
                raise digest_mismatch(Digest.from_proto(claimed, function), digest)
            outcomes.append((digest, data))
        except BadRequest as error:
            outcomes.append(error)
    return outcomes


def _compress(blobs: dict[Digest, bytes]) -> dict[Digest, bytes]:
    """Returns the compressed form of each blob that gets smaller."""
    compress = compression.compressor().compress
    return {d: packed for d, data in blobs.items() if d.size > 256 and len(packed := compress(data)) < d.size}


def _children(digest: Digest, data: bytes) -> tuple[bytes, list[Digest]]:
    try:
        nodes = re_pb.Directory.FromString(data).directories
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Directory message") from None
    return data, digests_from_protos([node.digest for node in nodes], digest.function)


class CasService:
    DESCRIPTOR = re_pb.DESCRIPTOR.services_by_name["ContentAddressableStorage"]
    TAKES_BYTES = ("FindMissingBlobs",)

    def __init__(self, storage: Storage, writers: ResultWriters) -> None:
        self._storage, self._writers = storage, writers
        self._found = FoundDigests(storage)

    async def FindMissingBlobs(self, raw: bytes, call: Call) -> bytes:
        """A large request is never parsed whole, which would take several times its size."""
        kind = re_pb.FindMissingBlobsRequest
        if len(raw) <= _PARSED_WHOLE_BYTES_MAX:
            unparsed = parse(UnparsedFindMissingBlobsRequest, raw, kind)
            function = _checked_function(unparsed, call)
            await call.reserve(len(raw))
            return _missing_reply(await self._found.missing(unparsed, function))
        # The other fields may come after the digests.
        request, parts = kind(), []
        async for part in slices(kind, raw):
            others = parse(kind, raw[part])
            others.ClearField("blob_digests")
            others.DiscardUnknownFields()
            request.MergeFrom(others)
            parts.append(part)
        function, reply = _checked_function(request, call), io.BytesIO()
        await call.reserve(len(raw))
        for part in parts:
            digests = asked_digests(parse(kind, raw[part]).blob_digests[:], function)
            reply.write(_missing_reply(await self._storage.missing(digests)))
            await asyncio.sleep(0)
        return reply.getvalue()

    async def BatchUpdateBlobs(self, request: re_pb.BatchUpdateBlobsRequest, call: Call) -> bytes:
        check_instance_name(request.instance_name)
        call.check_instance(request.instance_name)
        function, items = digest_function(request.digest_function), request.requests[: BATCH_BLOBS_MAX + 1]
        # A plain item counts as what was sent, so that a wrong size is that item's error alone.
        sizes = [item.digest.size_bytes if item.compressor else len(item.data) for item in items]
        # A tiny request can decompress to a full batch.
        await call.reserve(_check_batch(sizes))
        outcomes = []
        for start in range(0, len(items), _ENTRIES_PER_TURN):
            some = items[start : start + _ENTRIES_PER_TURN]
            # Hashing takes the interpreter lock back after each blob, so a thread pays only for large ones.
            if some[0].digest.size_bytes > 64 * KIB:
                outcomes += await asyncio.to_thread(_verify, some, function)
            else:
                outcomes += _verify(some, function)
                await asyncio.sleep(0)
        no_room = b""
        try:
            verified = dict([outcome for outcome in outcomes if isinstance(outcome, tuple)])
            await self._storage.write_verified(verified, purpose_of(self._writers, call))
        except Exhausted as error:
            no_room = _status(refusal(error, self._writers, call))
        reply = []
        for item, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, BadRequest):
                reply.append(_refused(item, _status(outcome)))
            elif no_room:
                reply.append(_refused(item, no_room))
            else:
                reply.append(outcome[0].hash.encode().join(_stored_frame(outcome[0].size)))
        return b"".join(reply)

    async def BatchReadBlobs(self, request: re_pb.BatchReadBlobsRequest, call: Call) -> bytes:
        check_instance_name(request.instance_name)
        call.check_instance(request.instance_name)
        function, messages = digest_function(request.digest_function), request.digests[: BATCH_BLOBS_MAX + 1]
        await call.reserve(_check_batch([message.size_bytes for message in messages]))
        digests: Sequence[Digest | BadRequest]
        try:
            digests = valid = digests_from_protos(messages, function)
        except BadRequest:
            digests = [_digest_or_error(message, function) for message in messages]
            valid = [digest for digest in digests if isinstance(digest, Digest)]
        found = await self._storage.read_many(valid)
        packed = await asyncio.to_thread(_compress, found) if _ZSTD in request.acceptable_compressors else {}
        reply: list[bytes] = []
        for message, digest in zip(messages, digests, strict=True):
            if isinstance(digest, BadRequest):
                rest = encode_field(3, _status(digest))
            elif (data := found.get(digest)) is None:
                rest = encode_field(3, _status(NotFound("not in the store")))
            elif packed and digest in packed:
                rest = encode_field(2, packed[digest]) + _READ_OK + _IS_ZSTD
            elif not data:
                rest = _READ_OK
            else:
                to_hash, to_data = _read_frame(digest.size)
                reply += to_hash, digest.hash.encode(), to_data, data
                continue
            reply.append(encode_field(1, encode_field(1, message.SerializeToString()) + rest))
        return b"".join(reply)

    async def GetTree(self, request: re_pb.GetTreeRequest, call: Call) -> AsyncIterator[bytes]:
        """A page token is the number of directories already sent."""
        check_instance_name(request.instance_name)
        call.check_instance(request.instance_name)
        root = Digest.from_proto(request.root_digest, digest_function(request.digest_function))
        token = request.page_token or "0"
        if not (token.isascii() and token.isdigit() and len(token) < 10):
            raise BadRequest(f"'{clip(token)}' is not a page token from this server")
        if request.page_size < 0:
            raise BadRequest(f"the page size is {request.page_size}; it is 0 for the default, or more")
        page: list[bytes] = []
        position, size, skipped = 0, 0, int(token)
        async for data in self._directories(root, call):
            if page and (len(page) == request.page_size or size + len(data) > _PAGE_BYTES):
                yield b"".join(page) + encode_field(2, b"%d" % position)
                page, size = [], 0
            position += 1
            if position > skipped:
                page.append(encode_field(1, data))
                size += len(page[-1])
        if not position:
            raise NotFound(f"directory {root} is not in the store")
        yield b"".join(page)

    async def _directories(self, root: Digest, call: Call) -> AsyncIterator[bytes]:
        """Yields each distinct directory that is present, breadth first."""
        seen, queue, size = {root}, deque([[root]]), 0
        while queue:
            batch, below = queue.popleft(), []
            # A large tree takes its room once, while the call holds little. It needs a batch and two pages.
            size += sum(digest.size for digest in batch)
            if size > SMALL_MESSAGE_BYTES_MAX and not call.reply_bytes:
                await call.reserve(3 * min(max(size, _PAGE_BYTES), MESSAGE_BYTES_MAX // 3))
            found = await self._storage.parse_messages(batch, _children, "Directory")
            for data, children in filter(None, map(found.get, batch)):
                yield data
                for child in children:
                    if child not in seen:
                        seen.add(child)
                        below.append(child)
            if len(seen) > TREE_ENTRIES_MAX:
                raise tree_too_large()
            queue += batches_by_size(below, _PAGE_BYTES)


def _digest_or_error(message: re_pb.Digest, function: Function) -> Digest | BadRequest:
    try:
        return asked_digest(message, function)
    except BadRequest as error:
        return error
