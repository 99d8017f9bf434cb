"""What makes a Directory message safe to turn into files."""

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest
from ..common.text import clip
from ..protos import remote_execution_pb2 as re_pb

_Node = re_pb.FileNode | re_pb.DirectoryNode | re_pb.SymlinkNode
_NOT_NAMES = frozenset(("", ".", ".."))


def check_directory(directory: re_pb.Directory, path: str) -> None:
    """Refuses names that could leave the directory, and two different entries under one name.

    `path` is where the directory lies in its tree ("" for the root), for the message.
    Any order and identical duplicates pass, because real clients send both.
    """
    seen: dict[str, _Node] = {}
    for nodes in (directory.files, directory.directories, directory.symlinks):
        for node in nodes:
            name = node.name
            if name in _NOT_NAMES or "/" in name or "\0" in name:
                raise BadRequest(
                    f"{_describe(path)} has an entry named '{clip(name)}': "
                    "a name is one path segment, not empty, '.' or '..', with no '/' or NUL"
                )
            first = seen.setdefault(name, node)
            if first is not node and (type(first) is not type(node) or first != node):
                raise BadRequest(f"{_describe(path)} has two different entries named '{clip(name)}'")


def parse_directory(data: bytes, path: str) -> re_pb.Directory:
    try:
        directory = re_pb.Directory.FromString(data)
    except DecodeError:
        raise BadRequest(f"the blob given for {_describe(path)} is not a Directory message") from None
    check_directory(directory, path)
    return directory


def _describe(path: str) -> str:
    return f"directory '{clip(path)}'" if path not in ("", ".") else "the root directory"
