"""Turns a folder into an action's input tree, and changes only what differs from the previous action's tree.

Each tree has its own copy of every file, so an action that writes to an input harms neither the cache nor another
action. A file is kept for the next action only if nothing has touched it. Its stamp shows that, or in a large tree an
inotify watch does.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping

from ...client.blobs import Blobs
from ...common.limits import MIB
from ..system import files
from ..system.files import Stamp, stamp_of
from ..system.processes import wait_for_spawns
from .blob_cache import BlobCache
from .directories import InputFile, InputTree, ParsedDirectory
from .file_maker import FileMaker, MissingFile, StagedFolder
from .file_watcher import FileWatcher
from .spare_files import SpareFiles

_CLOCK_WAIT_SECONDS_MAX = 0.02
# A tree with fewer entries is checked by `lstat` alone, at about 7 µs for each file.
WATCHED_ENTRIES_MIN = 2000
_EMPTY_DIRECTORY = ParsedDirectory({}, {}, {}, {}, 0)


def _folder_attributes(path: bytes) -> object:
    """Returns everything about a folder that new files in it could inherit, or None if it is not a folder."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    attributes: list[str] = []
    if hasattr(os, "listxattr"):
        with contextlib.suppress(OSError):
            attributes = os.listxattr(path, follow_symlinks=False)
    return (status.st_mode, status.st_uid, status.st_gid, attributes) if stat.S_ISDIR(status.st_mode) else None


