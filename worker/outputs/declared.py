"""Checks the outputs that an action declares, and makes the folders for them before the command runs."""

import os
from typing import NamedTuple

from ...common.errors import BadRequest
from ...common.limits import TREE_DEPTH_MAX
from ...common.text import clip
from ...protos import remote_execution_pb2 as re_pb
from ..system.tree_paths import PathParts, SymlinkEscape, TreeView, normalize, shown

NODE_PROPERTIES = ("mtime", "unix_mode")

ANY, FILE, FOLDER = "output", "output file", "output directory"
# A client that uses the old fields lists a path in both of them if it does not know the kind.
EITHER = "output file or directory"


class Output(NamedTuple):
    # This is the path as the action spelled it.
    path: str
    parts: PathParts
    kind: str


def declared_outputs(command: re_pb.Command, working_directory: PathParts) -> list[Output]:
    for name in command.output_node_properties:
        if name not in NODE_PROPERTIES:
            raise BadRequest(f"the output node property '{clip(name)}' is not supported: use mtime or unix_mode")
    if not (kinds := dict.fromkeys(command.output_paths, ANY)):
        kinds = dict.fromkeys(command.output_files, FILE)
        kinds |= {path: EITHER if path in kinds else FOLDER for path in command.output_directories}
    return [Output(path, normalize(working_directory, path, kind), kind) for path, kind in kinds.items()]


def folders_within(working_directory: PathParts, outputs: list[Output]) -> set[PathParts]:
    """The working directory, and the outputs' folders in it. Where the others lie depends on symlinks on its path."""
    depth = len(working_directory)
    return {working_directory, *(one.parts[:-1] for one in outputs if one.parts[:depth] == working_directory)}


def make_folder(view: TreeView, parts: PathParts, what: str) -> bytes:
    """Makes the folder in the tree if it is missing, and returns its host path. `what` names it in errors."""
    try:
        path = view.resolve(parts)
        if not os.path.isdir(path):
            if len(view.parts_of(path)) > TREE_DEPTH_MAX:
                raise BadRequest(f"{what} is more than {TREE_DEPTH_MAX} folders deep")
            _make_keeping_mtime(path)
    except SymlinkEscape:
        raise BadRequest(f"{what} '{shown(b'/'.join(parts))}' leads out of the input root by a symlink") from None
    except (FileExistsError, NotADirectoryError):
        raise BadRequest(f"{what} '{shown(b'/'.join(parts))}' cannot be made: an input file is in the way") from None
    return path


def _make_keeping_mtime(path: bytes) -> None:
    """Makes a folder and its parents. They get the mtime of the existing folder above, which keeps its own."""
    if not os.path.lexists(parent := os.path.dirname(path)):
        _make_keeping_mtime(parent)
    before = os.lstat(parent)
    os.mkdir(path, 0o755)
    for folder in (path, parent):
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def make_parents(view: TreeView, outputs: list[Output]) -> None:
    for parts in {output.parts[:-1] for output in outputs} - {()}:
        make_folder(view, parts, "an output's folder")
