"""Changes one tree's folders into those of the next action, and lists the files that they then lack.

It makes two passes. The first takes out all that is not wanted where it stands. A folder that is wanted at another path
is *lifted* out whole, however deep it lay, and other folders and large files become spares. The second pass fills each
gap with a lifted folder, a spare one or a new one. So a folder of any size changes its path for two renames.
"""

import itertools
import os
from collections.abc import Callable, Container

from ...storage.digests import Digest
from .directories import InputTree, ParsedDirectory
from .file_maker import MissingFile
from .file_watcher import FileWatcher
from .folder_checker import FolderChecker, remove_or_raise
from .spares import SPARE_BYTES_MIN, Spares
from .staged_folder import StagedFolder


class Arranger:
    """It is used once. `previous` has the digests of the tree's present folders. Lifted folders wait in `home`."""

    def __init__(
        self,
        home: bytes,
        inputs: InputTree,
        previous: Container[Digest],
        checker: FolderChecker,
        watcher: FileWatcher,
        spares: Spares,
        check: Callable[[], None],
    ) -> None:
        self._home = home
        self._inputs = inputs
        self._previous = previous
        self._checker = checker
        self._watcher = watcher
        self._spares = spares
        self._check = check
        self._numbers = itertools.count()
        self._lifted: dict[Digest | None, list[tuple[bytes, StagedFolder]]] = {}
        self._missing: list[MissingFile] = []

    def arrange(self, root: bytes, top: StagedFolder, *, with_spare_folders: bool) -> list[MissingFile]:
        """`top` has passed `check_folder`."""
        self._with_spare_folders = with_spare_folders
        try:
            self._prune(root, top, self._inputs.root)
            self._fill(root, top, self._inputs.root)
            for unused in self._lifted.values():
                while unused:
                    self._give_up(*unused[-1], wanted=())
                    unused.pop()
        finally:
            for _, folder in itertools.chain(*self._lifted.values()):
                self._watcher.forget(folder)
        return self._missing

    def _prune(self, path: bytes, folder: StagedFolder, digest: Digest) -> None:
        """Takes everything out of the folder that has been changed, or is not in the Directory `digest`."""
        self._check()
        directory, prefix = self._inputs.directories[digest], path + b"/"
        # Files that stay for a second action are likely to stay for more, so they are worth their watches.
        has_same_files = folder.files == directory.files
        self._checker.check_files(path, folder, then_watch=has_same_files)
        if not has_same_files:
            for name in [name for name, file in folder.files.items() if directory.files.get(name) != file]:
                if not self._spares.keep_file(folder.files[name], prefix + name):
                    remove_or_raise(prefix + name)
                del folder.files[name], folder.stamps[name]
        for name in [name for name, target in folder.links.items() if directory.links.get(name) != target]:
            remove_or_raise(prefix + name)
            del folder.links[name]
        for name, child in list(folder.folders.items()):
            if self._checker.check_folder(prefix + name, child):
                if (wanted := directory.folders.get(name)) and self._stays(child, wanted):
                    self._prune(prefix + name, child, wanted)
                    continue
                if not self._lift(prefix + name, child, self._inputs.directories):
                    self._give_up(prefix + name, child, self._inputs.directories)
            del folder.folders[name]

    def _stays(self, folder: StagedFolder, wanted: Digest) -> bool:
        """A folder that differs is changed in place, unless it is wanted elsewhere or the right one is at hand."""
        return folder.digest == wanted or not (
            folder.digest in self._inputs.directories or wanted in self._previous or self._spares.has_folder(wanted)
        )

    def _lift(self, path: bytes, folder: StagedFolder, wanted: Container[Digest | None]) -> bool:
        if folder.digest not in wanted:
            return False
        os.rename(path, lifted := b"%s/%d" % (self._home, next(self._numbers)))
        self._lifted.setdefault(folder.digest, []).append((lifted, folder))
        return True

    def _give_up(self, path: bytes, folder: StagedFolder, wanted: Container[Digest | None]) -> None:
        self._salvage(path, folder, wanted)
        if not self._spares.keep_folder(folder, path):
            self._watcher.forget(folder)
            remove_or_raise(path)

    def _salvage(self, path: bytes, folder: StagedFolder, wanted: Container[Digest | None]) -> None:
        """Takes out the `wanted` subfolders, and the large files, which may be wanted in some other folder."""
        self._check()
        prefix = path + b"/"
        if any(file.digest.size >= SPARE_BYTES_MIN for file in folder.files.values()):
            self._checker.check_files(path, folder)
            for name, file in list(folder.files.items()):
                if self._spares.keep_file(file, prefix + name):
                    del folder.files[name], folder.stamps[name]
        for name, child in list(folder.folders.items()):
            if not self._checker.check_folder(prefix + name, child) or self._lift(prefix + name, child, wanted):
                del folder.folders[name]
            else:
                self._salvage(prefix + name, child, wanted)

    def _fill(self, path: bytes, folder: StagedFolder, digest: Digest) -> None:
        """Adds what the pruned folder lacks. Its files are only listed, so that they can be fetched together."""
        self._check()
        directory, prefix = self._inputs.directories[digest], path + b"/"
        folder.digest = digest
        self._add_files_and_links(prefix, folder, directory)
        for name, wanted in directory.folders.items():
            if name not in folder.folders:
                if child := self._move_in(wanted, prefix + name):
                    folder.folders[name] = child
                    self._prune(prefix + name, child, wanted)
                else:
                    os.mkdir(prefix + name, 0o755)
                    folder.folders[name] = StagedFolder()
            self._fill(prefix + name, folder.folders[name], wanted)

    def _add_files_and_links(self, prefix: bytes, folder: StagedFolder, directory: ParsedDirectory) -> None:
        if len(folder.files) < len(directory.files):
            self._watcher.mark_touched(folder)
            self._missing += [
                MissingFile(folder, n, prefix + n, file) for n, file in directory.files.items() if n not in folder.files
            ]
        for name, target in directory.links.items():
            if name not in folder.links:
                os.symlink(target, prefix + name)
                folder.links[name] = target

    def _move_in(self, digest: Digest, path: bytes) -> StagedFolder | None:
        """Moves a lifted or spare folder for `digest` to `path`, if there is one."""
        folder = None
        if lifted := self._lifted.get(digest):
            os.rename(lifted[-1][0], path)
            folder = lifted.pop()[1]
        elif self._with_spare_folders:
            folder = self._spares.take_folder(digest, path)
        return folder if folder and self._checker.check_folder(path, folder) else None
