"""The record of what the bot has put into a folder, against which the folder is checked before it is used again."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...storage.digests import Digest
from ..system.files import Stamp
from .directories import InputFile


@dataclass(slots=True, eq=False)
class StagedFolder:
    """The record holds no path, so it stays true when the folder is moved. A file that has no stamp is never reused."""

    # This is the Directory that the folder was last made into. It is only a hint as to where the folder is of use,
    # because files and subfolders may have been taken out since.
    digest: Digest | None = None
    files: dict[bytes, InputFile] = field(default_factory=dict)
    stamps: dict[bytes, Stamp] = field(default_factory=dict)
    links: dict[bytes, bytes] = field(default_factory=dict)
    folders: dict[bytes, "StagedFolder"] = field(default_factory=dict)
    # This is the folder's own stamp from when it last held only the names above. Adding or removing a name changes it.
    stamp: Stamp | None = None
    inode: int | None = None

    def walk(self) -> Iterator["StagedFolder"]:
        """Yields this folder and all below it."""
        pending = [self]
        while pending:
            yield (folder := pending.pop())
            pending += folder.folders.values()
