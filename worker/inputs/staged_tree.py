"""Turning one folder into an action's input tree, changing only what differs from the last action's.

Each tree has its own copy of every file, so an action that writes to an input harms neither the
cache nor an action that is running beside it. A file is kept for the next action only if its
stamp, or a watch set before its stamp was last read, shows that nothing has touched it.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...client.blobs import CHUNK_BYTES, Blobs
from ...common.limits import MIB
from ...storage.digests import Digest, MissingBlobs
from ..system import work_folder as disk
from ..system.processes import wait_for_spawns
from ..system.work_folder import Stamp, stamp_of
from .blob_cache import Cache
from .directories import File, Inputs, Listing
from .file_watcher import Watches
from .spare_files import Spares

DOWNLOAD_BYTES_MAX = 8 * MIB
_CLOCK_WAIT_SECONDS_MAX = 0.02
# A smaller tree is looked over in a few milliseconds.
WATCHED_ENTRIES_MIN = 2000
_NOTHING = Listing({}, {}, {}, {}, 0)


@dataclass(slots=True, eq=False)
class _Folder:
    """What we put in one folder. A file with no stamp is never trusted."""

    files: dict[bytes, File] = field(default_factory=dict)
    stamps: dict[bytes, Stamp] = field(default_factory=dict)
    links: dict[bytes, bytes] = field(default_factory=dict)
    folders: dict[bytes, "_Folder"] = field(default_factory=dict)
    # The folder's own, from when it was last seen to hold only our names. Adding or removing one changes it.
    stamp: Stamp | None = None


class _Gap(NamedTuple):
    """A file that is still to be made."""

    folder: _Folder
    name: bytes
    path: bytes
    file: File


def _traits(path: bytes) -> object:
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


class Tree:
    """Used by one thread at a time. After an exception it is fit only to be removed, with all of `home`."""

    def __init__(self, path: bytes, cache: Cache, spares: Spares) -> None:
        self.home = path
        self.root = path + b"/root"
        self.inputs: Inputs | None = None
        # False while a process that could write to it may be alive.
        self.is_reusable = True
        self._cache = cache
        self._spares = spares
        self._top = _Folder()
        os.mkdir(path, 0o700)
        os.mkdir(self.root, 0o755)
        self._clean_traits = _traits(self.root)
        self._swept_at = 0
        self._watches: Watches[_Folder] = Watches()
        self._is_large = False

    def stage(self, inputs: Inputs, blobs: Blobs, check: Callable[[], None]) -> None:
        """`check` is called often, and raises to give up."""
        gaps: list[_Gap] = []
        self._is_large = inputs.entries >= WATCHED_ENTRIES_MIN
        self._watches.listen()
        if _traits(self.root) != self._clean_traits:
            self._replace_root()
        self._arrange(self.root, self._top, inputs.listings[inputs.root], inputs, gaps, check)
        if gaps:
            _Filler(self._cache, self._spares, blobs, check).fill(gaps)
            self._distrust_recent(gaps)
            wait_for_spawns()
        _date_folders_and_links(self.root, inputs)
        self.inputs = inputs

    def sweep(self) -> None:
        """Removes what the action added, also beside the root, where one with no sandbox can write."""
        for name in os.listdir(self.home):
            if (path := self.home + b"/" + name) != self.root:
                _remove(path)
        if _traits(self.root) != self._clean_traits:
            self._replace_root()
        self._swept_at = self._now()
        pending = [(self.root, self._top)]
        while pending:
            path, folder = pending.pop()
            self._drop_strangers(path, folder)
            pending += [(path + b"/" + name, child) for name, child in folder.folders.items()]

    def close(self) -> None:
        """Before it is removed."""
        self._watches.close()

    def _replace_root(self) -> None:
        _remove(self.root)
        os.mkdir(self.root, 0o755)
        self._top = _Folder()

    def _drop_strangers(self, path: bytes, folder: _Folder) -> None:
        """Afterwards the folder holds only names that we put there, and its subfolders are as we made them."""
        if (stamp := _stamp_at(path)) is None or stamp != folder.stamp:
            self._watches.doubt(folder)
            for name in set(os.listdir(path)).difference(folder.files, folder.links, folder.folders):
                _remove(path + b"/" + name)
            folder.stamp = stamp if stamp and stamp[0] < self._swept_at else None
        for name, child in list(folder.folders.items()):
            below = path + b"/" + name
            if not (child.stamp and child.stamp == _stamp_at(below)) and _traits(below) != self._clean_traits:
                _remove(below)
                del folder.folders[name]

    def _prune(self, path: bytes, folder: _Folder, listing: Listing) -> None:
        """Leaves only what is intact and in `listing`."""
        self._drop_strangers(path, folder)
        prefix, stamps, wanted = path + b"/", folder.stamps, listing.files
        found = self._look_over(path, folder, wanted)
        for name, file in list(folder.files.items()) if found != stamps or wanted != folder.files else ():
            intact = name in stamps and found[name] == stamps[name]
            if not intact or wanted.get(name) != file:
                if not (intact and self._spares.keep(file, prefix + name)):
                    _remove(prefix + name)
                del folder.files[name]
                stamps.pop(name, None)
        for name, target in list(folder.links.items()):
            if listing.links.get(name) != target or _target_of(prefix + name) != target:
                _remove(prefix + name)
                del folder.links[name]
        for name in folder.folders.keys() - listing.folders.keys():
            self._prune(prefix + name, folder.folders.pop(name), _NOTHING)
            os.rmdir(prefix + name)

    def _look_over(self, path: bytes, folder: _Folder, wanted: dict[bytes, File]) -> Mapping[bytes, Stamp | None]:
        """The stamps that the folder's files have now."""
        if folder.stamp and self._is_large and wanted == folder.files:
            if self._watches.is_quiet(folder):
                return folder.stamps
            # First, so that no change can fall between the look and the watch.
            self._watches.watch(folder, [path + b"/" + name for name in folder.files])
        found = _stamps_in(path, folder.files)
        if found != folder.stamps or wanted != folder.files:
            self._watches.doubt(folder)
        return found

    def _arrange(
        self,
        path: bytes,
        folder: _Folder | None,
        listing: Listing,
        inputs: Inputs,
        gaps: list[_Gap],
        check: Callable[[], None],
    ) -> _Folder:
        """Does all but make the files."""
        check()
        if folder is None:
            os.mkdir(path, 0o755)
            folder = _Folder()
        else:
            self._prune(path, folder, listing)
        prefix = path + b"/"
        if len(folder.files) < len(listing.files):
            gaps += [_Gap(folder, n, prefix + n, file) for n, file in listing.files.items() if n not in folder.files]
        for name, target in listing.links.items():
            if name not in folder.links:
                os.symlink(target, prefix + name)
                folder.links[name] = target
        for name, digest in listing.folders.items():
            child = folder.folders.get(name)
            folder.folders[name] = self._arrange(prefix + name, child, inputs.listings[digest], inputs, gaps, check)
        return folder

    def _now(self) -> int:
        """By the file system's own clock."""
        os.utime(self.home)
        return os.lstat(self.home).st_ctime_ns

    def _distrust_recent(self, gaps: list[_Gap]) -> None:
        """A change within the clock tick of a file's last one would not show in its stamp.

        Waiting for the next tick is worth it only for files that cost more to copy again, or keep a folder unwatched.
        """
        give_up_at = time.monotonic() + _CLOCK_WAIT_SECONDS_MAX
        while True:
            now = self._now()
            gaps = [gap for gap in gaps if gap.folder.stamps[gap.name][0] >= now]
            is_cheap = not self._is_large and sum(gap.file.digest.size for gap in gaps) < MIB
            if not gaps or is_cheap or time.monotonic() > give_up_at:
                break
            time.sleep(0.001)
        for gap in gaps:
            del gap.folder.stamps[gap.name]


