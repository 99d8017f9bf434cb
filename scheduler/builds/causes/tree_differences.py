"""Finds the files and links that differ between two input trees. It reads no directory that they share."""

import asyncio
from typing import NamedTuple

from ....common.errors import BadRequest
from ....common.limits import TREE_DEPTH_MAX
from ....storage.digests import EMPTY, Digest
from ....storage.server import Storage, directory_parts

DIRECTORIES_MAX = 2000
EXECUTABLE = " (executable)"


class _Listing(NamedTuple):
    leaves: dict[str, str]  # A file's digest, or where a link points.
    folders: dict[str, Digest]


class TreeComparison:
    def __init__(self, storage: Storage, changes_max: int) -> None:
        self._storage, self._changes_max, self._directories = storage, changes_max, 0
        self.changes: list[tuple[str, str | None, str | None]] = []  # The path, and what was and is there.
        self.is_partial = False

    async def compare(self, old: Digest, new: Digest, path: str = "") -> None:
        if old == new or len(self.changes) >= self._changes_max:
            return
        self._directories += 1
        is_too_much = self._directories > DIRECTORIES_MAX or path.count("/") > TREE_DEPTH_MAX
        if is_too_much or not (before := await self._list(old)) or not (after := await self._list(new)):
            self.is_partial = True
            return
        changed = {name for name, _ in before.leaves.items() ^ after.leaves.items()}
        for name in sorted(changed)[: self._changes_max - len(self.changes)]:
            self.changes.append((path + name, before.leaves.get(name), after.leaves.get(name)))
        changed, empty = {name for name, _ in before.folders.items() ^ after.folders.items()}, EMPTY[new.function]
        # Sources come before what was made from them.
        for name in sorted(changed, key=lambda name: (name == "bazel-out", name)):
            sides = before.folders.get(name), after.folders.get(name)
            if None in sides and empty in sides and len(self.changes) < self._changes_max:
                self.changes.append((f"{path}{name}/", sides[0] and "", sides[1] and ""))
            await self.compare(sides[0] or empty, sides[1] or empty, f"{path}{name}/")

    async def _list(self, digest: Digest) -> _Listing | None:
        try:
            found = await self._storage.parse_messages([digest], lambda _, data: data, "Directory")
        except BadRequest:
            return None
        if digest not in found:
            return None
        listing, function = _Listing({}, {}), digest.function
        for part in directory_parts(found[digest]):
            for file in part.files:
                shown = str(Digest(file.digest.hash, file.digest.size_bytes, function))
                listing.leaves[file.name] = shown + EXECUTABLE if file.is_executable else shown
            listing.leaves.update((link.name, f"-> {link.target}") for link in part.symlinks)
            listing.folders.update((one.name, Digest.from_proto(one.digest, function)) for one in part.directories)
            await asyncio.sleep(0)
        return listing
