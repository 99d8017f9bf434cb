"""Turns local files and folders into blobs and Directory messages, and writes stored ones back to disk."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest, SetupError
from ..common.limits import BLOB_BYTES_MAX, GIB, TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ..common.text import clip
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import EMPTY, SHA256, Digest, Function, new_hasher
from ..storage.trees import check_directory, measure_tree, parse_directory
from .blobs import CHUNK_BYTES, Blobs, Source, local_errors

# A Tree or Directory message is parsed in memory. This limit leaves room for TREE_ENTRIES_MAX long names.
LISTING_BYTES_MAX = GIB


def digest_file(path: Path, function: Function = SHA256) -> Digest:
    with local_errors("read", path):
        # The kind is checked first, because opening a FIFO would wait for ever.
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a FIFO, socket or device"
            raise SetupError(f"cannot upload {path}: it is {kind}, not a regular file")
        if status.st_size > BLOB_BYTES_MAX:
            raise SetupError(f"cannot upload {path}: it is over the limit of {BLOB_BYTES_MAX // GIB} GiB for one file")
        hasher, size = new_hasher(function), 0
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(CHUNK_BYTES):
                hasher.update(chunk)
                size += len(chunk)
    return Digest(hasher.hexdigest(), size, function)


def scan_directory(path: Path, function: Function = SHA256) -> tuple[Digest, dict[Digest, Source]]:
    """Returns a folder's root digest and every blob in it. Symlinks are kept as links, and never followed."""
    sources: dict[Digest, Source] = {}
    entries_seen = 0

    def scan(folder: Path, depth: int) -> Digest:
        nonlocal entries_seen
        if depth > TREE_DEPTH_MAX:
            raise SetupError(f"cannot upload {path}: its folders nest more than {TREE_DEPTH_MAX} deep")
        with local_errors("read the folder", folder), os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        entries_seen += len(entries)
        if entries_seen > TREE_ENTRIES_MAX:
            raise SetupError(f"cannot upload {path}: it holds more than {TREE_ENTRIES_MAX:,} files and folders")
        directory = re_pb.Directory()
        for entry in entries:
            child = folder / entry.name
            name = _utf8(entry.name, "name", child)
            with local_errors("read", child):
                if entry.is_symlink():
                    directory.symlinks.add(name=name, target=_utf8(os.readlink(child), "target", child))
                elif entry.is_dir():
                    directory.directories.add(name=name, digest=scan(child, depth + 1).to_proto())
                else:
                    sources[digest := digest_file(child, function)] = child
                    is_executable = bool(entry.stat().st_mode & stat.S_IXUSR)
                    directory.files.add(name=name, digest=digest.to_proto(), is_executable=is_executable)
        data = directory.SerializeToString()
        sources[digest := Digest.of(data, function)] = data
        return digest

    return scan(Path(path), 0), sources


def _utf8(text: str, what: str, path: Path) -> str:
    try:
        return os.fsencode(text).decode()
    except UnicodeDecodeError:
        raise SetupError(f"cannot upload {clip(str(path), 400)}: its {what} is not UTF-8; rename it") from None


def upload_directory(blobs: Blobs, path: Path) -> Digest:
    root, sources = scan_directory(path, blobs.function)
    blobs.upload(sources)
    return root


