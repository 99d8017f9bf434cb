"""Compares a staged folder with its record, and removes whatever an action has added or changed.

A file is kept only if nothing has touched it. Its stamp shows that, or an inotify watch does.
"""

import os
from collections.abc import Iterable

from ..system import files
from ..system.files import Stamp, stamp_of
from .file_watcher import FileWatcher
from .staged_folder import StagedFolder


class FolderChecker:
    """It serves one tree. `new_folder` has just been made, and shows the attributes that every folder should have."""

    def __init__(self, watcher: FileWatcher, new_folder: bytes) -> None:
        self._watcher = watcher
        self._clean_attributes = files.folder_attributes(new_folder)
        # A folder that changed before this time, by the file system's clock, cannot change again without a new stamp.
        self.settled_before = 0

    def check_folder(self, path: bytes, folder: StagedFolder) -> bool:
        """Removes the names that the bot did not put into the folder. Call it before any path below it is used.

        If the folder itself has gone or has other attributes, this removes all of it and returns False.
        """
        stamp = _stamp_at(path)
        if stamp is not None and stamp == folder.stamp:
            return True
        if stamp is None or files.folder_attributes(path) != self._clean_attributes:
            self._watcher.forget(folder)
            remove_or_raise(path)
            return False
        ctime, inode, _ = stamp
        # The watches tell of any change to a file or its name, but not that another folder has taken this one's place.
        if inode != folder.inode:
            self._watcher.mark_touched(folder)
        for name in set(os.listdir(path)).difference(folder.files, folder.links, folder.folders):
            remove_or_raise(path + b"/" + name)
        folder.stamp, folder.inode = stamp if ctime < self.settled_before else None, inode
        return True

    def check_files(self, path: bytes, folder: StagedFolder, *, then_watch: bool = False) -> None:
        """Removes the folder's files and symlinks that have changed, from the disk and from the record."""
        prefix = path + b"/"
        for name, target in list(folder.links.items()):
            if _target_of(prefix + name) != target:
                remove_or_raise(prefix + name)
                del folder.links[name]
        if not folder.files or self._watcher.is_untouched(folder):
            return
        if then_watch:
            # The watches are set before the stamps are read, so that no change can fall between the two.
            self._watcher.watch(folder, [prefix + name for name in folder.files])
        if (found := _stamps_in(path, folder.files)) != folder.stamps:
            self._watcher.mark_touched(folder)
            for name, stamp in found.items():
                if stamp is None or stamp != folder.stamps.get(name):
                    remove_or_raise(prefix + name)
                    del folder.files[name]
                    folder.stamps.pop(name, None)


def remove_or_raise(path: bytes) -> None:
    if not files.remove(path):
        raise OSError(0, "an earlier action left something that cannot be removed", path)


def _stamp_at(path: bytes, folder: int | None = None) -> Stamp | None:
    try:
        return stamp_of(os.lstat(path, dir_fd=folder))
    except FileNotFoundError:
        return None


def _stamps_in(path: bytes, names: Iterable[bytes]) -> dict[bytes, Stamp | None]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return {name: stamp_of(os.lstat(name, dir_fd=folder)) for name in names}
    except FileNotFoundError:
        return {name: _stamp_at(name, folder) for name in names}
    finally:
        os.close(folder)


def _target_of(path: bytes) -> bytes | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
