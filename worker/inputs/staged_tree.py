"""Turning one folder into an action's input tree, changing only what differs from the last action's.

Each tree has its own copy of every file, so an action that writes to an input harms neither the
cache nor an action that is running beside it. A file is kept for the next action only if its
stamp, or a watch set before its stamp was last read, shows that nothing has touched it.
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
# A smaller tree is looked over in a few milliseconds.
WATCHED_ENTRIES_MIN = 2000
_EMPTY_DIRECTORY = ParsedDirectory({}, {}, {}, {}, 0)


def _folder_attributes(path: bytes) -> object:
    """All of a folder that its new files could inherit, or None if it is no longer a folder."""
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
    """Used by one thread at a time. After an exception it is fit only to be removed, with all of `home`."""

    def __init__(self, path: bytes, cache: BlobCache, spare_files: SpareFiles) -> None:
        self.home = path
        self.root = path + b"/root"
        self.inputs: InputTree | None = None
        # False while a process that could write to it may be alive.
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
        """`check` is called often, and raises to give up."""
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
        """Removes what the action added, also beside the root, where one with no sandbox can write."""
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
        """Before it is removed."""
        self._watcher.close()

    def _replace_root(self) -> None:
        _remove(self.root)
        os.mkdir(self.root, 0o755)
        self._top = StagedFolder()

    def _remove_added(self, path: bytes, folder: StagedFolder) -> None:
        """Afterwards the folder holds only names that we put there, and its subfolders are as we made them."""
        if (stamp := _stamp_at(path)) is None or stamp != folder.stamp:
            self._watcher.mark_touched(folder)
            for name in set(os.listdir(path)).difference(folder.files, folder.links, folder.folders):
                _remove(path + b"/" + name)
            folder.stamp = stamp if stamp and stamp[0] < self._cleaned_at else None
        for name, child in list(folder.folders.items()):
            below = path + b"/" + name
            if (
                not (child.stamp and child.stamp == _stamp_at(below))
                and _folder_attributes(below) != self._clean_attributes
            ):
                _remove(below)
                del folder.folders[name]

    def _prune(self, path: bytes, folder: StagedFolder, directory: ParsedDirectory) -> None:
        """Leaves only what is intact and in `listing`."""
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
        """The stamps that the folder's files have now."""
        if folder.stamp and self._is_large and wanted == folder.files:
            if self._watcher.is_untouched(folder):
                return folder.stamps
            # First, so that no change can fall between the look and the watch.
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
        """Does all but make the files."""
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
        """By the file system's own clock."""
        os.utime(self.home)
        return os.lstat(self.home).st_ctime_ns

    def _distrust_recent(self, missing: list[MissingFile]) -> None:
        """A change within the clock tick of a file's last one would not show in its stamp.

        Waiting for the next tick is worth it only for files that cost more to copy again, or keep a folder unwatched.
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
    """Last, since adding a name moves a folder's mtime. One that is right is left alone, and so keeps its stamp."""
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
