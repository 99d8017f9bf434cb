"""Uploads and downloads blobs. Small ones travel in batches, and large ones as streams that resume after an outage."""

import contextlib
import io
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from ..common.errors import (
    Aborted,
    BadRequest,
    Code,
    Damaged,
    Exhausted,
    MatchyardError,
    NotFound,
    ProxyTooLarge,
    SetupError,
    Unavailable,
    Unimplemented,
    error_for,
)
from ..common.limits import BATCH_BYTES_MAX, KIB, MIB
from ..protos import bytestream_pb2 as bs_pb
from ..protos import remote_execution_pb2 as re_pb
from ..protos import reports_pb2
from ..storage.batches import batches_by_size
from ..storage.digests import SHA256, Digest, Function, MissingBlobs, new_hasher
from ..storage.resource_names import check_instance_name, read_name, write_name
from .connection import Connection, Headers

Source: TypeAlias = bytes | Path

CHUNK_BYTES = MIB
# A blob's digest, status and framing take at most this much room in a batch.
ENTRY_OVERHEAD_BYTES = 256
# Sending this much costs less than asking whether the server has it.
UNASKED_BYTES_MAX = 32 * KIB
DIGESTS_PER_QUERY_MAX = 20_000

_CAS = re_pb.DESCRIPTOR.services_by_name["ContentAddressableStorage"]
_BYTESTREAM = bs_pb.DESCRIPTOR.services_by_name["ByteStream"]
_REPORTS = reports_pb2.DESCRIPTOR.services_by_name["Blobs"]
# A server or proxy that has a smaller batch limit than ours, or takes no batches, answers with one of these.
_BATCH_REFUSALS = (BadRequest, Exhausted, ProxyTooLarge, Unimplemented)


@contextlib.contextmanager
def local_errors(verb: str, path: Path | str) -> Iterator[None]:
    """Reports a failure of the local disk as one line that names the path."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot {verb} {path}: {error.strerror or error}") from error


def _is_large(digest: Digest) -> bool:
    return digest.size > CHUNK_BYTES


def _batches(digests: Iterable[Digest]) -> Iterator[list[Digest]]:
    return batches_by_size(digests, BATCH_BYTES_MAX, overhead_bytes=ENTRY_OVERHEAD_BYTES, length_max=None)


def _changed(source: Source) -> SetupError:
    what = source if isinstance(source, Path) else "a blob"
    return SetupError(f"{what} changed while it was being uploaded: try again once nothing writes to it")


def _chunks(digest: Digest, source: Source, offset: int = 0) -> Iterator[bytes]:
    """Yields the blob's bytes from `offset` on. Anything appended to a file since it was hashed is left out."""
    with local_errors("read", source if isinstance(source, Path) else "a blob"):
        file: BinaryIO = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        with file:
            file.seek(offset)
            while offset < digest.size:
                if not (chunk := file.read(min(CHUNK_BYTES, digest.size - offset))):
                    raise _changed(source)
                offset += len(chunk)
                yield chunk


def _check_unchanged(digest: Digest, source: Source) -> None:
    """Raises if the source has changed. The server hashes what it gets, so this only runs to explain a refusal."""
    hasher = new_hasher(digest.function)
    for chunk in _chunks(digest, source):
        hasher.update(chunk)
    if hasher.hexdigest() != digest.hash:
        raise _changed(source)


