"""The cache of blobs on the bot's disk. An action gets only copies of these files, so it cannot damage them."""

import contextlib
import itertools
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...common.limits import MIB
from ...storage.digests import FUNCTION_NAMES, FUNCTIONS_BY_NAME, Digest, new_hasher
from ..system import files
from .disk_budget import DiskBudget, Store

# This bounds the memory of the index, which takes about 350 bytes for each blob.
BLOBS_MAX = 500_000

_NAME = re.compile(rb"(sha256|blake3)-([0-9a-f]{64})-([0-9]{1,18})")
_UNVERIFIED = 0


class BlobCache:
    """Evicts the least recently used blob first. It is thread-safe.

    If a file's ctime is not the one that the cache last saw, the file is hashed again before it is used. That includes
    every file that an earlier run left.
    """

    def __init__(self, folder: Path, budget: DiskBudget) -> None:
        self._folder = os.fsencode(folder)
        self._budget = budget
        self._lock = threading.Lock()
        self._ctimes: OrderedDict[Digest, int] = OrderedDict()
        self._downloads: dict[Digest, threading.Event] = {}
        self._numbers = itertools.count()
        budget.register(Store.BLOB_CACHE, self._evict_oldest)
        self._load()

    def _load(self) -> None:
        found = []
        for entry in os.scandir(self._folder):
            status = entry.stat(follow_symlinks=False)
            if (match := _NAME.fullmatch(entry.name)) and status.st_size == int(match[3]):
                digest = Digest(match[2].decode(), status.st_size, FUNCTIONS_BY_NAME[match[1].decode()])
                found.append((max(status.st_atime_ns, status.st_ctime_ns), digest))
            else:
                files.remove(entry.path)
        for _, digest in sorted(found):
            self._ctimes[digest] = _UNVERIFIED
            self._budget.charge(Store.BLOB_CACHE, files.footprint(digest.size))
        self._trim()

    def _path(self, digest: Digest) -> bytes:
        return self._folder + f"/{FUNCTION_NAMES[digest.function]}-{digest.hash}-{digest.size}".encode()

    def open(self, digest: Digest) -> int | None:
        """Returns a descriptor that the caller must close, or None. It stays valid if the blob is evicted."""
        with self._lock:
            if (ctime := self._ctimes.get(digest)) is None:
                return None
            self._ctimes.move_to_end(digest)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(self._path(digest), os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if status.st_size == digest.size and (status.st_ctime_ns == ctime or self._verify(digest, descriptor)):
                stack.pop_all()
                return descriptor
        with self._lock:
            self._drop(digest)
        return None

    def _verify(self, digest: Digest, descriptor: int) -> bool:
        ctime = os.fstat(descriptor).st_ctime_ns
        hasher = new_hasher(digest.function)
        while chunk := os.read(descriptor, MIB):
            hasher.update(chunk)
        if hasher.hexdigest() != digest.hash:
            return False
        with self._lock:
            if digest in self._ctimes:
                self._ctimes[digest] = ctime
        return True

    def wants(self, digest: Digest) -> bool:
        """Says whether the blob is absent from the cache and has a size that the cache takes."""
        return digest.size > 0 and self._budget.allows(files.footprint(digest.size)) and digest not in self._ctimes

    def add(self, digest: Digest, source: int) -> None:
        """Keeps a copy of an open file, if there is room."""
        if not self.wants(digest):
            return
        path = b"%s/new-%d" % (self._folder, next(self._numbers))
        try:
            target = files.create(path)
            try:
                files.copy(source, target, digest.size)
            finally:
                os.close(target)
        except OSError:
            files.remove(path)
        else:
            if not self.adopt(digest, path):
                files.remove(path)

    def adopt(self, digest: Digest, path: bytes) -> bool:
        """Moves a file into the cache, if there is room. Nothing may write to the file afterwards."""
        with self._lock:
            if not self.wants(digest):
                return False
            try:
                os.rename(path, kept := self._path(digest))
                self._ctimes[digest] = os.lstat(kept).st_ctime_ns
            except OSError:
                return False
            self._budget.charge(Store.BLOB_CACHE, files.footprint(digest.size))
        self._trim()
        return True

    @contextlib.contextmanager
    def downloading(self, digests: Iterable[Digest]) -> Iterator[dict[Digest, threading.Event]]:
        """Claims blobs for this thread to download, so that two slots do not fetch the same one.

        It yields the blobs that another thread has already claimed, each with an event that is set when that thread is
        done.
        """
        done = threading.Event()
        with self._lock:
            claims = {digest: self._downloads.setdefault(digest, done) for digest in digests if self.wants(digest)}
        try:
            yield {digest: event for digest, event in claims.items() if event is not done}
        finally:
            with self._lock:
                for digest, event in claims.items():
                    if event is done:
                        del self._downloads[digest]
            done.set()

    def _trim(self) -> None:
        self._budget.trim()
        while len(self._ctimes) > BLOBS_MAX:
            self._evict_oldest()

    def _evict_oldest(self) -> bool:
        with self._lock:
            if not self._ctimes:
                return False
            self._drop(next(iter(self._ctimes)))
        return True

    def _drop(self, digest: Digest) -> None:
        if self._ctimes.pop(digest, None) is not None:
            self._budget.release(Store.BLOB_CACHE, files.footprint(digest.size))
            files.remove(self._path(digest))
