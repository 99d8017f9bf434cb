"""Keeps the folders and large files that leave a staged tree, so that a later action can have them at any path."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...common.limits import KIB
from ...storage.digests import Digest
from ..system import files
from ..system.work_folder import WorkDir
from .directories import InputFile
from .disk_budget import DiskBudget, Store
from .file_watcher import FileWatcher
from .staged_folder import StagedFolder

# For a file of 8 MiB, a spare copy takes 0.4 ms of CPU time against 6.4 ms for a new one. At this size both take 0.4
# ms, so smaller files are not kept.
SPARE_BYTES_MIN = 128 * KIB
# A folder with fewer entries, counting those below it, is so quickly made again that it is not kept.
SPARE_ENTRIES_MIN = 16
# This bounds the memory that describes the spares, which is about 250 bytes for each entry.
ENTRIES_MAX = 200_000
_REMOVED_AT_ONCE_MAX = 500


@dataclass(slots=True, eq=False)
class _Spare:
    """A file with its stamp, or a folder. The sizes shrink when a subfolder is taken out."""

    path: bytes
    content: tuple[InputFile, files.Stamp] | StagedFolder
    entries: int
    disk_bytes: int


class _Place(NamedTuple):
    """Where a folder lies in a spare. The spare's top folder has no parent."""

    spare: _Spare
    parent: StagedFolder | None
    path: bytes


class Spares:
    """It is thread-safe. The spares count towards the disk budget, and the oldest gives way first."""

    def __init__(self, work_dir: WorkDir, budget: DiskBudget, watcher: FileWatcher) -> None:
        self._work_dir = work_dir
        self._budget = budget
        self._watcher = watcher
        self._lock = threading.Lock()
        self._by_age: OrderedDict[_Spare, None] = OrderedDict()
        self._entries = 0
        self._files: dict[InputFile, list[_Spare]] = {}
        # This lists the folders within the spares too.
        self._folders: dict[Digest | None, dict[StagedFolder, _Place]] = {}
        budget.register(Store.SPARES, self._evict_oldest)

    def keep_file(self, file: InputFile, path: bytes) -> bool:
        """Moves an unchanged input file away from `path` if it is worth keeping, and returns whether it did."""
        size = files.footprint(file.digest.size)
        if file.digest.size < SPARE_BYTES_MIN or not (moved := self._move_in(path, size)):
            return False
        kept, stamp = moved
        with self._lock:
            self._files.setdefault(file, []).append(spare := _Spare(kept, (file, stamp), 1, size))
            self._add(spare)
        self._trim()
        return True

    def take_file(self, file: InputFile, path: bytes) -> bool:
        """Moves a spare copy of `file` to `path` if there is one, and returns whether it did."""
        if file.digest.size < SPARE_BYTES_MIN:
            return False
        with self._lock:
            if file not in self._files:
                return False
            self._drop(spare := self._files[file][-1])
        try:
            if (file, files.stamp_of(os.lstat(spare.path))) == spare.content:
                os.rename(spare.path, path)
                return True
        except OSError:
            pass
        files.remove(spare.path)
        return False

    def keep_folder(self, folder: StagedFolder, path: bytes) -> bool:
        """Moves a folder away from `path` if it is worth keeping, and returns whether it did."""
        entries, size = _measure(folder)
        if not SPARE_ENTRIES_MIN <= entries <= ENTRIES_MAX or not (moved := self._move_in(path, size)):
            return False
        # The trees that are in use have the first claim on watches.
        if self._watcher.is_half_full:
            self._watcher.forget(folder)
        spare = _Spare(moved[0], folder, entries, size)
        with self._lock:
            for below, place in _places(folder, _Place(spare, None, spare.path)):
                self._folders.setdefault(below.digest, {})[below] = place
            self._add(spare)
        self._trim()
        return True

    def has_folder(self, digest: Digest) -> bool:
        return digest in self._folders

    def take_folder(self, digest: Digest, path: bytes) -> StagedFolder | None:
        """Moves a folder that was made for `digest` to `path`, if there is one. The caller has to check its content."""
        with self._lock:
            if digest not in self._folders:
                return None
            folder, (spare, parent, source) = next(reversed(self._folders[digest].items()))
            try:
                os.rename(source, path)
            except OSError:
                self._drop(spare)
            else:
                if parent is None:
                    self._drop(spare)
                else:
                    del parent.folders[os.path.basename(source)]
                    self._unlist(folder)
                    self._shrink(spare, *_measure(folder))
                return folder
        self._remove(spare)
        return None

    def _move_in(self, path: bytes, size: int) -> tuple[bytes, files.Stamp] | None:
        if not self._budget.reserve(Store.SPARES, size):
            return None
        try:
            os.rename(path, kept := self._work_dir.new_path())
            return kept, files.stamp_of(os.lstat(kept))
        except OSError:
            self._budget.release(Store.SPARES, size)
            return None

    def _trim(self) -> None:
        while self._entries > ENTRIES_MAX and self._evict_oldest():
            pass

    def _evict_oldest(self) -> bool:
        with self._lock:
            if (spare := next(iter(self._by_age), None)) is None:
                return False
            self._drop(spare)
        self._remove(spare)
        return True

    def _remove(self, spare: _Spare) -> None:
        entries = 1
        if isinstance(spare.content, StagedFolder):
            self._watcher.forget(spare.content)
            entries = _measure(spare.content)[0]
        discard(self._work_dir, spare.path, entries)

    # The methods below need the lock.

    def _add(self, spare: _Spare) -> None:
        self._by_age[spare] = None
        self._entries += spare.entries

    def _drop(self, spare: _Spare) -> None:
        del self._by_age[spare]
        self._shrink(spare, spare.entries, spare.disk_bytes)
        if isinstance(spare.content, StagedFolder):
            self._unlist(spare.content)
        else:
            self._files[file := spare.content[0]].remove(spare)
            if not self._files[file]:
                del self._files[file]

    def _shrink(self, spare: _Spare, entries: int, size: int) -> None:
        spare.entries -= entries
        spare.disk_bytes -= size
        self._entries -= entries
        self._budget.release(Store.SPARES, size)

    def _unlist(self, top: StagedFolder) -> None:
        for folder in top.walk():
            del self._folders[folder.digest][folder]
            if not self._folders[folder.digest]:
                del self._folders[folder.digest]


def discard(work_dir: WorkDir, path: bytes, entries: int) -> None:
    """Removes a spare or a tree. One with many entries is removed in the background, so that no result waits for it."""
    if entries > _REMOVED_AT_ONCE_MAX:
        work_dir.remove_later(path)
    else:
        files.remove(path)


def _places(top: StagedFolder, place: _Place) -> Iterator[tuple[StagedFolder, _Place]]:
    pending = [(top, place)]
    while pending:
        folder, place = pending.pop()
        yield folder, place
        for name, child in folder.folders.items():
            pending.append((child, _Place(place.spare, folder, place.path + b"/" + name)))


def _measure(top: StagedFolder) -> tuple[int, int]:
    """Returns the number of entries and the disk space of a folder, with itself and all below it."""
    entries = size = 0
    for folder in top.walk():
        entries += 1 + len(folder.files) + len(folder.links)
        size += files.footprint(1) + sum(files.footprint(file.digest.size) for file in folder.files.values())
    return entries, size
