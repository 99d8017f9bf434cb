"""Keeps the large input files that leave a staged tree, so that a later action can have them without a copy."""

import os
import threading
from collections import OrderedDict

from ...common.limits import KIB
from ..system import files
from ..system.work_folder import WorkDir
from .directories import InputFile
from .disk_budget import DiskBudget, Store

# For a file of 8 MiB, a spare copy takes 0.4 ms of CPU time against 6.4 ms for a new one. At this size both take 0.4
# ms, so smaller files are not kept.
SPARE_BYTES_MIN = 128 * KIB


class SpareFiles:
    """It is thread-safe. The files count towards the disk budget."""

    def __init__(self, work_dir: WorkDir, budget: DiskBudget) -> None:
        self._work_dir = work_dir
        self._budget = budget
        self._lock = threading.Lock()
        self._copies: OrderedDict[InputFile, list[tuple[bytes, files.Stamp]]] = OrderedDict()
        budget.register(Store.SPARE_FILES, self._evict_oldest)

    def keep(self, file: InputFile, path: bytes) -> bool:
        """Moves an unchanged input file away from `path` if it is worth keeping, and returns whether it did."""
        size = files.footprint(file.digest.size)
        if file.digest.size < SPARE_BYTES_MIN or not self._budget.reserve(Store.SPARE_FILES, size):
            return False
        try:
            os.rename(path, kept := self._work_dir.new_path())
            stamp = files.stamp_of(os.lstat(kept))
        except OSError:
            self._budget.release(Store.SPARE_FILES, size)
            return False
        with self._lock:
            self._copies.setdefault(file, []).append((kept, stamp))
            self._copies.move_to_end(file)
        return True

    def take(self, file: InputFile, path: bytes) -> bool:
        """Moves a spare copy of `file` to `path` if there is one, and returns whether it did."""
        if file.digest.size < SPARE_BYTES_MIN or not (spare := self._pop(file)):
            return False
        kept, stamp = spare
        try:
            if files.stamp_of(os.lstat(kept)) == stamp:
                os.rename(kept, path)
                return True
        except OSError:
            pass
        files.remove(kept)
        return False

    def _evict_oldest(self) -> bool:
        if spare := self._pop(None):
            files.remove(spare[0])
        return spare is not None

    def _pop(self, file: InputFile | None) -> tuple[bytes, files.Stamp] | None:
        with self._lock:
            file = file or next(iter(self._copies), None)
            if file is None or file not in self._copies:
                return None
            spare = self._copies[file].pop()
            if not self._copies[file]:
                del self._copies[file]
        self._budget.release(Store.SPARE_FILES, files.footprint(file.digest.size))
        return spare
