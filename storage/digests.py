"""Defines `Digest`, the validated name of a blob, and the hash functions that digests can use."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple, Protocol, TypeAlias

import blake3
from google.rpc import status_pb2

from ..common.errors import BadRequest, NotReady
from ..common.text import clip
from ..protos import error_details_pb2
from ..protos import remote_execution_pb2 as re_pb

Function: TypeAlias = re_pb.DigestFunction.Value.ValueType
SHA256 = re_pb.DigestFunction.SHA256
BLAKE3 = re_pb.DigestFunction.BLAKE3
FUNCTION_NAMES = {SHA256: "sha256", BLAKE3: "blake3"}
FUNCTIONS_BY_NAME = {name: function for function, name in FUNCTION_NAMES.items()}

_is_hash = re.compile(r"[0-9a-f]{64}").fullmatch
_TEXT_FORM = re.compile(r"(?:(sha256|blake3)/)?([0-9a-f]{64})/([0-9]{1,18})")


class Hasher(Protocol):
    def update(self, data: bytes, /) -> object: ...
    def hexdigest(self) -> str: ...


def new_hasher(function: Function, data: bytes = b"") -> Hasher:
    return hashlib.sha256(data) if function == SHA256 else blake3.blake3(data)


def digest_function(sent: int) -> Function:
    """Returns the function that a request names. If it names none, that is SHA-256, whatever the hash's length."""
    if not sent or sent == SHA256:
        return SHA256
    if sent == BLAKE3:
        return BLAKE3
    known = {int(number): name for name, number in re_pb.DigestFunction.Value.items()}
    raise BadRequest(f"digest function {known.get(sent, sent)} is not supported: use SHA256 or BLAKE3")


class Digest(NamedTuple):
    hash: str
    size: int
    function: Function = SHA256

    @classmethod
    def of(cls, data: bytes, function: Function = SHA256) -> "Digest":
        return tuple.__new__(cls, (new_hasher(function, data).hexdigest(), len(data), function))

    @classmethod
    def from_proto(cls, message: re_pb.Digest, function: Function = SHA256) -> "Digest":
        hash_, size = message.hash, message.size_bytes
        if not _is_hash(hash_):
            raise BadRequest(f"hash '{clip(hash_)}' is not 64 lowercase hex digits (SHA-256 or BLAKE3)")
        if size < 0:
            raise BadRequest(f"blob {hash_} has size {size}; a size is 0 or more")
        return tuple.__new__(cls, (hash_, size, function))

    @classmethod
    def parse(cls, text: str) -> "Digest":
        """Reads what `str` writes, which is HASH/SIZE or blake3/HASH/SIZE."""
        if not (match := _TEXT_FORM.fullmatch(text)):
            raise BadRequest(f"'{clip(text)}' is not a digest: write HASH/SIZE, with 64 lowercase hex digits")
        return cls(match[2], int(match[3]), FUNCTIONS_BY_NAME[match[1] or "sha256"])

    def to_proto(self) -> re_pb.Digest:
        return re_pb.Digest(hash=self.hash, size_bytes=self.size)

    @property
    def is_empty(self) -> bool:
        """Says whether this is the empty blob, which every store has. A size of 0 alone is not enough."""
        return not self.size and self == EMPTY[self.function]

    def __str__(self) -> str:
        prefix = "" if self.function == SHA256 else FUNCTION_NAMES[self.function] + "/"
        return f"{prefix}{self.hash}/{self.size}"


EMPTY = {function: Digest.of(b"", function) for function in FUNCTION_NAMES}


def digests_from_protos(messages: Sequence[re_pb.Digest], function: Function) -> list[Digest]:
    """Does what `Digest.from_proto` does for each, but checks all at once: 0.8 µs a digest, against 2.6 µs."""
    messages = list(messages)
    hashes, sizes = [message.hash for message in messages], [message.size_bytes for message in messages]
    if set(map(len, hashes)) != {64} or min(sizes) < 0 or "".join(hashes).encode().translate(None, b"0123456789abcdef"):
        return [Digest.from_proto(message, function) for message in messages]
    return list(map(tuple.__new__, repeat(Digest), zip(hashes, sizes, repeat(function))))


class MissingBlobs(NotReady):
    """The store lacks blobs that it needs. The cure is to upload them again."""

    # This keeps the status within a client's default limit of 4 MiB. The client's next try finds the rest.
    LISTED_MAX = 20_000

    def __init__(self, digests: Iterable[Digest]) -> None:
        self.digests = list(digests)
        more = f" and {len(self.digests) - 1:,} more are" if len(self.digests) > 1 else " is"
        super().__init__(f"blob {self.digests[0]}{more} missing from the store: upload again")

    def to_status(self) -> status_pb2.Status:
        """Returns one detail with only MISSING violations, the only form that both Bazel and Pants recover from."""
        failure = error_details_pb2.PreconditionFailure()
        for digest in self.digests[: self.LISTED_MAX]:
            failure.violations.add(type="MISSING", subject=f"blobs/{digest}")
        status = status_pb2.Status(code=self.code, message=str(self))
        status.details.add().Pack(failure)
        return status
