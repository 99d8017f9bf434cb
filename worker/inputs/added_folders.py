"""Adds the folders that a command's outputs go into to its input tree.

They are then staged like any input, so those that the next action also needs are not removed and made again. On ext4,
that is dearer than all the rest of staging a small action.
"""

import unicodedata
from collections.abc import Iterable
from itertools import chain

from ...common.limits import TREE_DEPTH_MAX
from ...storage.digests import Digest
from ..system.files import footprint
from ..system.tree_paths import PathParts
from .directories import InputTree, ParsedDirectory

_Names = dict[bytes, "_Names"]


def with_folders(inputs: InputTree, paths: Iterable[PathParts]) -> InputTree:
    """A new folder has its parent's mtime.

    A path is left out if it is too deep, meets a file or a symlink, or needs a name that a disk may take for another.
    """
    known, added = dict(inputs.directories), 0

    def grown(digest: Digest | None, directory: ParsedDirectory, wanted: _Names) -> Digest:
        nonlocal added
        changed, mtime_ns = {}, directory.mtimes_ns[b"."]
        names = directory.files, directory.links, directory.folders
        taken = set() if wanted.keys() <= directory.folders.keys() else set(map(_folded, chain(*names)))
        for name, below in wanted.items():
            if child := directory.folders.get(name):
                if (new_child := grown(child, known[child], below)) != child:
                    changed[name] = new_child
            elif (folded := _folded(name)) not in taken:
                taken.add(folded)
                empty = ParsedDirectory({}, {}, {}, {b".": mtime_ns}, footprint(1), frozenset())
                changed[name], added = grown(None, empty, below), added + 1
        if digest and not changed:
            return digest
        # This only has to name the content. No blob has such a digest.
        digest = Digest.of(repr((digest, mtime_ns, sorted(changed.items()))).encode())
        known[digest] = directory._replace(folders=directory.folders | changed)
        return digest

    root = grown(inputs.root, known[inputs.root], _as_tree(paths))
    if not added:
        return inputs
    return InputTree(root, _reachable(root, known), inputs.entries + added, inputs.disk_bytes + added * footprint(1))


def _folded(name: bytes) -> bytes:
    """macOS's disks tell names apart neither by their case nor by how their accents are encoded."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFD", name.decode().casefold()).encode()


def _as_tree(paths: Iterable[PathParts]) -> _Names:
    top: _Names = {}
    for parts in paths:
        if len(parts) <= TREE_DEPTH_MAX:
            names = top
            for name in parts:
                names = names.setdefault(name, {})
    return top


def _reachable(root: Digest, known: dict[Digest, ParsedDirectory]) -> dict[Digest, ParsedDirectory]:
    found, pending = {}, [root]
    while pending:
        if (digest := pending.pop()) not in found:
            found[digest] = known[digest]
            pending += known[digest].folders.values()
    return found
