"""The read-only part of a sandbox's file system, and how to put something of our own within it.

bubblewrap cannot make a mount point in a read-only folder. Where one is needed, the folder is replaced by an empty
one, into which each of its entries is mounted singly.
"""

import contextlib
import os
from collections.abc import Mapping

from ..system.tree_paths import LINKS_FOLLOWED_MAX, shown

# Each costs a mount, and three of bubblewrap's arguments.
SPLIT_ENTRIES_MAX = 1000
# The sandbox's own, which are no part of the read-only file system.
KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")


class NoRoom(Exception):
    """The message says what is in the way."""


def is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder + b"/")


class Mounts:
    """One action's. Every key is a path as the action sees it."""

    def __init__(self, sources: Mapping[bytes, bytes], links: Mapping[bytes, bytes]) -> None:
        self._sources = dict(sources)
        self._links = dict(links)

    def options(self) -> list[bytes]:
        links = [word for path, target in self._links.items() for word in (b"--symlink", target, path)]
        # A folder sorts before all that is mounted within it.
        paths = sorted(self._sources)
        return links + [word for path in paths for word in (b"--ro-bind-try", self._sources[path], path)]

    def show_file(self, source: bytes, path: bytes) -> None:
        """Has the action find the host's file `source` at `path`, whatever was there."""
        if (place := self._place_for_file(path)) is None:
            self.make_room(place := path)
        self._sources[place] = source

    def make_room(self, path: bytes) -> None:
        """Afterwards nothing is at `path`, and bubblewrap can make a mount point there."""
        names = path.split(b"/")
        for folder in (b"/".join(names[:length]) for length in range(2, len(names))):
            if folder in self._links:
                raise NoRoom(f"{shown(folder)} is a symlink")
            if folder in self._sources:
                self._split(folder)
        self._sources = {seen: source for seen, source in self._sources.items() if not is_within(seen, path)}
        self._links = {seen: target for seen, target in self._links.items() if not is_within(seen, path)}

    def _split(self, folder: bytes) -> None:
        try:
            entries = list(os.scandir(self._sources[folder]))
        except OSError as error:
            raise NoRoom(f"{shown(folder)}: {error.strerror}") from None
        if len(entries) > SPLIT_ENTRIES_MAX:
            raise NoRoom(f"{shown(folder)} is read-only, and has more than {SPLIT_ENTRIES_MAX:,} entries")
        del self._sources[folder]
        for entry in entries:
            if (path := folder + b"/" + entry.name) not in self._sources:
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_symlink():
                        self._links[path] = os.readlink(entry.path)
                    else:
                        self._sources[path] = entry.path

    def _place_for_file(self, path: bytes) -> bytes | None:
        """Where `path` leads, if a file can be mounted there with no folder split, which takes far longer."""
        for _ in range(LINKS_FOLLOWED_MAX):
            if any(is_within(path, folder) for folder in (*self._links, *KERNEL_FOLDERS, b"/tmp")):
                return None
            if not (above := max((seen for seen in self._sources if is_within(path, seen)), default=None)):
                return path
            folder = os.path.dirname(source := self._sources[above] + path[len(above) :])
            if os.path.realpath(folder) != folder:
                return None
            if not os.path.islink(source):
                return path if os.path.isfile(source) else None
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(source)))
        return None
