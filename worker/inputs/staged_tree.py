"""Turns a folder into an action's input tree, and changes only what differs from the previous action's tree.

Each tree has its own copy of every file, so an action that writes to an input harms neither the cache nor another
action. Files and folders pass from one action to the next only if `folder_checker.py` finds them untouched.
"""

import os
import time
from collections.abc import Callable

from ...client.blobs import Blobs
from ...common.limits import MIB
from ..system.processes import wait_for_spawns
from .arranger import Arranger
from .blob_cache import BlobCache
from .directories import InputTree
from .file_maker import FileMaker, MissingFile
from .file_watcher import FileWatcher
from .folder_checker import FolderChecker, remove_or_raise
from .spares import Spares
from .staged_folder import StagedFolder

_CLOCK_WAIT_SECONDS_MAX = 0.02
_LARGE_TREE_ENTRIES_MIN = 2000


class StagedTree:
    """One thread at a time may use a tree. After any exception, remove it together with all of `home`."""

    def __init__(self, path: bytes, cache: BlobCache, spares: Spares, watcher: FileWatcher) -> None:
        self.home = path
        self.root = path + b"/root"
        self.inputs: InputTree | None = None
        # This is false while a process that could write to the tree may be alive.
        self.is_reusable = True
        self._cache = cache
        self._spares = spares
        self._watcher = watcher
        self._top = StagedFolder()
        os.mkdir(path, 0o700)
        try:
            os.mkdir(self.root, 0o755)
        except OSError:
            os.rmdir(path)
            raise
        self._checker = FolderChecker(watcher, self.root)

    def stage(self, inputs: InputTree, blobs: Blobs, check: Callable[[], None], *, with_spare_folders: bool) -> None:
        """Makes `root` hold exactly `inputs`. `check` is called often, and stops the work by raising."""
        self._watcher.read_events()
        self._check_root()
        previous = self.inputs.directories if self.inputs else {}
        arranger = Arranger(self.home, inputs, previous, self._checker, self._watcher, self._spares, check)
        if missing := arranger.arrange(self.root, self._top, with_spare_folders=with_spare_folders):
            FileMaker(self._cache, self._spares, blobs, check).make(missing)
            self._distrust_recent(missing, inputs.entries >= _LARGE_TREE_ENTRIES_MIN)
            wait_for_spawns()
        _set_folder_and_link_mtimes(self.root, inputs)
        self.inputs = inputs

    def remove_leftovers(self) -> None:
        """Removes what the action has added or changed, so that the tree takes no more space than its inputs.

        An action with no sandbox can also write beside the root.
        """
        for name in os.listdir(self.home):
            if (path := self.home + b"/" + name) != self.root:
                remove_or_raise(path)
        self._checker.settled_before = self._now()
        self._watcher.read_events()
        self._check_root()
        pending = [(self.root, self._top)]
        while pending:
            path, folder = pending.pop()
            self._checker.check_files(path, folder)
            for name, child in list(folder.folders.items()):
                if self._checker.check_folder(below := path + b"/" + name, child):
                    pending.append((below, child))
                else:
                    del folder.folders[name]

    def close(self) -> None:
        """Releases the tree's watches. Call it before the tree is removed."""
        self._watcher.forget(self._top)

    def _check_root(self) -> None:
        if not self._checker.check_folder(self.root, self._top):
            os.mkdir(self.root, 0o755)
            self._top = StagedFolder()

    def _now(self) -> int:
        """Returns the time by the file system's own clock."""
        # Since Linux 6.13, a file whose time has just been read gets a finer one, which is later than the tick.
        for _ in range(2):
            os.utime(self.home)
            now = os.lstat(self.home).st_ctime_ns
        return now

    def _distrust_recent(self, missing: list[MissingFile], is_large: bool) -> None:
        """Drops the stamps of the files that were made in the clock's current tick.

        A second change within the same tick would not show in the stamp. If the files or the tree are large, this
        waits for the next tick so that they can be kept.
        """
        give_up_at = time.monotonic() + _CLOCK_WAIT_SECONDS_MAX
        while True:
            now = self._now()
            missing = [entry for entry in missing if entry.folder.stamps[entry.name][0] >= now]
            is_cheap = not is_large and sum(entry.file.digest.size for entry in missing) < MIB
            if not missing or is_cheap or time.monotonic() > give_up_at:
                break
            time.sleep(0.001)
        for entry in missing:
            del entry.folder.stamps[entry.name]


def _set_folder_and_link_mtimes(root: bytes, inputs: InputTree) -> None:
    """This has to come last, because adding a name changes a folder's mtime.

    A folder whose mtime is already right is left alone, so that it keeps its stamp.
    """
    pending = [(root, inputs.directories[inputs.root])]
    while pending:
        path, directory = pending.pop()
        for name, mtime_ns in directory.mtimes_ns.items():
            if os.lstat(entry := path + b"/" + name).st_mtime_ns != mtime_ns:
                os.utime(entry, ns=(mtime_ns, mtime_ns), follow_symlinks=False)
        pending += [(path + b"/" + name, inputs.directories[digest]) for name, digest in directory.folders.items()]
