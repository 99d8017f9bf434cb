"""Reads the digests that clients ask about. A build names the same headers and tools for one action after another."""

from collections import defaultdict
from itertools import compress
from operator import not_

from ....common.errors import BadRequest
from ....protos import remote_execution_pb2 as re_pb
from ....protos.unparsed_pb2 import UnparsedFindMissingBlobsRequest
from ....storage.digests import EMPTY, Digest, Function, digests_from_protos
from ....storage.server import Storage
from ...transport.parsing import parse

REMEMBERED_MAX = 30_000
# A Digest message is longer only if it is padded with unknown fields.
_MESSAGE_BYTES_MAX = 80
_SAMPLED_DIGESTS_MIN, _SAMPLE_STEP = 500, 32


def asked_digest(message: re_pb.Digest, function: Function) -> Digest:
    """A digest with nothing set stands for the empty blob. Please asks for one for each symlink in an output folder."""
    return Digest.from_proto(message, function) if message.hash or message.size_bytes else EMPTY[function]


def asked_digests(messages: list[re_pb.Digest], function: Function) -> list[Digest]:
    try:
        return digests_from_protos(messages, function)
    except BadRequest:
        return [asked_digest(message, function) for message in messages]


class FoundDigests:
    """Maps serialized Digest messages to blobs that were found, which spares parsing and looking up each again.

    A large request with no known digest in its sample is most likely an upload that will not be repeated, so only that
    sample is kept. That is enough to notice a repeat.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._forget_all()

    def _forget_all(self) -> None:
        """A lookup that is under way goes on with the old dictionary, so what it finds is not kept either."""
        self._found: defaultdict[Function, dict[bytes, Digest]] = defaultdict(dict)
        self._removals = self._storage.removals

    async def missing(self, request: UnparsedFindMissingBlobsRequest, function: Function) -> list[Digest]:
        storage = self._storage
        if self._removals != storage.removals or len(self._found[function]) > REMEMBERED_MAX:
            self._forget_all()
        found, removals = self._found[function], self._removals
        asked = request.blob_digests
        if len(asked) >= _SAMPLED_DIGESTS_MIN and found.keys().isdisjoint(sample := asked[::_SAMPLE_STEP]):
            missing = await storage.missing(digests := _parse_digests(request, function))
            if missing != digests:
                _remember(found, sample, digests[::_SAMPLE_STEP], missing)
            return missing
        remembered = list(map(found.get, serialized := asked[:]))
        old, new = list(filter(None, remembered)), list(compress(serialized, map(not_, remembered)))
        is_noted = storage.use_found(old)
        if is_noted and not new:
            return []
        digests = _parse_digests(UnparsedFindMissingBlobsRequest(blob_digests=new), function)
        missing = await storage.missing(digests if is_noted else old + digests)
        if old and removals != storage.removals:  # Nothing has kept the old ones from going meanwhile.
            return await storage.missing(old + digests)
        if missing != digests:
            _remember(found, new, digests, missing)
        return missing


def _parse_digests(request: UnparsedFindMissingBlobsRequest, function: Function) -> list[Digest]:
    return asked_digests(parse(re_pb.FindMissingBlobsRequest, request.SerializeToString()).blob_digests[:], function)


def _remember(found: dict[bytes, Digest], messages: list[bytes], digests: list[Digest], missing: list[Digest]) -> None:
    absent = set(missing)
    for message, digest in zip(messages, digests, strict=True):
        if digest.size and len(message) <= _MESSAGE_BYTES_MAX and digest not in absent:
            found[message] = digest
