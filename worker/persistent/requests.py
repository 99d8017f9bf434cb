"""Splits an action into what starts a worker and what is asked of it, as Bazel does for its own workers."""

import os
import re
import stat
from collections.abc import Iterator, Sequence

from ...common.limits import MIB
from ...protos import worker_protocol_pb2 as worker_pb
from ..inputs.directories import InputTree, ParsedDirectory
from ..system.tree_paths import PathParts, SymlinkEscape, TreeView, shown
from .failures import NeedsPlainRun

FLAG_FILE_BYTES_MAX = 16 * MIB
FLAG_FILES_MAX = 1000

_names_flag_file = re.compile(rb"(@|--?flagfile=).+", re.DOTALL).fullmatch


def start_arguments(arguments: Sequence[bytes]) -> list[bytes]:
    kept = [arguments[0], *(argument for argument in arguments[1:] if not _names_flag_file(argument))]
    if len(kept) == len(arguments):
        raise NeedsPlainRun("the command names no flag file")
    return [*kept, b"--persistent_worker"]


def tools_of(inputs: InputTree, working_directory: PathParts, arguments: Sequence[bytes]) -> frozenset[object]:
    """Returns the path and content of each input that is marked as a tool, or that one of `arguments` names."""
    named = {os.path.normpath(os.path.join(b"", *working_directory, argument)) for argument in arguments}
    return frozenset(
        (prefix + name, content)
        for prefix, directory in _walk(inputs)
        for entries in (directory.files, directory.links)
        for name, content in entries.items()
        if name in directory.tools or prefix + name in named
    )


def work_request(arguments: Sequence[bytes], inputs: InputTree, view: TreeView, cwd: bytes) -> worker_pb.WorkRequest:
    """`inputs` have been staged in `view`."""
    request, base = worker_pb.WorkRequest(), view.parts_of(cwd)
    try:
        flags = _expanded([argument for argument in arguments[1:] if _names_flag_file(argument)], view, base)
        request.arguments.extend(flag.decode() for flag in flags)
    except UnicodeDecodeError:
        raise NeedsPlainRun("a flag file is not UTF-8") from None
    for prefix, directory in _walk(inputs):
        folder = os.path.relpath(b"/" + prefix, b"/" + b"/".join(base)) + b"/"
        for name, file in directory.files.items():
            request.inputs.add(path=(folder.removeprefix(b"./") + name).decode(), digest=file.digest.hash.encode())
    return request


def _expanded(arguments: list[bytes], view: TreeView, base: PathParts) -> Iterator[bytes]:
    """Replaces each @FILE by its lines, and those in turn. `@@x` and a label such as `@repo//x` stay as they are."""
    pending, files_left, bytes_left = arguments[::-1], FLAG_FILES_MAX, FLAG_FILE_BYTES_MAX
    while pending:
        argument = pending.pop()
        if not argument.startswith(b"@") or argument.startswith(b"@@") or b"//" in argument:
            yield argument
            continue
        data = _read_flag_file(argument[1:], view, base, bytes_left + 1)
        files_left, bytes_left = files_left - 1, bytes_left - len(data)
        if files_left < 0 or bytes_left < 0:
            raise NeedsPlainRun(f"the flag files are over {FLAG_FILE_BYTES_MAX // MIB} MiB or {FLAG_FILES_MAX:,} files")
        pending += reversed(data.splitlines())


def _read_flag_file(name: bytes, view: TreeView, base: PathParts, bytes_max: int) -> bytes:
    try:
        path = view.resolve((*base, *name.split(b"/")))
        if not name.startswith(b"/") and stat.S_ISREG((status := os.lstat(path)).st_mode):
            with open(path, "rb") as file:
                return file.read(min(status.st_size, bytes_max))
    except (SymlinkEscape, OSError, ValueError):
        pass
    raise NeedsPlainRun(f"the flag file '{shown(name)}' is not among the inputs")


def _walk(inputs: InputTree) -> Iterator[tuple[bytes, ParsedDirectory]]:
    """Yields each folder with its path, which is empty or ends in a slash."""
    pending = [(b"", inputs.root)]
    for prefix, digest in pending:
        yield prefix, (directory := inputs.directories[digest])
        pending += [(prefix + name + b"/", child) for name, child in directory.folders.items()]