class Blobs:
    """Reaches one instance's content store, under one digest function. It is thread-safe, and cheap to make.

    Every download is verified. A blob that is absent or damaged raises `MissingBlobs`.
    """

    def __init__(
        self,
        connection: Connection,
        instance_name: str | None = None,
        function: Function = SHA256,
        *,
        headers: Headers = (),
    ) -> None:
        """`headers` go with every upload."""
        self._headers = headers
        self.connection = connection
        self.instance_name = connection.instance_name if instance_name is None else instance_name
        self.function = function

    def find_missing(self, digests: Iterable[Digest]) -> set[Digest]:
        asked = [digest for digest in dict.fromkeys(digests) if not digest.is_empty]
        missing: set[Digest] = set()
        for start in range(0, len(asked), DIGESTS_PER_QUERY_MAX):
            page = [digest.to_proto() for digest in asked[start : start + DIGESTS_PER_QUERY_MAX]]
            reply = self._call("FindMissingBlobs", re_pb.FindMissingBlobsRequest(blob_digests=page))
            missing.update(map(self._digest, reply.missing_blob_digests))
        return missing

    def upload(self, sources: Mapping[Digest, Source], check: Callable[[], None] | None = None) -> None:
        """Sends those of the blobs that the server lacks. `check` is called now and then, and may raise to stop."""
        digests = [digest for digest in sources if not digest.is_empty]
        if sum(digest.size + ENTRY_OVERHEAD_BYTES for digest in digests) > UNASKED_BYTES_MAX:
            missing = self.find_missing(digests)
            digests = [digest for digest in digests if digest in missing]
        for batch in _batches(digest for digest in digests if not _is_large(digest)):
            if check:
                check()
            for digest in self._write_batch(batch, sources):
                self._write_stream(digest, sources[digest], check)
        for digest in filter(_is_large, digests):
            self._write_stream(digest, sources[digest], check)

    def read(self, digest: Digest) -> bytes:
        return self.read_many([digest])[digest]

    def read_many(self, digests: Iterable[Digest]) -> dict[Digest, bytes]:
        found: dict[Digest, bytes] = {}
        missing: list[Digest] = []
        for digest, chunks in self._fetch(digests, missing):
            try:
                found[digest] = b"".join(chunks)
            except MissingBlobs:
                missing.append(digest)
        if missing:
            raise MissingBlobs(missing)
        return found

    def download(self, targets: Mapping[Digest, Path]) -> None:
        """Writes each blob to its path, replacing what is there. A file whose download fails part way is removed."""
        missing: list[Digest] = []
        for digest, chunks in self._fetch(targets, missing):
            try:
                _save(chunks, targets[digest])
            except MissingBlobs:
                missing.append(digest)
        if missing:
            raise MissingBlobs(missing)

    def stream(self, digest: Digest) -> Iterator[bytes]:
        """Yields the blob piece by piece. The bytes are only known to be right once the iteration has ended."""
        if digest.is_empty:
            return
        hasher, size = new_hasher(digest.function), 0
        try:
            with contextlib.closing(self._read_stream(digest)) as chunks:
                for chunk in chunks:
                    size += len(chunk)
                    if size > digest.size:
                        break
                    hasher.update(chunk)
                    yield chunk
        except (NotFound, Damaged):
            raise MissingBlobs([digest]) from None
        if (hasher.hexdigest(), size) != (digest.hash, digest.size):
            self._report_damaged([digest])
            raise MissingBlobs([digest])

    def _digest(self, message: re_pb.Digest) -> Digest:
        return Digest(message.hash, message.size_bytes, self.function)

    def _call(self, name: str, request: Any) -> Any:
        request.instance_name, request.digest_function = self.instance_name, self.function
        return self.connection.call(_CAS, name, request, headers=self._headers)

    def _write_batch(self, batch: list[Digest], sources: Mapping[Digest, Source]) -> list[Digest]:
        """Returns the blobs that were refused. The caller streams each of them, which works or gives the reason."""
        request = re_pb.BatchUpdateBlobsRequest()
        for digest in batch:
            request.requests.add(digest=digest.to_proto(), data=b"".join(_chunks(digest, sources[digest])))
        try:
            reply = self._call("BatchUpdateBlobs", request)
        except _BATCH_REFUSALS:
            return batch
        taken = {self._digest(entry.digest) for entry in reply.responses if entry.status.code == Code.OK}
        return [digest for digest in batch if digest not in taken]

    def _write_stream(self, digest: Digest, source: Source, check: Callable[[], None] | None) -> None:
        check_instance_name(self.instance_name)  # Otherwise the server's error would blame the resource name.
        name = write_name(self.instance_name, digest, str(uuid.uuid4()))
        offset = furthest = 0
        pauses = self.connection.pauses()
        while True:
            if check:
                check()
            try:
                return self._write_from(offset, name, digest, source, check)
            except (BadRequest, Aborted):
                _check_unchanged(digest, source)
                if not offset or not next(pauses, False):
                    raise
                # The server no longer has the part that it told us about.
                offset = 0
            except Unavailable:
                if not next(pauses, False):
                    raise
                status = self._write_status(name)
                if status.complete:
                    return None
                offset = min(max(status.committed_size, 0), digest.size)
                if offset > furthest:
                    furthest, pauses = offset, self.connection.pauses()

    def _write_status(self, name: str) -> bs_pb.QueryWriteStatusResponse:
        try:
            request = bs_pb.QueryWriteStatusRequest(resource_name=name)
            status: bs_pb.QueryWriteStatusResponse = self.connection.call(_BYTESTREAM, "QueryWriteStatus", request)
        except (NotFound, Unimplemented):
            return bs_pb.QueryWriteStatusResponse()
        return status

    def _write_from(
        self, start: int, name: str, digest: Digest, source: Source, check: Callable[[], None] | None
    ) -> None:
        local_failures: list[SetupError] = []
        is_awaited = True

        def requests() -> Iterator[bs_pb.WriteRequest]:
            offset = start
            try:
                for chunk in _chunks(digest, source, start) if start < digest.size else [b""]:
                    if not is_awaited:
                        return
                    yield bs_pb.WriteRequest(
                        resource_name=name if offset == start else "",
                        write_offset=offset,
                        data=chunk,
                        finish_write=offset + len(chunk) == digest.size,
                    )
                    offset += len(chunk)
            except SetupError as error:
                # This runs on a thread of grpc's, which would log the error and lose it.
                local_failures.append(error)

        try:
            reply = self.connection.call_once(
                _BYTESTREAM, "Write", requests(), None, headers=self._headers, check=check
            )
        finally:
            is_awaited = False
            if local_failures:
                raise local_failures[0]
        if reply.committed_size != digest.size:
            raise Unavailable(f"the server kept {reply.committed_size:,} bytes of blob {digest}: try again")

    def _fetch(self, digests: Iterable[Digest], missing: list[Digest]) -> Iterator[tuple[Digest, Iterable[bytes]]]:
        """Yields each blob with its chunks. A blob that a batch shows to be absent or damaged goes into `missing`."""
        small: list[Digest] = []
        streamed: list[Digest] = []
        for digest in dict.fromkeys(digests):
            (streamed if digest.is_empty or _is_large(digest) else small).append(digest)
        for batch in _batches(small):
            entries, damaged = self._read_batch(batch), []
            for digest in batch:
                entry = entries.get(digest)
                if entry is None or entry.status.code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED):
                    streamed.append(digest)
                elif entry.status.code in (Code.NOT_FOUND, Code.DATA_LOSS):
                    missing.append(digest)
                elif entry.status.code != Code.OK:
                    raise error_for(entry.status.code, f"cannot read blob {digest}: {entry.status.message}")
                elif Digest.of(data := entry.data, digest.function) == digest:
                    yield digest, [data]
                else:
                    damaged.append(digest)
            if damaged:
                self._report_damaged(damaged)
                missing += damaged
        for digest in streamed:
            yield digest, self.stream(digest)

    def _read_batch(self, batch: list[Digest]) -> dict[Digest, re_pb.BatchReadBlobsResponse.Response]:
        try:
            reply = self._call("BatchReadBlobs", re_pb.BatchReadBlobsRequest(digests=[d.to_proto() for d in batch]))
        except _BATCH_REFUSALS:
            return {}
        return {self._digest(entry.digest): entry for entry in reply.responses}

    def _read_stream(self, digest: Digest) -> Generator[bytes, None, None]:
        check_instance_name(self.instance_name)
        name, offset = read_name(self.instance_name, digest), 0
        pauses = self.connection.pauses()
        while True:
            request = bs_pb.ReadRequest(resource_name=name, read_offset=offset)
            try:
                with self.connection.translating():
                    for reply in self.connection.stream(_BYTESTREAM, "Read", request):
                        self.connection.has_answered = True
                        offset += len(data := reply.data)
                        yield data
                return
            except Unavailable:
                if offset > request.read_offset:
                    pauses = self.connection.pauses()
                if not next(pauses, False):
                    raise

    def _report_damaged(self, digests: list[Digest]) -> None:
        """Asks the server to drop its bad copies, so that the next upload replaces them. Only Matchyard offers this."""
        request = reports_pb2.CheckBlobsRequest(
            instance_name=self.instance_name,
            digests=[digest.to_proto() for digest in digests],
            digest_function=self.function,
        )
        with contextlib.suppress(MatchyardError):
            self.connection.call(_REPORTS, "CheckBlobs", request)


def _save(chunks: Iterable[bytes], path: Path) -> None:
    with local_errors("write", path):
        file = path.open("wb")
        try:
            with file:
                file.writelines(chunks)
        except BaseException:
            if path.is_file() and not path.is_symlink():
                path.unlink()
            raise
