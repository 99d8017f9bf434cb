"""Collects a blob that arrives in pieces, and hashes it on the way."""

import contextlib
import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from ....common.errors import BadRequest
from ...digests import Digest, new_hasher
from .disk_io import disk_errors
from .sizes import SMALL_BYTES_MAX

# These threads hash a large piece while the calling thread writes it.
_hashers = ThreadPoolExecutor(thread_name_prefix="blob-hasher")


def digest_mismatch(claimed: Digest, actual: Digest) -> BadRequest:
    return BadRequest(f"the data sent as {claimed} has the digest {actual}")


class IncomingBlob:
    """Holds a small blob in memory, and a large one in a temporary file. `write` and `discard` block."""

    def __init__(self, digest: Digest, folder: Path) -> None:
        self.digest = digest
        self.size = 0
        self._hasher = new_hasher(digest.function)
        self._path = folder / uuid.uuid4().hex
        self._memory = io.BytesIO() if digest.size <= SMALL_BYTES_MAX else None

    def write(self, data: bytes) -> None:
        if self.size + len(data) > self.digest.size:
            raise BadRequest(f"more data was sent than the size of {self.digest}")
        hashing = _hashers.submit(self._hasher.update, data) if len(data) > SMALL_BYTES_MAX else None
        if self._memory:
            self._memory.write(data)
        else:
            # The file is opened each time, so that uploads which wait to be resumed hold no descriptors.
            with disk_errors(), self._open() as file:
                file.seek(self.size)
                file.write(data)
        if hashing:
            hashing.result()
        else:
            self._hasher.update(data)
        self.size += len(data)

    def _open(self) -> BinaryIO:
        """Makes the folder again if someone has deleted it. A file that was deleted halfway is an error."""
        if self.size:
            return self._path.open("r+b")
        self._path.parent.mkdir(exist_ok=True)
        return self._path.open("wb")

    def verify(self) -> None:
        actual = Digest(self._hasher.hexdigest(), self.size, self.digest.function)
        if actual != self.digest:
            raise digest_mismatch(self.digest, actual)

    def adopt_actual_digest(self) -> None:
        """For a blob whose digest was not known, and had its greatest size in place of one. This blocks."""
        self.digest = Digest(self._hasher.hexdigest(), self.size, self.digest.function)
        if not self._memory and self.size <= SMALL_BYTES_MAX:
            with disk_errors():
                data = self._path.read_bytes() if self.size else b""
            self.discard()
            self._memory = io.BytesIO(data)

    def content(self) -> bytes | Path:
        """Returns the bytes of a small blob, or the file that holds a large one."""
        return self._memory.getvalue() if self._memory else self._path

    def discard(self) -> None:
        if not self._memory:
            with contextlib.suppress(OSError):
                self._path.unlink()