def _descriptor(path: Path) -> int | None:
    """Returns the file descriptor that a path such as /dev/stdout stands for, or None for an ordinary path."""
    name = os.path.abspath(path)
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", name):
        return int(match[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(name)


def download_file(blobs: Blobs, digest: Digest, target: Path) -> None:
    """Downloads a blob. A file that is already at `target` is replaced only once the whole blob has arrived."""
    with local_errors("write", target):
        if (descriptor := _descriptor(target)) is not None:
            # Opening the path again would truncate a file that the shell has redirected the output to.
            with open(descriptor, "wb", closefd=False) as file:
                file.writelines(blobs.stream(digest))
            return
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not target.is_file():
            # A pipe or a device has to be written to and not replaced.
            blobs.download({digest: target})
            return
        target = Path(os.path.realpath(target))
    plan = _DownloadPlan(blobs)
    plan.add_file(target.name, digest.to_proto(), is_executable=False)
    plan.write(target.parent)


def download_directory(blobs: Blobs, root_digest: Digest, target: Path) -> None:
    """Writes a tree into `target`, replacing files of the same names and leaving the others."""
    plan = _DownloadPlan(blobs)
    plan.add_tree("", root_digest, _fetch_directories(blobs, root_digest))
    plan.write(Path(target))


def download_outputs(blobs: Blobs, action_result: re_pb.ActionResult, target: Path) -> list[Path]:
    """Writes an action's outputs under `target`, and nowhere else. Returns the path of each."""
    plan = _DownloadPlan(blobs)
    paths = []
    for file in action_result.output_files:
        paths.append(path := _output_path(file.path))
        plan.add_file(path, file.digest, file.is_executable)
    for folder in action_result.output_directories:
        paths.append(path := _output_path(folder.path, may_be_root=True))
        if folder.HasField("tree_digest"):
            plan.add_tree(path, *_fetch_tree(blobs, Digest.from_proto(folder.tree_digest, blobs.function), path))
        else:
            root = Digest.from_proto(folder.root_directory_digest, blobs.function)
            plan.add_tree(path, root, _fetch_directories(blobs, root))
    old_links = [*action_result.output_file_symlinks, *action_result.output_directory_symlinks]
    for link in action_result.output_symlinks or old_links:
        paths.append(path := _output_path(link.path))
        plan.add_link(path, link.target)
    plan.write(Path(target))
    return [Path(target, path) for path in paths]


def _output_path(path: str, *, may_be_root: bool = False) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or "\0" in path or not (parts or may_be_root):
        raise BadRequest(f"output '{clip(path)}' is not a path within the folder that it is downloaded to")
    if len(parts) > TREE_DEPTH_MAX:
        raise BadRequest(f"output '{clip(path)}' is more than {TREE_DEPTH_MAX} folders deep")
    return "/".join(parts)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _read_listings(blobs: Blobs, digests: Iterable[Digest]) -> dict[Digest, bytes]:
    if sum(digest.size for digest in digests) > LISTING_BYTES_MAX:
        raise BadRequest(f"the folder's listing is over the limit of {LISTING_BYTES_MAX // GIB} GiB: is it a file?")
    return blobs.read_many(digests)


def _fetch_directories(blobs: Blobs, root: Digest) -> dict[Digest, re_pb.Directory]:
    """Fetches a tree level by level. Unlike GetTree, that works with every server, and names what is missing."""
    directories: dict[Digest, re_pb.Directory] = {}
    level = {root: ""}
    for _ in range(TREE_DEPTH_MAX + 1):
        below: dict[Digest, str] = {}
        for digest, data in _read_listings(blobs, level).items():
            directories[digest] = parse_directory(data, level[digest])
            for node in directories[digest].directories:
                below[Digest.from_proto(node.digest, blobs.function)] = _join(level[digest], node.name)
        level = {digest: path for digest, path in below.items() if digest not in directories}
        if not level:
            return directories
        if len(directories) + len(level) > TREE_ENTRIES_MAX:
            raise _too_many()
    raise _too_deep()


def _fetch_tree(blobs: Blobs, digest: Digest, path: str) -> tuple[Digest, dict[Digest, re_pb.Directory]]:
    try:
        tree = re_pb.Tree.FromString(_read_listings(blobs, [digest])[digest])
    except DecodeError:
        raise BadRequest(f"blob {digest}, the listing of output '{clip(path)}', is not a Tree") from None
    directories = {EMPTY[blobs.function]: re_pb.Directory()}
    for directory in (*tree.children, tree.root):
        check_directory(directory, path)
        directories[last := Digest.of(directory.SerializeToString(), blobs.function)] = directory
    return last, directories


def _too_deep() -> BadRequest:
    return BadRequest(f"the folders to download nest more than {TREE_DEPTH_MAX} deep")


def _too_many() -> BadRequest:
    return BadRequest(f"there are more than {TREE_ENTRIES_MAX:,} files and folders to download")


class _DownloadPlan:
    """Lists what one download will create. Everything is checked and fetched before any file is put in place."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._folders: list[str] = []
        self._files: dict[str, tuple[Digest, bool]] = {}
        self._links: dict[str, str] = {}
        self._entries = 0

    def add_file(self, path: str, digest: re_pb.Digest, is_executable: bool) -> None:
        self._files[path] = Digest.from_proto(digest, self._blobs.function), is_executable

    def add_link(self, path: str, target: str) -> None:
        if not target or "\0" in target:
            raise BadRequest(f"symlink '{clip(path)}' has no usable target")
        self._links[path] = target

    def add_tree(self, path: str, root: Digest, directories: Mapping[Digest, re_pb.Directory]) -> None:
        def contents(digest: Digest) -> tuple[int, int, list[Digest]]:
            if (directory := directories.get(digest)) is None:
                raise BadRequest(f"an output's Tree lacks its directory {digest}")
            children = [Digest.from_proto(node.digest, digest.function) for node in directory.directories]
            return len(directory.files) + len(directory.symlinks) + len(children), 0, children

        self._entries += measure_tree(root, contents, too_deep=_too_deep, too_large=_too_many).entries
        if self._entries > TREE_ENTRIES_MAX:
            raise _too_many()
        pending = [(path, directories[root])]
        while pending:
            folder, directory = pending.pop()
            self._folders.append(folder)
            for file in directory.files:
                self.add_file(_join(folder, file.name), file.digest, file.is_executable)
            for link in directory.symlinks:
                self.add_link(_join(folder, link.name), link.target)
            for node in directory.directories:
                child = directories[Digest.from_proto(node.digest, root.function)]
                pending.append((_join(folder, node.name), child))

    def write(self, target: Path) -> None:
        with local_errors("write to", target):
            target.mkdir(parents=True, exist_ok=True)
            staging = tempfile.TemporaryDirectory(prefix=".matchyard-", dir=target)
        with staging:
            staged = self._stage(Path(staging.name))
            made = {""}
            for folder in self._folders:
                _make_folder(target, folder, made)
            # Renaming replaces a symlink or a hard link that is in the way, where writing would go through it.
            for path, source in staged.items():
                _make_folder(target, path.rpartition("/")[0], made)
                with local_errors("write", target / path):
                    source.replace(target / path)

    def _stage(self, staging: Path) -> dict[str, Path]:
        staged = {path: staging / str(number) for number, path in enumerate([*self._files, *self._links])}
        originals = {digest: staged[path] for path, (digest, _) in self._files.items()}
        self._blobs.download(originals)
        with local_errors("write to", staging.parent):
            for path, (digest, is_executable) in self._files.items():
                if originals[digest] != staged[path]:
                    shutil.copyfile(originals[digest], staged[path])
                if is_executable:
                    mode = staged[path].stat().st_mode
                    staged[path].chmod(mode | (mode & 0o444) >> 2)
            for path, link_target in self._links.items():
                staged[path].symlink_to(link_target)
        return staged


def _make_folder(target: Path, folder: str, made: set[str]) -> None:
    """Creates `folder` and its parents, none of which may be a symlink."""
    if folder in made:
        return
    _make_folder(target, folder.rpartition("/")[0], made)
    path = target / folder
    with local_errors("create the folder", path):
        if path.is_symlink():
            raise SetupError(f"will not write through the symlink {path}: remove it, or download to another folder")
        path.mkdir(exist_ok=True)
    made.add(folder)
