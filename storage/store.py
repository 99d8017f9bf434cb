"""What a blob store does, wherever it keeps the bytes."""

import contextlib
import errno
import sqlite3
import struct
import time
from binascii import unhexlify
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar, cast

from ..common.errors import Exhausted, Unavailable
from ..common.limits import KIB, MIB
from .digests import Digest, Function

T = TypeVar("T")

# Blobs up to this size are handled whole, in memory; larger ones as files.
SMALL_BYTES_MAX = 128 * KIB
CHUNK_BYTES = MIB
KEY_BYTES = 41
_pack_key = struct.Struct(">32sBQ").pack
_FULL = frozenset((errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


class Entry(NamedTuple):
    """A stored blob's place in the order of use. Times are microseconds since 1970."""

    digest: Digest
    used: int
    serial: int
    kept: bool


class Store(Protocol):
    """Callers verify what they put, and never ask for the empty blob. Every lookup counts as a use."""

    blobs: int
    size: int
    # Goes up whenever a blob turns out to be gone or damaged, as opposed to evicted.
    losses: int
    # For files on their way to `put_file`. Emptied at each start.
    incoming: Path

    async def missing(self, digests: Collection[Digest], keep_seconds: float = 0) -> list[Digest]:
        """Those that are absent. The others count as kept for `keep_seconds`."""

    async def get(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        """Those that are present."""

    def stream(self, digest: Digest, start: int, end: int) -> AsyncGenerator[bytes]:
        """Raises MissingBlobs."""

    async def put(self, blobs: Mapping[Digest, bytes]) -> None: ...

    async def put_file(self, digest: Digest, path: Path) -> None:
        """For a blob that is not small. May move the file away."""

    async def check(self, digests: Collection[Digest]) -> list[Digest]:
        """Hashes the stored copies and drops the damaged. Returns those that are now absent."""

    async def oldest(self, after: Entry | None) -> list[Entry]:
        """The next page of all blobs, least recently used first."""

    async def kept_bytes(self) -> int: ...

    def set_evicting(self, evicting: bool) -> None:
        """Of the servers that share a store, only the last to start evicting can."""

    async def evict(self, entries: Sequence[Entry]) -> int:
        """Removes those that have not been used since they were listed, and says how many."""


def now() -> int:
    return time.time_ns() // 1000


def pack_keys(digests: Iterable[Digest]) -> bytes:
    """Each digest as KEY_BYTES bytes: hash, function, size."""
    return b"".join([_pack_key(unhexlify(hash_), function, size) for hash_, size, function in digests])


def unpack_key(key: bytes) -> Digest:
    return Digest(key[:32].hex(), int.from_bytes(key[33:]), cast(Function, key[32]))


def slices(items: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (items[start : start + length] for start in range(0, len(items), length))


def batches(digests: Iterable[Digest], bytes_max: int, length_max: int = 4096) -> Iterator[list[Digest]]:
    """In order. A blob over `bytes_max` is a batch of its own."""
    batch: list[Digest] = []
    size = 0
    for digest in digests:
        if batch and (size + digest.size > bytes_max or len(batch) == length_max):
            yield batch
            batch, size = [], 0
        batch.append(digest)
        size += digest.size
    if batch:
        yield batch


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Turns the disk's failures into ones that a client understands and retries."""
    try:
        yield
    except (sqlite3.ProgrammingError, sqlite3.IntegrityError):
        raise
    except (OSError, sqlite3.DatabaseError) as error:
        # SQLite reports a quota, and a full disk under its shared memory, as plain write errors.
        sqlite_full = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
        if getattr(error, "errno", None) in _FULL or getattr(error, "sqlite_errorname", "") in sqlite_full:
            raise Exhausted("the server's disk is full: free some space, or lower --max-storage") from error
        raise Unavailable(f"the server cannot use its blob store: {error}") from error
