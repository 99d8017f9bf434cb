"""Large files that one action no longer needs, kept so that the next can have them without a copy."""

import os
import threading
from collections import OrderedDict

from ...common.limits import KIB
from ..system import work_folder as disk
from .blob_cache import Cache
from .directories import File

# Copying anything smaller costs about as much as moving it twice.
SPARE_BYTES_MIN = 128 * KIB


class Spares:
    """Thread-safe. Their room is taken from the cache's."""

    def __init__(self, work_dir: disk.WorkDir, cache: Cache) -> None:
        self._work_dir = work_dir
        self._cache = cache
        self._lock = threading.Lock()
        self._copies: OrderedDict[File, list[tuple[bytes, disk.Stamp]]] = OrderedDict()

    def keep(self, file: File, path: bytes) -> bool:
        """Moves an intact file away from `path`, if it is worth keeping."""
        if file.digest.size < SPARE_BYTES_MIN or not self.make_room(disk.footprint(file.digest.size)):
            return False
        try:
            os.rename(path, kept := self._work_dir.new_path())
            stamp = disk.stamp_of(os.lstat(kept))
        except OSError:
            self._cache.release(disk.footprint(file.digest.size))
            return False
        with self._lock:
            self._copies.setdefault(file, []).append((kept, stamp))
            self._copies.move_to_end(file)
        return True

    def take(self, file: File, path: bytes) -> bool:
        """Moves a copy of `file` to `path`, if there is one."""
        if file.digest.size < SPARE_BYTES_MIN or not (spare := self._pop(file)):
            return False
        kept, stamp = spare
        try:
            if disk.stamp_of(os.lstat(kept)) == stamp:
                os.rename(kept, path)
                return True
        except OSError:
            pass
        disk.remove(kept)
        return False

    def make_room(self, size: int) -> bool:
        """Reserves room in the cache, giving up the oldest spares for it if need be."""
        while not self._cache.reserve(size):
            if not self.drop_oldest():
                return False
        return True

    def drop_oldest(self) -> bool:
        if spare := self._pop(None):
            disk.remove(spare[0])
        return spare is not None

    def _pop(self, file: File | None) -> tuple[bytes, disk.Stamp] | None:
        with self._lock:
            file = file or next(iter(self._copies), None)
            if file is None or file not in self._copies:
                return None
            spare = self._copies[file].pop()
            if not self._copies[file]:
                del self._copies[file]
        self._cache.release(disk.footprint(file.digest.size))
        return spare
