"""Keeps the small files that one sandbox after another mounts read-only, because making a file is dear on ext4."""

import contextlib
import os
import threading

from ...common.limits import KIB
from ..system import files
from ..system.work_folder import WorkDir

# A file is never evicted, since a sandbox that is just starting may need it. These limits bound what that can cost.
FILES_MAX = 16
FILE_BYTES_MAX = 64 * KIB


class SharedFiles:
    """It is thread-safe."""

    def __init__(self, work_dir: WorkDir) -> None:
        self._work_dir = work_dir
        self._lock = threading.Lock()
        self._by_content: dict[bytes, tuple[bytes, files.Stamp]] = {}

    def file_with(self, data: bytes, own_path: bytes) -> bytes:
        """Returns the path of a file that holds `data`. If it cannot be shared, it is written at `own_path`."""
        with self._lock:
            if data in self._by_content:
                path, stamp = self._by_content[data]
                with contextlib.suppress(OSError):
                    if files.stamp_of(os.lstat(path)) == stamp:
                        return path
                del self._by_content[data]
                files.remove(path)
            files.write_file(own_path, data)
            if len(self._by_content) >= FILES_MAX or len(data) > FILE_BYTES_MAX:
                return own_path
            os.rename(own_path, path := self._work_dir.new_path())
            self._by_content[data] = path, files.stamp_of(os.lstat(path))
            return path
