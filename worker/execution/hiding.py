"""Hides the bot's private files from a sandbox that shows the folders in which they lie.

A mount over a file is not enough. The kernel drops it when another file is renamed into that place, which is how a
secret is rotated. So a private file's folder is *frozen*: the sandbox sees only the other entries that it has now.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from ..system.tree_paths import LINKS_FOLLOWED_MAX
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
        for folder in sorted(folder for folder in folders if not _is_hidden(folder, hidden)):
            for seen in self._places_of(folder):
                if mounts.shows_whole(seen) and (freezing := _freezing(folder, seen, hidden)):
                    options += freezing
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
    """Yields the file's own folder, and that of each symlink on the way to it. A rotation may change a name in any."""
    yield os.path.dirname(os.path.realpath(path))
    paths = [path]
    for rest in islice(paths, 1 + LINKS_FOLLOWED_MAX):
        while (parent := os.path.dirname(rest)) != rest:
            with contextlib.suppress(OSError):  # It is not a symlink.
                target = os.readlink(rest)
                yield (folder := os.path.realpath(parent))
                paths.append(os.path.join(folder, target))
            rest = parent


def _is_hidden(path: bytes, hidden: set[bytes]) -> bool:
    return any(is_within(path, other) for other in hidden)


def _entry_option(path: bytes, hidden: set[bytes]) -> tuple[bytes, bytes]:
    """A symlink to a file further in becomes that file, because Kubernetes deletes the folder that it leads through."""
    if os.path.islink(path):
        target = os.path.realpath(path)
        if _is_hidden(target, hidden) or not (is_within(target, os.path.dirname(path)) and os.path.isfile(target)):
            return b"--symlink", os.readlink(path)
        path = target
    return b"--ro-bind-try", path


def _freezing(folder: bytes, seen: bytes, hidden: set[bytes]) -> list[bytes]:
    """Returns no options for a folder that cannot be listed, or has too many entries."""
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, FROZEN_ENTRIES_MAX + 1))
    except OSError:
        return []
    if len(entries) > FROZEN_ENTRIES_MAX:
        return []
    options = [b"--tmpfs", seen]
    for entry in entries:
        with contextlib.suppress(OSError):  # It has gone.
            if entry.path not in hidden:
                options += [*_entry_option(entry.path, hidden), seen + b"/" + entry.name]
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
