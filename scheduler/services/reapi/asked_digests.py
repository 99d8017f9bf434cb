"""Reads the digests that clients ask about. A build names the same headers and tools for one action after another."""

from collections import defaultdict
from itertools import filterfalse

from ....common.errors import BadRequest
from ....protos import remote_execution_pb2 as re_pb
from ....protos.unparsed_pb2 import UnparsedFindMissingBlobsRequest
from ....storage.digests import EMPTY, Digest, Function, digests_from_protos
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


class RememberedDigests:
    """Maps serialized Digest messages to digests, which spares parsing, checking and hashing each one again.

    A large request whose digests are all new is most likely an upload that will not be repeated, so only a sample of
    it is kept. That is enough to notice a repeat.
    """

    def __init__(self) -> None:
        self._digests: defaultdict[Function, dict[bytes, Digest]] = defaultdict(dict)

    def read(self, serialized: list[bytes], function: Function) -> list[Digest]:
        known = self._digests[function]
        if len(known) > REMEMBERED_MAX:
            known.clear()
        if new := list(filterfalse(known.__contains__, serialized)):
            raw = UnparsedFindMissingBlobsRequest(blob_digests=new).SerializeToString()
            digests = asked_digests(parse(re_pb.FindMissingBlobsRequest, raw).blob_digests[:], function)
            if max(map(len, new)) > _MESSAGE_BYTES_MAX:
                read = dict(zip(new, digests, strict=True))
                return [read.get(each) or known[each] for each in serialized]
            if len(new) == len(serialized) >= _SAMPLED_DIGESTS_MIN:
                known.update(zip(new[::_SAMPLE_STEP], digests[::_SAMPLE_STEP], strict=True))
                return digests
            known.update(zip(new, digests, strict=True))
        return list(map(known.__getitem__, serialized))
