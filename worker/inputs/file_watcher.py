"""Learns from Linux's inotify which staged files have been touched, so that the others need no `lstat`.

For an unchanged tree of 10,000 files, that cuts the CPU time of each action from 74 ms to 4 ms.

Each file has a watch of its own. A watch on its folder would miss a write through a hard link in another folder. A
watch follows its file when a folder above it is moved, even into another tree.
"""

import contextlib
import sys
import threading
from collections.abc import Collection, Iterable

from inotify_simple import INotify, flags

from .staged_folder import StagedFolder

# The bot takes only part of the user's limit on watches, which their editor and their other bots also need.
SHARE_OF_LIMIT = 0.25

# A write through a memory mapping shows only as CLOSE_WRITE, and a new hard link shows only as ATTRIB.
_MASK = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.DELETE_SELF | flags.MOVE_SELF | flags.DONT_FOLLOW
# Removing a watch queues an event, so the queue is read this often to keep it from overflowing.
_REMOVALS_UNREAD_MAX = 1000


class FileWatcher:
    """One serves all slots. A folder's files are either known to be untouched, or have to be checked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folder_of: dict[int, StagedFolder] = {}
        self._watches_of: dict[StagedFolder, set[int]] = {}
        self._untouched: set[StagedFolder] = set()
        self._watches_max = 0
        if sys.platform == "linux":
            # The user may have no inotify instances left.
            with contextlib.suppress(OSError), open("/proc/sys/fs/inotify/max_user_watches") as limit:
                self._inotify = INotify()  # type: ignore[no-untyped-call]
                self._watches_max = int(int(limit.read()) * SHARE_OF_LIMIT)

    @property
    def is_half_full(self) -> bool:
        return 2 * len(self._folder_of) >= self._watches_max

    def watch(self, folder: StagedFolder, paths: Collection[bytes]) -> None:
        """Counts the folder as untouched until one of the files is touched, provided that all can be watched."""
        with self._lock:
            if len(self._folder_of) - len(self._watches_of.get(folder, ())) + len(paths) > self._watches_max:
                return
            watches = self._watches_of.setdefault(folder, set())
            outdated = watches.copy()
            # The system may have no watches left, or a file may have gone.
            with contextlib.suppress(OSError):
                for path in paths:
                    watch = self._inotify.add_watch(path, _MASK)  # type: ignore[no-untyped-call]
                    if (previous := self._folder_of.get(watch, folder)) is not folder:
                        self._untouched.discard(previous)
                        self._watches_of[previous].remove(watch)
                    self._folder_of[watch] = folder
                    watches.add(watch)
                    outdated.discard(watch)
                self._untouched.add(folder)
            watches -= outdated
            self._remove(outdated)

    def is_untouched(self, folder: StagedFolder) -> bool:
        """The answer is at least as recent as the last call of `read_events`."""
        return folder in self._untouched

    def mark_touched(self, folder: StagedFolder) -> None:
        self._untouched.discard(folder)

    def forget(self, top: StagedFolder) -> None:
        """Drops the watches in a folder and below it."""
        with self._lock:
            watches: list[int] = []
            for folder in top.walk():
                self._untouched.discard(folder)
                watches += self._watches_of.pop(folder, ())
            self._remove(watches)

    def read_events(self) -> None:
        with self._lock:
            if self._watches_of:
                self._read_events()

    def _remove(self, watches: Iterable[int]) -> None:
        watches = list(watches)
        for watch in watches:
            del self._folder_of[watch]
        for number, watch in enumerate(watches, 1):
            # The kernel has already removed the watch if its file has gone.
            with contextlib.suppress(OSError):
                self._inotify.rm_watch(watch)  # type: ignore[no-untyped-call]
            if number % _REMOVALS_UNREAD_MAX == 0:
                self._read_events()

    def _read_events(self) -> None:
        for event in self._inotify.read(timeout=0):  # type: ignore[no-untyped-call]
            if event.mask & flags.Q_OVERFLOW:
                self._untouched.clear()
            elif folder := self._folder_of.get(event.wd):
                self._untouched.discard(folder)
                if event.mask & flags.IGNORED:
                    del self._folder_of[event.wd]
                    self._watches_of[folder].remove(event.wd)
