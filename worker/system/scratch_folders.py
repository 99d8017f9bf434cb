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
        self._idle: deque[tuple[bytes, files.Stamp]] = deque()  # Each has the stamp of its `tmp`.
        self._state_when_new: object = None

    def take(self) -> bytes:
        """The path has never been used, so whatever still looks for an earlier run's files finds nothing."""
        path = self._work_dir.new_path()
        if not self._move_idle_to(path):
            try:
                os.mkdir(path, 0o700)
                os.mkdir(path + b"/tmp")
                self._state_when_new, _ = _look_at(path)
            except OSError:
                files.remove(path)
                raise
        return path

    def put_back(self, path: bytes, *, is_reusable: bool) -> None:
        """Keeps the folder or removes it, and never raises. It is not reusable while a process of the run may live."""
        with contextlib.suppress(OSError):
            state, stamp = _look_at(path)
            if is_reusable and state == self._state_when_new:
                for name in set(os.listdir(path)) - {b"tmp"}:
                    os.unlink(path + b"/" + name)
                self._idle.append((path, stamp))
                return
        files.remove(path)

    def _move_idle_to(self, path: bytes) -> bool:
        try:
            idle, stamp = self._idle.pop()
        except IndexError:
            return False
        with contextlib.suppress(OSError):
            if files.stamp_of(os.lstat(tmp := idle + b"/tmp")) == stamp:
                os.utime(tmp)
                os.rename(idle, path)
                return True
        files.remove(idle)
        return False


def _look_at(path: bytes) -> tuple[object, files.Stamp]:
    """Returns all that a later run could notice, and the stamp of `tmp`. An emptied folder may stay large."""
    status = os.lstat(tmp := path + b"/tmp")
    state = files.folder_attributes(path), files.folder_attributes(tmp), status.st_size, os.listdir(tmp)
    return state, files.stamp_of(status)
