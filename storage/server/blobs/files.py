"""Keeps each large blob in a file of its own. Every function here blocks, so call it from a thread."""

import contextlib
import io
import os
from pathlib import Path

from ....common.errors import BadRequest
from ...digests import FUNCTION_NAMES, Digest, new_hasher
from .sizes import CHUNK_BYTES

SHARDS = [f"{number:02x}" for number in range(256)]


def sync_path(path: str | Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class BlobFiles:
    """A folder of blobs, spread over 256 subfolders (shards) by the first byte of their hashes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self._shards = set(os.listdir(folder)).intersection(SHARDS)
        self._has_lost_shard = False

    def path(self, digest: Digest) -> str:
        return f"{self._folder}/{digest.hash[:2]}/{FUNCTION_NAMES[digest.function]}-{digest.hash}-{digest.size}"

    def place(self, digest: Digest, source: Path, *, fsync: bool) -> None:
        """Moves the file `source` into its place."""
        target = Path(self.path(digest))
        if not target.parent.exists():
            self._has_lost_shard |= target.parent.name in self._shards
            target.parent.mkdir(parents=True)
            self._shards.add(target.parent.name)
            if fsync:
                sync_path(self._folder)
        source.replace(target)
        if fsync:
            sync_path(target.parent)

    def take_losses(self) -> bool:
        """Returns whether a shard has been deleted since the last call. Call it on the thread that calls `place`."""
        shards = set(os.listdir(self._folder)).intersection(SHARDS) if self._folder.is_dir() else set()
        has_lost = self._has_lost_shard or not shards >= self._shards
        self._shards, self._has_lost_shard = shards, False
        return has_lost

    def remove(self, digest: Digest) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(digest))

    def has(self, digest: Digest) -> bool:
        """Returns whether the file exists and has the right size. It does not hash the file."""
        try:
            return os.stat(self.path(digest)).st_size == digest.size
        except FileNotFoundError:
            return False

    def read(self, digest: Digest) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(self.path(digest), "rb") as file:
            if len(data := file.read(digest.size + 1)) == digest.size:
                return data
        return None

    def open(self, digest: Digest) -> io.FileIO | None:
        with contextlib.suppress(FileNotFoundError):
            return io.FileIO(self.path(digest)) if self.has(digest) else None
        return None

    def is_intact(self, digest: Digest) -> bool:
        hasher = new_hasher(digest.function)
        with contextlib.suppress(FileNotFoundError), open(self.path(digest), "rb", buffering=0) as file:
            while chunk := file.read(CHUNK_BYTES):
                hasher.update(chunk)
        return hasher.hexdigest() == digest.hash

    def in_shard(self, shard: str) -> list[Digest]:
        digests = []
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self._folder / shard):
                with contextlib.suppress(BadRequest):
                    digests.append(Digest.parse(name.replace("-", "/")))
        return digests