class StagedTree:
    """One thread at a time may use a tree. After any exception, remove it together with all of `home`."""

    def __init__(self, path: bytes, cache: BlobCache, spare_files: SpareFiles) -> None:
        self.home = path
        self.root = path + b"/root"
        self.inputs: InputTree | None = None
        # This is false while a process that could write to the tree may be alive.
        self.is_reusable = True
        self._cache = cache
        self._spare_files = spare_files
        self._top = StagedFolder()
        os.mkdir(path, 0o700)
        os.mkdir(self.root, 0o755)
        self._clean_attributes = _folder_attributes(self.root)
        self._cleaned_at = 0
        self._watcher: FileWatcher[StagedFolder] = FileWatcher()
        self._is_large = False

    def stage(self, inputs: InputTree, blobs: Blobs, check: Callable[[], None]) -> None:
        """Makes `root` hold exactly `inputs`. `check` is called often, and stops the work by raising."""
        missing: list[MissingFile] = []
        self._is_large = inputs.entries >= WATCHED_ENTRIES_MIN
        self._watcher.read_events()
        if _folder_attributes(self.root) != self._clean_attributes:
            self._replace_root()
        self._arrange(self.root, self._top, inputs.directories[inputs.root], inputs, missing, check)
        if missing:
            FileMaker(self._cache, self._spare_files, blobs, check).make(missing)
            self._distrust_recent(missing)
            wait_for_spawns()
        _set_folder_and_link_mtimes(self.root, inputs)
        self.inputs = inputs

    def remove_leftovers(self) -> None:
        """Removes what the action has added. An action with no sandbox can also write beside the root."""
        for name in os.listdir(self.home):
            if (path := self.home + b"/" + name) != self.root:
                _remove(path)
        if _folder_attributes(self.root) != self._clean_attributes:
            self._replace_root()
        self._cleaned_at = self._now()
        pending = [(self.root, self._top)]
        while pending:
            path, folder = pending.pop()
            self._remove_added(path, folder)
            pending += [(path + b"/" + name, child) for name, child in folder.folders.items()]

    def close(self) -> None:
        """Releases the tree's watches. Call it before the tree is removed."""
        self._watcher.close()

    def _replace_root(self) -> None:
        _remove(self.root)
        os.mkdir(self.root, 0o755)
        self._top = StagedFolder()

    def _remove_added(self, path: bytes, folder: StagedFolder) -> None:
        """Removes the names that the bot did not put into the folder, and subfolders whose attributes changed.

        Call it for a folder before its subfolders, because it reads their stamps for them.
        """
        stamp = _stamp_at(path) if folder is self._top else folder.found_stamp
        if stamp is None or stamp != folder.stamp:
            self._watcher.mark_touched(folder)
            for name in set(os.listdir(path)).difference(folder.files, folder.links, folder.folders):
                _remove(path + b"/" + name)
            folder.stamp = stamp if stamp and stamp[0] < self._cleaned_at else None
        for name, child in list(folder.folders.items()):
            below = path + b"/" + name
            child.found_stamp = _stamp_at(below)
            is_unchanged = child.stamp is not None and child.stamp == child.found_stamp
            if not is_unchanged and _folder_attributes(below) != self._clean_attributes:
                _remove(below)
                del folder.folders[name]

    def _prune(self, path: bytes, folder: StagedFolder, directory: ParsedDirectory) -> None:
        """Removes everything from the folder that has been changed or is not in `directory`."""
        self._remove_added(path, folder)
        prefix, stamps, wanted = path + b"/", folder.stamps, directory.files
        found = self._current_stamps(path, folder, wanted)
        for name, file in list(folder.files.items()) if found != stamps or wanted != folder.files else ():
            intact = name in stamps and found[name] == stamps[name]
            if not intact or wanted.get(name) != file:
                if not (intact and self._spare_files.keep(file, prefix + name)):
                    _remove(prefix + name)
                del folder.files[name]
                stamps.pop(name, None)
        for name, target in list(folder.links.items()):
            if directory.links.get(name) != target or _target_of(prefix + name) != target:
                _remove(prefix + name)
                del folder.links[name]
        for name in folder.folders.keys() - directory.folders.keys():
            self._prune(prefix + name, folder.folders.pop(name), _EMPTY_DIRECTORY)
            os.rmdir(prefix + name)

    def _current_stamps(
        self, path: bytes, folder: StagedFolder, wanted: dict[bytes, InputFile]
    ) -> Mapping[bytes, Stamp | None]:
        """Returns the stamps that the folder's files have now."""
        if folder.stamp and self._is_large and wanted == folder.files:
            if self._watcher.is_untouched(folder):
                return folder.stamps
            # The watch is set before the stamps are read, so that no change can fall between the two.
            self._watcher.watch(folder, [path + b"/" + name for name in folder.files])
        found = _stamps_in(path, folder.files)
        if found != folder.stamps or wanted != folder.files:
            self._watcher.mark_touched(folder)
        return found

    def _arrange(
        self,
        path: bytes,
        folder: StagedFolder | None,
        directory: ParsedDirectory,
        inputs: InputTree,
        missing: list[MissingFile],
        check: Callable[[], None],
    ) -> StagedFolder:
        """Makes the folders and symlinks of `directory`, and adds the files that it lacks to `missing`."""
        check()
        if folder is None:
            os.mkdir(path, 0o755)
            folder = StagedFolder()
        else:
            self._prune(path, folder, directory)
        prefix = path + b"/"
        if len(folder.files) < len(directory.files):
            missing += [
                MissingFile(folder, n, prefix + n, file) for n, file in directory.files.items() if n not in folder.files
            ]
        for name, target in directory.links.items():
            if name not in folder.links:
                os.symlink(target, prefix + name)
                folder.links[name] = target
        for name, digest in directory.folders.items():
            child = folder.folders.get(name)
            folder.folders[name] = self._arrange(
                prefix + name, child, inputs.directories[digest], inputs, missing, check
            )
        return folder

    def _now(self) -> int:
        """Returns the time by the file system's own clock."""
        os.utime(self.home)
        return os.lstat(self.home).st_ctime_ns

    def _distrust_recent(self, missing: list[MissingFile]) -> None:
        """Drops the stamps of the files that were made in the clock's current tick.

        A second change within the same tick would not show in the stamp. If the files are large, or the tree is large
        enough to be watched, this waits for the next tick so that they can be kept.
        """
        give_up_at = time.monotonic() + _CLOCK_WAIT_SECONDS_MAX
        while True:
            now = self._now()
            missing = [entry for entry in missing if entry.folder.stamps[entry.name][0] >= now]
            is_cheap = not self._is_large and sum(entry.file.digest.size for entry in missing) < MIB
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


def _remove(path: bytes) -> None:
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
