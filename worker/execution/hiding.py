"""Hides the bot's private files from a sandbox that shows the folders in which they lie.

A mount over a file is not enough. The kernel drops it when another file is renamed into that place, which is how a
secret is rotated. So a private file's folder is *frozen*: the sandbox sees only the other entries that it has now.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .mounts import Mounts, is_within

# Each entry of a frozen folder costs a mount. A folder that has more is not frozen.
FROZEN_ENTRIES_MAX = 32


class HiddenPaths:
    """`sources` maps each path in the sandbox to the path on the host that is mounted there."""

    def __init__(self, sources: Mapping[bytes, bytes], private: Sequence[Path], *, shows_etc: bool) -> None:
        self._sources = sources
        self._private = [os.fsencode(os.path.abspath(path)) for path in private]
        self._root_only = list(_readable_only_by_root(b"/etc", 2)) if shows_etc and not os.geteuid() else []
        self._places_of = functools.lru_cache(maxsize=1024)(self._find_places_of)

    def on_host(self) -> set[bytes]:
        """The links are followed again for each action, because a rotated secret may be a link to a new place."""
        return {*map(os.path.realpath, self._private), *self._root_only}

    def options(self, hidden: set[bytes], mounts: Mounts) -> list[bytes]:
        """Returns bubblewrap's options, which go after those of `mounts`. `hidden` is what `on_host` has returned."""
        options, frozen = list[bytes](), list[bytes]()
        folders = {folder for path in self._private if not os.path.isdir(path) for folder in _folders_that_name(path)}
        for folder in sorted(folders):
            for seen in self._places_of(folder):
                if not mounts.shows_whole(seen) or any(is_within(folder, path) for path in hidden):
                    continue
                with contextlib.suppress(OSError):
                    if len(entries := list(os.scandir(folder))) <= FROZEN_ENTRIES_MAX:
                        options += _freezing(seen, [entry for entry in entries if entry.path not in hidden])
                        frozen.append(seen)
        for path in sorted(hidden, reverse=True):
            for seen in self._places_of(path):
                with contextlib.suppress(OSError):
                    is_folder = stat.S_ISDIR(os.stat(path).st_mode)
                    options += [b"--tmpfs", seen] if is_folder else [b"--ro-bind", b"/dev/null", seen]
        return options + [word for seen in frozen for word in (b"--remount-ro", seen)]

    def _find_places_of(self, path: bytes) -> list[bytes]:
        """Lists the places in the sandbox where a path of the host would be visible."""
        return [seen + path[len(real) :] for seen, real in self._sources.items() if is_within(path, real)]


def _folders_that_name(path: bytes) -> Iterator[bytes]:
    """Yields the file's own folder, and that of each symlink in its path. A rotation may change a name in any."""
    yield os.path.dirname(os.path.realpath(path))
    while (parent := os.path.dirname(path)) != path:
        if os.path.islink(path):
            yield os.path.realpath(parent)
        path = parent


def _freezing(seen: bytes, entries: list[os.DirEntry[bytes]]) -> list[bytes]:
    options = [b"--tmpfs", seen]
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            source = (b"--symlink", os.readlink(entry.path)) if entry.is_symlink() else (b"--ro-bind-try", entry.path)
            options += [*source, seen + b"/" + entry.name]
    return options


def _readable_only_by_root(folder: bytes, depth: int) -> Iterator[bytes]:
    """Yields what a root bot's actions could read only because they are root, such as /etc/shadow."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            status = entry.stat(follow_symlinks=False)
            if not status.st_mode & 0o004 and status.st_size:
                yield entry.path
            elif depth > 1 and entry.is_dir(follow_symlinks=False):
                yield from _readable_only_by_root(entry.path, depth - 1)
