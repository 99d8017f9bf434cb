"""Gives each run a scratch folder that holds an empty `tmp`.

Making and removing two folders is dear on ext4, so a pair that a run leaves as it found it goes to a later run.
"""

import contextlib
import os
from collections import deque

from . import files
from .work_folder import WorkDir


class ScratchFolders:
    """It is thread-safe. It never holds more folders than there have been runs at one time."""

    def __init__(self, work_dir: WorkDir) -> None:
        self._work_dir = work_dir
        self._idle: deque[bytes] = deque()
        self._state_when_new: object = None

    def take(self) -> bytes:
        """The path has never been used, so whatever still looks for an earlier run's files finds nothing."""
        path = self._work_dir.new_path()
        if not self._move_idle_to(path):
            try:
                os.mkdir(path, 0o700)
                os.mkdir(path + b"/tmp")
                self._state_when_new = _state_of(path)
            except OSError:
                files.remove(path)
                raise
        return path

    def put_back(self, path: bytes, *, is_reusable: bool) -> None:
        """Keeps the folder or removes it, and never raises. It is not reusable while a process of the run may live."""
        with contextlib.suppress(OSError):
            if is_reusable and not os.path.islink(path) and not os.listdir(path + b"/tmp"):
                for name in set(os.listdir(path)) - {b"tmp"}:
                    os.unlink(path + b"/" + name)
                self._idle.append(path)
                return
        files.remove(path)

    def _move_idle_to(self, path: bytes) -> bool:
        try:
            idle = self._idle.pop()
        except IndexError:
            return False
        with contextlib.suppress(OSError):
            if _state_of(idle) == self._state_when_new:
                os.utime(idle + b"/tmp")
                os.rename(idle, path)
                return True
        files.remove(idle)
        return False


def _state_of(path: bytes) -> object:
    """Returns all that a run could notice. That includes the size of `tmp`, since an emptied folder may stay large."""
    tmp = path + b"/tmp"
    return files.folder_attributes(path), files.folder_attributes(tmp), os.lstat(tmp).st_size, os.listdir(tmp)
