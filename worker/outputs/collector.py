"""Collects an action's outputs after its command has ended, and describes them in an ActionResult."""

import contextlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...client.blobs import CHUNK_BYTES, Source
from ...common.errors import NotReady
from ...common.limits import BLOB_BYTES_MAX, KIB, MIB, TREE_DEPTH_MAX, TREE_ENTRIES_MAX
from ...common.text import clip
from ...common.units import format_size
from ...protos import remote_execution_pb2 as re_pb
from ...protos.field_encoding import encode_field
from ...storage.digests import EMPTY, Digest, Function, new_hasher
from ..inputs.blob_cache import BlobCache
from ..inputs.directories import MTIMES_NS
from ..system.files import Stamp, remove, stamp_of
from ..system.tree_paths import SymlinkEscape, TreeView, shown
from .declared import ANY, EITHER, FILE, FOLDER, Output

# A small file stays in memory until it is uploaded, so that it can travel inside the lease's report.
HELD_FILE_BYTES_MAX = 64 * KIB
HELD_BYTES_MAX = 8 * MIB


class Printed(NamedTuple):
    """What a command printed to one stream."""

    path: bytes
    # This is the end of it, for which the disk had no room.
    unwritten: bytes


class OutputCollector:
    """Fills in one ActionResult, and gathers its blobs in `sources`. Nothing may still be writing to the files."""

    def __init__(self, command: re_pb.Command, function: Function, bytes_max: int, check: Callable[[], None]) -> None:
        self.sources: dict[Digest, Source] = {}
        self._properties = set(command.output_node_properties)
        self._with_directories = command.output_directory_format != re_pb.Command.TREE_ONLY
        self._function = function
        self._bytes_max = bytes_max
        self._check = check
        self._bytes = self._held_bytes = self._entries = 0
        self._root = b""
        self._files: dict[Digest, tuple[bytes, Stamp]] = {}
        self._set_aside: list[bytes] = []

    def clear(self) -> bool:
        """Forgets all that was added, and returns whether that included outputs."""
        had_outputs, self._root = bool(self._root), b""
        self._bytes = self._held_bytes = self._entries = 0
        self.sources, self._files = {}, {}
        return had_outputs

    def add_stream(self, printed: Printed, bytes_max: int | None) -> re_pb.Digest:
        """A stream that is longer than `bytes_max` loses its middle, and says so there."""
        size = os.lstat(printed.path).st_size
        if bytes_max == 0 or not (size or printed.unwritten):
            return EMPTY[self._function].to_proto()
        if bytes_max is None and not printed.unwritten:
            return self._hash(printed.path, size).to_proto()
        with open(printed.path, "rb") as file:
            if bytes_max is None or size + len(printed.unwritten) <= bytes_max:
                data = file.read() + printed.unwritten
            else:
                half = bytes_max // 2
                head = (file.read(half) + printed.unwritten)[:half]
                file.seek(max(size - half, 0))
                tail = (file.read() + printed.unwritten)[-half:]
                left_out = format_size(size + len(printed.unwritten) - 2 * half)
                data = b"%s\nmatchyard: %s are left out here\n%s" % (head, left_out.encode(), tail)
        self.sources[digest := Digest.of(data, self._function)] = data
        return digest.to_proto()

    def add_outputs(self, view: TreeView, outputs: list[Output], result: re_pb.ActionResult) -> None:
        self._root = view.root
        if not os.path.lexists(view.root):
            return
        if not stat.S_ISDIR(os.lstat(view.root).st_mode):
            raise NotReady("the command replaced its own input root")
        for output in outputs:
            try:
                path = b"/".join([view.resolve(output.parts[:-1]), *output.parts[-1:]])
                status = _status(path)
            except SymlinkEscape:
                raise NotReady(f"output '{clip(output.path)}' leads out of the input root by a symlink") from None
            except (FileNotFoundError, NotADirectoryError):
                continue
            if stat.S_ISLNK(status.st_mode):
                self._add_link(view, output, path, result)
            elif stat.S_ISREG(status.st_mode) and output.kind != FOLDER:
                self._describe_file(result.output_files.add(path=output.path), path, status)
            elif stat.S_ISDIR(status.st_mode) and output.kind != FILE:
                self._add_folder(result.output_directories.add(path=output.path), path, status)
            else:
                raise _wrong_kind(output, status.st_mode)

    def set_aside(self, new_path: Callable[[], bytes], cache: BlobCache | None) -> bool:
        """Moves the files among `sources` to new paths, where they outlast the job's folders until `release`.

        Returns whether there are any. The other output files, whose bytes are in memory, go to the cache at once.
        """
        later = {}
        for digest, source in self.sources.items():
            if isinstance(source, Path):
                with contextlib.suppress(OSError):
                    path = os.fsencode(source)
                    is_unchanged = self._files.pop(digest, None) == (path, stamp_of(os.lstat(path)))
                    os.rename(path, kept := new_path())
                    self._set_aside.append(kept)
                    self.sources[digest] = Path(os.fsdecode(kept))
                    if is_unchanged:
                        later[digest] = kept, stamp_of(os.lstat(kept))
        self._offer_to(cache)
        self._files = later
        return bool(self._set_aside)

    def release(self, cache: BlobCache | None) -> None:
        self._offer_to(cache)
        for path in self._set_aside:
            remove(path)

    def _offer_to(self, cache: BlobCache | None) -> None:
        """Moves the output files into the cache, because the next action often reads what this one wrote."""
        for digest, (path, stamp) in self._files.items():
            # Something outside the action, such as a container's daemon, may have gone on writing.
            with contextlib.suppress(OSError):
                if cache and cache.wants(digest) and stamp_of(os.lstat(path)) == stamp:
                    cache.adopt(digest, path)

    def _add_link(self, view: TreeView, output: Output, path: bytes, result: re_pb.ActionResult) -> None:
        link = re_pb.OutputSymlink(path=output.path, target=self._text(os.readlink(path), path))
        mode = None
        with contextlib.suppress(SymlinkEscape, OSError):
            mode = os.lstat(view.resolve(output.parts)).st_mode
        is_folder = output.kind == FOLDER if mode is None else stat.S_ISDIR(mode)
        if output.kind == ANY:
            result.output_symlinks.append(link)
        elif mode is not None and output.kind != EITHER and is_folder != (output.kind == FOLDER):
            raise _wrong_kind(output, mode, "a symlink to ")
        if output.kind != ANY or mode is not None:
            (result.output_directory_symlinks if is_folder else result.output_file_symlinks).append(link)

    def _add_folder(self, entry: re_pb.OutputDirectory, path: bytes, status: os.stat_result) -> None:
        # Children come before their parents here, so the reverse is the order that a Tree promises.
        directories: dict[Digest, bytes] = {}
        root = self._scan(path, status, directories, 0)
        records = (encode_field(1 if digest == root else 2, data) for digest, data in reversed(directories.items()))
        tree = b"".join(records)
        self.sources[digest := Digest.of(tree, self._function)] = tree
        entry.tree_digest.CopyFrom(digest.to_proto())
        entry.is_topologically_sorted = True
        if self._with_directories:
            self.sources.update(directories)
            entry.root_directory_digest.CopyFrom(root.to_proto())

    def _scan(self, folder: bytes, status: os.stat_result, directories: dict[Digest, bytes], depth: int) -> Digest:
        if depth > TREE_DEPTH_MAX:
            raise NotReady(f"an output directory nests more than {TREE_DEPTH_MAX} folders deep")
        if status.st_mode & 0o500 != 0o500:
            os.chmod(folder, 0o755)
        names = sorted(os.listdir(folder))
        self._entries += len(names)
        if self._entries > TREE_ENTRIES_MAX:
            raise NotReady(f"the outputs have more than {TREE_ENTRIES_MAX:,} files and folders")
        directory = re_pb.Directory()
        for name in names:
            path = folder + b"/" + name
            text, child = self._text(name, path), os.lstat(path)
            # Sockets, FIFOs and devices have no form in a Directory, and are left out.
            if stat.S_ISREG(child.st_mode):
                self._describe_file(directory.files.add(name=text), path, child)
            elif stat.S_ISDIR(child.st_mode):
                digest = self._scan(path, child, directories, depth + 1)
                directory.directories.add(name=text, digest=digest.to_proto())
            elif stat.S_ISLNK(child.st_mode):
                directory.symlinks.add(name=text, target=self._text(os.readlink(path), path))
        data = directory.SerializeToString()
        directories.setdefault(digest := Digest.of(data, self._function), data)
        return digest

    def _describe_file(self, node: re_pb.FileNode | re_pb.OutputFile, path: bytes, status: os.stat_result) -> None:
        self._bytes += status.st_size
        if status.st_size > BLOB_BYTES_MAX:
            raise NotReady(f"output '{self._shown(path)}' is over the limit of {format_size(BLOB_BYTES_MAX)}")
        if self._bytes > self._bytes_max:
            raise NotReady(f"the outputs are over the bot's limit of {format_size(self._bytes_max)} (--max-output)")
        if not status.st_mode & stat.S_IRUSR:
            os.chmod(path, stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
        digest = self._hash(path, status.st_size)
        if status.st_nlink == 1:
            self._files[digest] = path, stamp_of(status)
        node.digest.hash, node.digest.size_bytes = digest.hash, digest.size
        node.is_executable = bool(status.st_mode & stat.S_IXUSR)
        if "mtime" in self._properties:
            if status.st_mtime_ns not in MTIMES_NS:
                raise NotReady(f"output '{self._shown(path)}' has an mtime outside the years 1 to 9999")
            node.node_properties.mtime.FromNanoseconds(status.st_mtime_ns)
        if "unix_mode" in self._properties:
            node.node_properties.unix_mode.value = stat.S_IMODE(status.st_mode)

    def _hash(self, path: bytes, size: int) -> Digest:
        self._check()
        with open(path, "rb", buffering=0) as file:
            if size <= HELD_FILE_BYTES_MAX and self._held_bytes < HELD_BYTES_MAX:
                data = file.read()
                self._held_bytes += len(data)
                self.sources[digest := Digest.of(data, self._function)] = data
                return digest
            hasher, size = new_hasher(self._function), 0
            while chunk := file.read(CHUNK_BYTES):
                self._check()
                hasher.update(chunk)
                size += len(chunk)
        self.sources.setdefault(digest := Digest(hasher.hexdigest(), size, self._function), Path(os.fsdecode(path)))
        return digest

    def _text(self, name: bytes, path: bytes) -> str:
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise NotReady(f"output '{self._shown(path)}' has a name or target that is not UTF-8") from None

    def _shown(self, path: bytes) -> str:
        return shown(path[len(self._root) + 1 :])


def _status(path: bytes) -> os.stat_result:
    try:
        return os.lstat(path)
    except PermissionError:
        os.chmod(os.path.dirname(path), 0o755)
        return os.lstat(path)


def _wrong_kind(output: Output, mode: int, prefix: str = "") -> NotReady:
    found = "a directory" if stat.S_ISDIR(mode) else "a file" if stat.S_ISREG(mode) else "a FIFO, socket or device"
    return NotReady(f"{output.kind} '{clip(output.path)}' is {prefix}{found}")
