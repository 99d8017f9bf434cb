"""Builds the command that runs a script. The script may be local or stored, and needs no executable bit."""

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest
from ..common.limits import MESSAGE_BYTES_MAX
from ..common.text import checked_text, clip
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import Digest
from .blobs import Blobs, local_errors
from .command import Command
from .files import digest_file

_PYTHON_SUFFIXES = (".py", ".pyz", ".zip")
# A kernel runs a file that starts with one of these: a `#!` line, ELF, and Mach-O both thin and fat.
_EXECUTABLE_PREFIXES = (b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


def from_file(blobs: Blobs, path: Path, arguments: Sequence[str]) -> Command:
    digest = digest_file(path, blobs.function)
    blobs.upload({digest: path})
    with local_errors("read", path), path.open("rb") as file:
        start = file.read(4)
    return _command_for_file(blobs, checked_text(path.name, "the script's name"), digest, start, arguments)


def from_store(blobs: Blobs, digest: Digest, name: str, arguments: Sequence[str]) -> Command:
    """`name` names a stored file, or the script at the top of a stored folder.

    In a folder that has no such script, `arguments` are the whole command.
    """
    folder = _as_directory(blobs.read(digest)) if digest.size <= MESSAGE_BYTES_MAX else None
    if folder is None:
        if name in ("", ".", "..") or "/" in name:
            raise BadRequest(f"{digest} is a stored file, which needs a file's name to run under, not '{clip(name)}'")
        return _command_for_file(blobs, checked_text(name), digest, _start_of(blobs, digest), arguments)
    script = next((file for file in folder.files if file.name == name), None)
    if script is None and arguments:
        return Command(arguments, inputs=digest)
    if script is None:
        raise BadRequest(f"the stored folder has no file '{clip(name)}' at its top: name one, or give a command to run")
    script.is_executable = True
    start = _start_of(blobs, Digest.from_proto(script.digest, blobs.function))
    return Command([*_launcher(name, start), *arguments], inputs=_store(blobs, folder))


def _command_for_file(blobs: Blobs, name: str, digest: Digest, start: bytes, arguments: Sequence[str]) -> Command:
    folder = re_pb.Directory(files=[re_pb.FileNode(name=name, digest=digest.to_proto(), is_executable=True)])
    return Command([*_launcher(name, start), *arguments], inputs=_store(blobs, folder))


def _launcher(name: str, start: bytes) -> list[str]:
    if name.lower().endswith(_PYTHON_SUFFIXES):
        return ["python3", f"./{name}"]
    return [f"./{name}"] if start.startswith(_EXECUTABLE_PREFIXES) else ["sh", f"./{name}"]


def _start_of(blobs: Blobs, digest: Digest) -> bytes:
    return next(blobs.stream(digest), b"")[:4]


def _store(blobs: Blobs, folder: re_pb.Directory) -> Digest:
    data = folder.SerializeToString(deterministic=True)
    digest = Digest.of(data, blobs.function)
    blobs.upload({digest: data})
    return digest


def _as_directory(data: bytes) -> re_pb.Directory | None:
    """Returns the blob as a Directory if it is one. Short texts can parse by chance, so its digests are checked too."""
    try:
        folder = re_pb.Directory.FromString(data)
        for child in (*(file.digest for file in folder.files), *(below.digest for below in folder.directories)):
            Digest.from_proto(child)
    except (DecodeError, BadRequest):
        return None
    return folder if folder.files or folder.directories or folder.symlinks or not data else None
