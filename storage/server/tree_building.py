"""Makes new trees out of stored ones, a step at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence

from google.protobuf.message import DecodeError

from ...common.errors import BadRequest
from ...common.limits import MIB
from ...protos import remote_execution_pb2 as re_pb
from ...protos.field_encoding import read_field
from ..batches import batches_by_size
from ..digests import EMPTY, Digest, Function, MissingBlobs
from ..merging import ENTRIES_PER_YIELD, Merge, Piece, split_path
from .messages import TREE_BYTES_MAX, MessageReader
from .pace import DIRECTORY_ENTRIES, STEP_ENTRIES, Pace
from .tree_parsing import TREE_DIRECTORY_TAGS, directory_parts

# Merging an entry takes about as long as pinning this many.
_ENTRY_COST = 4


class TreeBuilder:
    def __init__(
        self, messages: MessageReader, write: Callable[[Mapping[Digest, bytes]], Awaitable[None]], turns: asyncio.Lock
    ) -> None:
        self._messages, self._write, self._turns = messages, write, turns

    async def merge(self, pieces: Sequence[Piece], function: Function) -> Digest:
        """Stores the tree that holds all of the pieces, and returns its root. Raises `BadRequest` if two clash."""
        merge, pace = Merge(function), Pace(self._turns)
        steps = merge.directory(pieces)
        try:
            wanted = next(steps)
            while True:
                if pace.is_due(DIRECTORY_ENTRIES if wanted else _ENTRY_COST * ENTRIES_PER_YIELD):
                    await pace.pause()
                wanted = steps.send(directory_parts(await self._read(wanted, "Directory")) if wanted else ())
        except StopIteration as end:
            root: Digest = end.value
        await self._store(merge.made)
        return root

    async def outputs(self, result: re_pb.ActionResult, function: Function, owner: str) -> Digest:
        """Stores the tree that has each output of the result at its path, and returns its root."""
        pieces, pace = list[Piece](), Pace(self._turns)
        for file in result.output_files:
            node = re_pb.FileNode(digest=file.digest, is_executable=file.is_executable)
            pieces.append(Piece(split_path(file.path), node, owner))
            if pace.is_due(_ENTRY_COST):
                await pace.pause()
        for link in result.output_symlinks or [*result.output_file_symlinks, *result.output_directory_symlinks]:
            pieces.append(Piece(split_path(link.path), re_pb.SymlinkNode(target=link.target), owner))
            if pace.is_due(_ENTRY_COST):
                await pace.pause()
        for folder in result.output_directories:
            if folder.HasField("root_directory_digest"):
                root = Digest.from_proto(folder.root_directory_digest, function)
            else:
                root = await self._unpack(Digest.from_proto(folder.tree_digest, function), pace)
            pieces.append(Piece.folder(folder.path, root, owner))
            if pace.is_due(_ENTRY_COST):
                await pace.pause()
        return await self.merge(pieces, function)

    async def _unpack(self, digest: Digest, pace: Pace) -> Digest:
        """Stores each directory of a Tree as a blob of its own, and returns the root's digest."""
        tree, at = await self._read(digest, "Tree"), 0
        root, directories = EMPTY[digest.function], {}
        try:
            while at < len(tree):
                tag, start, at = read_field(tree, at)
                if tag in TREE_DIRECTORY_TAGS:
                    data = tree[start:at]
                    directories[one := Digest.of(data, digest.function)] = data
                    root = one if tag == TREE_DIRECTORY_TAGS[0] else root
                if pace.is_due(DIRECTORY_ENTRIES):
                    await pace.pause()
        except DecodeError:
            raise BadRequest(f"blob {digest} is not a Tree message") from None
        await self._store(directories)
        return root

    async def _read(self, digest: Digest, kind: str) -> bytes:
        if (data := (await self._messages.read_intact([digest], kind, TREE_BYTES_MAX)).get(digest)) is None:
            raise MissingBlobs([digest])
        return data

    async def _store(self, blobs: Mapping[Digest, bytes]) -> None:
        for batch in batches_by_size(blobs, MIB, length_max=STEP_ENTRIES // 4):
            await self._write({digest: blobs[digest] for digest in batch})
