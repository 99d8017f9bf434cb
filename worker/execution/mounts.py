"""Plans the read-only mounts of a sandbox, and makes room among them for the bot's own files and folders.

bubblewrap cannot make a mount point in a read-only folder. Where one is needed, the folder is split: it is replaced by
an empty folder, and each of its entries is mounted into that separately.
"""

import contextlib
import os
from collections.abc import Container, Mapping

from ..system.tree_paths import LINKS_FOLLOWED_MAX, shown

# Each entry of a split folder costs one mount and three of bubblewrap's arguments.
SPLIT_ENTRIES_MAX = 1000
# The sandbox has its own versions of these folders, which are not among the read-only mounts.
KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")


class NoRoom(Exception):
    """The message says what is in the way."""


def is_within(path: bytes, folder: bytes) -> bool:
    return (path + b"/").startswith(folder + b"/")


class Mounts:
    """The mounts and symlinks for one action. Every key is a path as the action sees it.

    A split folder lacks the entries whose paths on the host are `hidden`.
    """

    def __init__(self, sources: Mapping[bytes, bytes], links: Mapping[bytes, bytes], hidden: Container[bytes]) -> None:
        self._hidden = hidden
        self._split_folders: set[bytes] = set()
        self._sources = dict(sources)
        self._links = dict(links)

    def options(self) -> list[bytes]:
        links = [word for path, target in self._links.items() for word in (b"--symlink", target, path)]
        # A folder sorts before all that is mounted within it.
        paths = sorted(self._sources)
        return links + [word for path in paths for word in (b"--ro-bind-try", self._sources[path], path)]

    def shows_whole(self, folder: bytes) -> bool:
        """Says whether the folder has neither been split, nor has anything mounted within it."""
        return folder not in self._split_folders and not any(path.startswith(folder + b"/") for path in self._sources)

    def show_file(self, source: bytes, path: bytes) -> None:
        """Mounts the host's file `source` at `path`, in place of whatever was there."""
        if (place := self._place_for_file(path)) is None:
            self.make_room(place := path)
        self._sources[place] = source

    def make_room(self, path: bytes) -> None:
        """Removes whatever is at `path`, and splits the folders above it so that it can be a mount point."""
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
        self._split_folders.add(folder)
        for entry in entries:
            if (path := folder + b"/" + entry.name) not in self._sources and entry.path not in self._hidden:
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_symlink():
                        self._links[path] = os.readlink(entry.path)
                    else:
                        self._sources[path] = entry.path

    def _place_for_file(self, path: bytes) -> bytes | None:
        """Returns where `path` leads, if a file can be mounted there without the cost of splitting a folder."""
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
