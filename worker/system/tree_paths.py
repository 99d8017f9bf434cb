"""Turns the paths that an action names into paths in its input tree, and never lets one lead out of the tree."""

import os
import stat
from typing import NamedTuple

from ...common.errors import BadRequest
from ...common.text import clip

LINKS_FOLLOWED_MAX = 40

PathParts = tuple[bytes, ...]


class SymlinkEscape(Exception):
    """A symlink leads out of the tree, or is part of a loop."""


def normalize(base: PathParts, path: str, what: str) -> PathParts:
    """Takes `path` as relative to the folder `base`, and returns its parts below the input root."""
    if path.startswith("/") or "\0" in path:
        raise BadRequest(f"{what} '{clip(path)}' has to be a relative path, with no NUL")
    parts = list(base)
    for part in path.encode().split(b"/"):
        if part == b"..":
            if not parts:
                raise BadRequest(f"{what} '{clip(path)}' lies outside the input root")
            parts.pop()
        elif part not in (b"", b"."):
            parts.append(part)
    return tuple(parts)


def shown(path: bytes) -> str:
    """Returns the path as short, valid text for a message."""
    return clip(path.decode(errors="backslashreplace"), 200)


class TreeView(NamedTuple):
    """An input tree on the host (`root`), and the path where the action sees it (`seen_as`, empty for `/`)."""

    root: bytes
    seen_as: bytes

    def resolve(self, parts: PathParts) -> bytes:
        """Follows symlinks as the action would. The resulting host path has no symlinks, and may not exist."""
        done: list[bytes] = []
        pending, followed = list(reversed(parts)), 0
        while pending:
            part = pending.pop()
            if part == b"..":
                if not done and self.seen_as:
                    raise SymlinkEscape
                del done[-1:]
            elif part not in (b"", b"."):
                path = b"/".join([self.root, *done, part])
                if not _is_link(path):
                    done.append(part)
                    continue
                target, followed = os.readlink(path), followed + 1
                if followed > LINKS_FOLLOWED_MAX:
                    raise SymlinkEscape
                if target.startswith(b"/"):
                    if not (target + b"/").startswith(self.seen_as + b"/"):
                        raise SymlinkEscape
                    target, done = target[len(self.seen_as) :], []
                pending += reversed(target.split(b"/"))
        return b"/".join([self.root, *done])

    def parts_of(self, path: bytes) -> PathParts:
        return tuple(path[len(self.root) :].split(b"/")[1:])

    def inside(self, path: bytes) -> bytes:
        """Returns the path under which the action sees a host path in the tree."""
        return self.seen_as + path[len(self.root) :] or b"/"


def _is_link(path: bytes) -> bool:
    try:
        try:
            return stat.S_ISLNK(os.lstat(path).st_mode)
        except PermissionError:
            # The action has removed the permissions from its own folder.
            os.chmod(os.path.dirname(path), 0o755)
            return stat.S_ISLNK(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False