def _date_folders_and_links(root: bytes, inputs: Inputs) -> None:
    """Last, since adding a name moves a folder's mtime. One that is right is left alone, and so keeps its stamp."""
    pending = [(root, inputs.listings[inputs.root])]
    while pending:
        path, listing = pending.pop()
        for name, mtime_ns in listing.mtimes_ns.items():
            if os.lstat(entry := path + b"/" + name).st_mtime_ns != mtime_ns:
                os.utime(entry, ns=(mtime_ns, mtime_ns), follow_symlinks=False)
        pending += [(path + b"/" + name, inputs.listings[digest]) for name, digest in listing.folders.items()]


def _remove(path: bytes) -> None:
    if not disk.remove(path):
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


class _Filler:
    """Makes files from the nearest source: a spare copy, the cache, then the server."""

    def __init__(self, cache: Cache, spares: Spares, blobs: Blobs, check: Callable[[], None]) -> None:
        self._cache = cache
        self._spares = spares
        self._blobs = blobs
        self._check = check
        self._gaps: dict[Digest, list[_Gap]] = {}
        self._missing: list[Digest] = []

    def fill(self, gaps: Iterable[_Gap]) -> None:
        for gap in gaps:
            if self._spares.take(gap.file, gap.path):
                _record(gap, os.lstat(gap.path))
            else:
                self._gaps.setdefault(gap.file.digest, []).append(gap)
        absent = [digest for digest in self._gaps if not self._from_cache(digest)]
        with self._cache.downloading(absent) as elsewhere:
            self._download([digest for digest in absent if digest not in elsewhere])
        for done in set(elsewhere.values()):
            while not done.wait(0.1):
                self._check()
        self._download([digest for digest in elsewhere if not self._from_cache(digest)])
        if self._missing:
            raise MissingBlobs(self._missing)

    def _from_cache(self, digest: Digest) -> bool:
        self._check()
        if digest.is_empty:
            _copy_to(self._gaps[digest], -1)
            return True
        if (source := self._cache.open(digest)) is None:
            return False
        try:
            _copy_to(self._gaps[digest], source)
        finally:
            os.close(source)
        return True

    def _download(self, digests: list[Digest]) -> None:
        for group in _groups(digests):
            self._check()
            try:
                if group[0].size > CHUNK_BYTES:
                    self._save(group[0], self._blobs.stream(group[0]))
                else:
                    for digest, data in self._blobs.read_many(group).items():
                        self._save(digest, [data])
            except MissingBlobs as error:
                self._missing += error.digests

    def _save(self, digest: Digest, chunks: Iterable[bytes]) -> None:
        first, *others = self._gaps[digest]
        descriptor = _create(first)
        try:
            for chunk in chunks:
                self._check()
                disk.write_all(descriptor, chunk)
            _finish(first, descriptor)
            self._cache.add(digest, descriptor)
            _copy_to(others, descriptor)
        finally:
            os.close(descriptor)


