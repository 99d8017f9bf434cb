"""Hearing from Linux which staged files were touched, so that the untouched ones need no `lstat`.

Each file is watched itself, and not through its folder, which would miss a write through a hard link elsewhere.
"""

import contextlib
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Collection, Hashable
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# The user's limit is shared with their editor and their other bots.
SHARE_OF_LIMIT = 0.25

_MODIFY, _ATTRIB, _CLOSE_WRITE, _DELETE_SELF, _MOVE_SELF = 0x2, 0x4, 0x8, 0x400, 0x800
_OVERFLOW, _REMOVED, _DONT_FOLLOW = 0x4000, 0x8000, 0x2000000
# A write through a memory mapping shows only as _CLOSE_WRITE, and a new link as _ATTRIB.
_MASK = _MODIFY | _ATTRIB | _CLOSE_WRITE | _DELETE_SELF | _MOVE_SELF | _DONT_FOLLOW
_EVENT = struct.Struct("iIII")  # An event about a watched file carries no name.


class _Allowance:
    def __init__(self) -> None:
        self._lock, self._left = threading.Lock(), 0
        with contextlib.suppress(OSError), open("/proc/sys/fs/inotify/max_user_watches") as limit:
            self._left = int(int(limit.read()) * SHARE_OF_LIMIT)

    def take(self, number: int) -> bool:
        """A negative number gives some back."""
        with self._lock:
            if number > self._left:
                return False
            self._left -= number
            return True


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


_allowance = _Allowance()


class FileWatcher(Generic[T]):
    """Groups of files, each of which is either known to be untouched or has to be looked at."""

    def __init__(self) -> None:
        self._descriptor = -1
        self._groups: dict[int, T] = {}
        self._untouched: set[T] = set()

    def watch(self, group: T, paths: Collection[bytes]) -> None:
        """The group is quiet from now until one of the files is touched, if the system can tell us of that."""
        if sys.platform != "linux" or not _allowance.take(len(paths)):
            return
        if self._descriptor < 0:
            self._descriptor = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        add, before = _libc().inotify_add_watch, len(self._groups)
        numbers = [add(self._descriptor, path, _MASK) for path in paths]
        for number in numbers:
            if number >= 0:
                # A file that has moved here was heard to move, so its old group is no longer quiet.
                self._groups[number] = group
        _allowance.take(len(self._groups) - before - len(paths))
        if -1 not in numbers:
            self._untouched.add(group)

    def is_untouched(self, group: T) -> bool:
        """As of the last `listen`."""
        return group in self._untouched

    def mark_touched(self, group: T) -> None:
        self._untouched.discard(group)

    def read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._descriptor >= 0:
                for number, mask, _, _ in _EVENT.iter_unpack(os.read(self._descriptor, 4096 * _EVENT.size)):
                    if mask & _OVERFLOW:
                        return self.close()
                    if number in self._groups:
                        self.mark_touched(self._groups[number])
                        if mask & _REMOVED:
                            del self._groups[number]
                            _allowance.take(-1)
        return None

    def close(self) -> None:
        """Forgets everything. It can be used again."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
        _allowance.take(-len(self._groups))
        self._descriptor, self._groups, self._untouched = -1, {}, set()
