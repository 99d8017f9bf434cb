"""Turns a command's inputs, which are local or stored folders, into one tree."""

from collections.abc import Sequence
from pathlib import Path

from ..common.errors import BadRequest
from ..common.text import clip
from ..storage.digests import EMPTY, SHA256, Digest, Function
from ..storage.merging import Merge, Piece
from ..storage.trees import parse_directory
from .blobs import Blobs, Source
from .connection import Connection
from .files import LISTING_BYTES_MAX, scan_directory


class InputTrees:
    """Scans and merges each folder once, however many commands share it. It adds the blobs to `sources`."""

    def __init__(self, connection: Connection, sources: dict[Function, dict[Digest, Source]]) -> None:
        self._connection, self._sources = connection, sources
        self._scanned: dict[tuple[Path, Function], Digest] = {}
        self._merged: dict[tuple[Digest, ...], Digest] = {}

    def root(self, inputs: Path | str | Digest | Sequence[Path | str | Digest] | None) -> Digest:
        """Raises `BadRequest` if two of the folders have different things at one path."""
        # A digest is a tuple too.
        folders = list(inputs) if isinstance(inputs, Sequence) and not isinstance(inputs, str | Digest) else [inputs]
        function, *others = {folder.function for folder in folders if isinstance(folder, Digest)} or {SHA256}
        if others:
            raise BadRequest("stored folders can be merged only if they use the same digest function")
        owners = {self._root_of(one, function): f"the input '{clip(str(one))}'" for one in folders if one is not None}
        if len(roots := tuple(owners)) < 2:
            return roots[0] if roots else EMPTY[function]
        if roots not in self._merged:
            self._merged[roots] = self._merge([Piece.folder("", *owned) for owned in owners.items()], function)
        return self._merged[roots]

    def _root_of(self, folder: Path | str | Digest, function: Function) -> Digest:
        if isinstance(folder, Digest):
            return folder
        if (key := (Path(folder), function)) not in self._scanned:
            self._scanned[key], sources = scan_directory(*key)
            self._sources.setdefault(function, {}).update(sources)
        return self._scanned[key]

    def _merge(self, pieces: Sequence[Piece], function: Function) -> Digest:
        merge = Merge(function)
        steps = merge.directory(pieces)
        try:
            wanted = next(steps)
            while True:
                wanted = steps.send([parse_directory(self._read(wanted), "")] if wanted else ())
        except StopIteration as end:
            root: Digest = end.value
        self._sources.setdefault(function, {}).update(merge.made)
        return root

    def _read(self, directory: Digest) -> bytes:
        if isinstance(source := self._sources.get(directory.function, {}).get(directory), bytes):
            return source
        if directory.size > LISTING_BYTES_MAX:
            raise BadRequest(f"blob {directory} is too large to be a folder's listing: is it a file?")
        return Blobs(self._connection, function=directory.function).read(directory)