def _groups(digests: list[Digest]) -> Iterator[list[Digest]]:
    """Small blobs by as many as may be in memory at once; large ones alone."""
    group: list[Digest] = []
    size = 0
    for digest in digests:
        if digest.size > CHUNK_BYTES:
            yield [digest]
            continue
        group.append(digest)
        if (size := size + digest.size + 512) > DOWNLOAD_BYTES_MAX:
            yield group
            group, size = [], 0
    if group:
        yield group


def _create(gap: _Gap) -> int:
    return os.open(gap.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, gap.file.mode)


def _copy_to(gaps: list[_Gap], source: int) -> None:
    for gap in gaps:
        descriptor = _create(gap)
        try:
            disk.copy(source, descriptor, gap.file.digest.size)
            _finish(gap, descriptor)
        finally:
            os.close(descriptor)


def _finish(gap: _Gap, descriptor: int) -> None:
    file = gap.file
    if file.mode & 0o022:
        os.fchmod(descriptor, file.mode)
    os.utime(descriptor, ns=(file.mtime_ns, file.mtime_ns))
    _record(gap, os.fstat(descriptor))


def _record(gap: _Gap, status: os.stat_result) -> None:
    gap.folder.files[gap.name] = gap.file
    gap.folder.stamps[gap.name] = stamp_of(status)
