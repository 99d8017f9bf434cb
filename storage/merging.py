"""Merges folders, files and links into one tree. Only the directories that several of them share are read.

The merge does no IO, so that the client and the server can both drive it. It is a generator, which yields the digest
of each directory that it has to read, and is sent that directory in one or more parts. In between, it yields None
after each stretch of work.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

from ..common.errors import BadRequest
from ..common.limits import TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ..common.text import clip
from ..protos import remote_execution_pb2 as re_pb
from .digests import Digest, Function
from .trees import tree_too_deep, tree_too_large

ENTRIES_PER_YIELD = 200

Merging = Generator[Digest | None, Iterable[re_pb.Directory], Digest]


class Piece(NamedTuple):
    """Something to put at a path. The node's own name does not count."""

    path: tuple[str, ...]
    node: re_pb.FileNode | re_pb.DirectoryNode | re_pb.SymlinkNode
    owner: str  # Where it comes from, for the message about a clash.

    @classmethod
    def folder(cls, path: str, root: Digest, owner: str) -> "Piece":
        return cls(split_path(path), re_pb.DirectoryNode(digest=root.to_proto()), owner)


def split_path(path: str) -> tuple[str, ...]:
    names = tuple(name for name in path.split("/") if name not in ("", "."))
    if path.startswith("/") or ".." in names or "\0" in path:
        raise BadRequest(f"'{clip(path)}' has to be a relative path within the job's folder")
    if len(names) > TREE_DEPTH_MAX:
        raise tree_too_deep()
    return names


class Merge:
    """`made` collects the Directory blobs that the merged tree adds."""

    def __init__(self, function: Function) -> None:
        self.made: dict[Digest, bytes] = {}
        self._function = function
        self._entries = 0

    def directory(self, pieces: Sequence[Piece], path: tuple[str, ...] = ()) -> Merging:
        """Returns the digest of the directory at `path`. The pieces' paths are relative to that."""
        if len(path) > TREE_DEPTH_MAX:
            raise tree_too_deep()
        by_name: dict[str, list[Piece]] = defaultdict(list)
        whole: dict[Digest, str] = {}
        for piece in pieces:
            if piece.path:
                by_name[piece.path[0]].append(piece._replace(path=piece.path[1:]))
            elif isinstance(piece.node, re_pb.DirectoryNode):
                whole.setdefault(Digest.from_proto(piece.node.digest, self._function), piece.owner)
            else:
                raise BadRequest(f"a file or link in {piece.owner} has no name")
            if self._count():
                yield None
        whole = {digest: owner for digest, owner in whole.items() if not digest.is_empty}
        if len(whole) == 1 and not by_name:
            return next(iter(whole))
        for digest, owner in whole.items():
            for part in (yield digest):
                for nodes in (part.files, part.directories, part.symlinks):
                    for node in nodes:
                        by_name[node.name].append(Piece((), node, owner))
                        if self._count():
                            yield None
        merged = re_pb.Directory()
        for number, name in enumerate(sorted(by_name), 1):
            yield from self._add(merged, by_name.pop(name), (*path, name))
            if number % ENTRIES_PER_YIELD == 0:
                yield None
        data = merged.SerializeToString()
        self.made[digest := Digest.of(data, self._function)] = data
        return digest

    def _add(
        self, merged: re_pb.Directory, pieces: Sequence[Piece], path: tuple[str, ...]
    ) -> Generator[Digest | None, Iterable[re_pb.Directory], None]:
        leaf = next((one for one in pieces if not one.path and not isinstance(one.node, re_pb.DirectoryNode)), None)
        if leaf is None:
            below = yield from self.directory(pieces, path)
            merged.directories.add(name=path[-1], digest=below.to_proto())
            return
        for other in pieces:
            if other is not leaf and (other.path or _contents(other) != _contents(leaf)):
                owners = " and ".join(sorted([leaf.owner, other.owner]))
                raise BadRequest(f"{owners} clash: they differ at '{clip('/'.join(path), 200)}'")
        added = merged.files.add() if isinstance(leaf.node, re_pb.FileNode) else merged.symlinks.add()
        added.CopyFrom(leaf.node)  # type: ignore[arg-type]
        added.name = path[-1]

    def _count(self) -> bool:
        """Counts one entry, and returns whether it is time to yield. Shared directories can stand for billions."""
        self._entries += 1
        if self._entries > TREE_ENTRIES_MAX:
            raise tree_too_large()
        return self._entries % ENTRIES_PER_YIELD == 0


def _contents(piece: Piece) -> object:
    if isinstance(piece.node, re_pb.FileNode):
        return piece.node.digest.hash, piece.node.is_executable
    return piece.node.target if isinstance(piece.node, re_pb.SymlinkNode) else None
