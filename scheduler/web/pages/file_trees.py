"""Finds a file or a folder, by its path, among a job's inputs or outputs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from ....common.errors import BadRequest, NotFound
from ....common.limits import TREE_DEPTH_MAX
from ....common.text import clip
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs, digest_function
from ....storage.server import Storage
from ....storage.trees import parse_directory
from ..rendering import in_render_thread

T = TypeVar("T")


class Entry(NamedTuple):
    kind: str  # It is "folder", "file" or "link".
    name: str
    digest: re_pb.Digest = re_pb.Digest()  # It names a file's contents, or a folder's Directory.
    tree: re_pb.Digest | None = None  # It replaces `digest` for an output folder that is stored only as a Tree.
    executable: bool = False
    target: str = ""


def action_digest(job: jobs_pb2.Job) -> Digest:
    return Digest.from_proto(job.spec.action_digest, digest_function(job.spec.digest_function))


def output_entries(result: re_pb.ActionResult) -> list[Entry]:
    """Returns an entry for each output. Its name is the output's whole path."""
    entries = [
        Entry("folder", folder.path or ".", folder.root_directory_digest)
        if folder.HasField("root_directory_digest")
        else Entry("folder", folder.path or ".", tree=folder.tree_digest)
        for folder in result.output_directories
    ]
    entries += (Entry("file", file.path, file.digest, executable=file.is_executable) for file in result.output_files)
    links = result.output_symlinks or [*result.output_file_symlinks, *result.output_directory_symlinks]
    return entries + [Entry("link", link.path, target=link.target) for link in links]


def _entries(directory: re_pb.Directory) -> list[Entry]:
    entries = [Entry("folder", folder.name, folder.digest) for folder in directory.directories]
    entries += (Entry("file", file.name, file.digest, executable=file.is_executable) for file in directory.files)
    return entries + [Entry("link", link.name, target=link.target) for link in directory.symlinks]


def _parse_tree(digest: Digest, data: bytes) -> tuple[re_pb.Directory, dict[Digest, re_pb.Directory]]:
    try:
        tree = re_pb.Tree.FromString(data)
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Tree message") from None
    return tree.root, {Digest.of(child.SerializeToString(), digest.function): child for child in tree.children}


class FileFinder:
    """Follows one path down through a job's files, and remembers the Tree that it has entered."""

    def __init__(self, storage: Storage, job: jobs_pb2.Job) -> None:
        self._storage, self._job, self._action = storage, job, action_digest(job)
        self._in_tree: dict[Digest, re_pb.Directory] = {}

    def digest(self, message: re_pb.Digest) -> Digest:
        return Digest.from_proto(message, self._action.function)

    async def find(self, side: str, path: str) -> Entry | list[Entry]:
        """Returns the file or link at `path`, or the entries of the folder there. `side` is "inputs" or "outputs"."""
        if path.count("/") > TREE_DEPTH_MAX:
            raise BadRequest(f"the path is more than {TREE_DEPTH_MAX} directories deep")
        if side == "inputs":
            root = (await self._storage.open_action(self._action)).action.input_root_digest
            entries = await self._list(Entry("folder", "", root))
        else:
            entries = await in_render_thread(lambda: output_entries(self._job.result))
        rest = path
        while rest:
            # One output can lie within another, so the longest name wins.
            leading = [entry for entry in entries if f"{rest}/".startswith(f"{entry.name}/")]
            entry = max(leading, key=lambda entry: len(entry.name), default=None)
            if entry and entry.kind == "folder":
                entries, rest = await self._list(entry), rest[len(entry.name) + 1 :]
            elif entry and entry.name == rest:
                return entry
            elif below := [e._replace(name=e.name[len(rest) + 1 :]) for e in entries if e.name.startswith(f"{rest}/")]:
                return below
            else:
                raise NotFound(f"job {self._job.id} has no '{clip(path)}' among its {side}")
        return entries

    async def _list(self, folder: Entry) -> list[Entry]:
        if folder.tree is not None:
            directory, self._in_tree = await self._read(self.digest(folder.tree), _parse_tree, "Tree")
        elif (digest := self.digest(folder.digest)) in self._in_tree:
            directory = self._in_tree[digest]
        else:
            directory = await self._read(digest, lambda _, data: parse_directory(data, folder.name), "Directory")
        return await in_render_thread(lambda: _entries(directory))

    async def _read(self, digest: Digest, parse: Callable[[Digest, bytes], T], kind: str) -> T:
        parsed = await self._storage.parse_messages([digest], parse, kind)
        if digest not in parsed:
            raise MissingBlobs([digest])
        return parsed[digest]
