"""Creates the files that a staged tree lacks, and records each file's stamp for the next action."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...client.blobs import CHUNK_BYTES, Blobs
from ...common.limits import MIB
from ...storage.digests import Digest, MissingBlobs
from ..system import files
from ..system.files import stamp_of
from .blob_cache import BlobCache
from .directories import InputFile
from .spares import Spares
from .staged_folder import StagedFolder

DOWNLOAD_BYTES_MAX = 8 * MIB


class MissingFile(NamedTuple):
    """A file that still has to be created."""

    folder: StagedFolder
    name: bytes
    path: bytes
    file: InputFile


class FileMaker:
    """Takes each file from the cheapest source that has it: a spare file, the blob cache, or the server."""

    def __init__(self, cache: BlobCache, spares: Spares, blobs: Blobs, check: Callable[[], None]) -> None:
        self._cache = cache
        self._spares = spares
        self._blobs = blobs
        self._check = check
        self._wanted: dict[Digest, list[MissingFile]] = {}
        self._lost: list[Digest] = []

    def make(self, missing: Iterable[MissingFile]) -> None:
        for entry in missing:
            if self._spares.take_file(entry.file, entry.path):
                _record(entry, os.lstat(entry.path))
            else:
                self._wanted.setdefault(entry.file.digest, []).append(entry)
        absent = [digest for digest in self._wanted if not self._from_cache(digest)]
        with self._cache.downloading(absent) as elsewhere:
            self._download([digest for digest in absent if digest not in elsewhere])
        for done in set(elsewhere.values()):
            while not done.wait(0.1):
                self._check()
        self._download([digest for digest in elsewhere if not self._from_cache(digest)])
        if self._lost:
            raise MissingBlobs(self._lost)

    def _from_cache(self, digest: Digest) -> bool:
        self._check()
        if digest.is_empty:
            _copy_to(self._wanted[digest], -1)
            return True
        if (source := self._cache.open(digest)) is None:
            return False
        try:
            _copy_to(self._wanted[digest], source)
        finally:
            os.close(source)
        return True

    def _download(self, digests: list[Digest]) -> None:
        for group in _groups(digests):
            self._check()
            try:
                if group[0].size > CHUNK_BYTES:
                    self._save(group[0], self._blobs.stream(group[0]))
                else:
                    for digest, data in self._blobs.read_many(group).items():
                        self._save(digest, [data])
            except MissingBlobs as error:
                self._lost += error.digests

    def _save(self, digest: Digest, chunks: Iterable[bytes]) -> None:
        first, *others = self._wanted[digest]
        descriptor = _create(first)
        try:
            for chunk in chunks:
                self._check()
                files.write_all(descriptor, chunk)
            _finish(first, descriptor)
            self._cache.add(digest, descriptor)
            _copy_to(others, descriptor)
        finally:
            os.close(descriptor)


def _groups(digests: list[Digest]) -> Iterator[list[Digest]]:
    """Groups small blobs into batches that may be in memory at once. A large blob is a group by itself."""
    group: list[Digest] = []
    size = 0
    for digest in digests:
        if digest.size > CHUNK_BYTES:
            yield [digest]
            continue
        group.append(digest)
        if (size := size + digest.size + 512) > DOWNLOAD_BYTES_MAX:
            yield group
            group, size = [], 0
    if group:
        yield group


def _create(entry: MissingFile) -> int:
    return os.open(entry.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, entry.file.mode)


def _copy_to(missing: list[MissingFile], source: int) -> None:
    for entry in missing:
        descriptor = _create(entry)
        try:
            files.copy(source, descriptor, entry.file.digest.size)
            _finish(entry, descriptor)
        finally:
            os.close(descriptor)


def _finish(entry: MissingFile, descriptor: int) -> None:
    file = entry.file
    if file.mode & 0o022:
        os.fchmod(descriptor, file.mode)
    os.utime(descriptor, ns=(file.mtime_ns, file.mtime_ns))
    _record(entry, os.fstat(descriptor))


def _record(entry: MissingFile, status: os.stat_result) -> None:
    entry.folder.files[entry.name] = entry.file
    entry.folder.stamps[entry.name] = stamp_of(status)
