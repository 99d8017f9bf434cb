"""The one door to the server's blobs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import DecodeError

from ...common.errors import BadRequest, OutOfRange
from ...common.limits import BATCH_BYTES_MAX, BLOB_BYTES_MAX, MIB
from ...common.units import format_size
from ...protos import remote_execution_pb2 as re_pb
from ..batching import background
from ..digests import EMPTY, Digest, Function, MissingBlobs, digests_from_protos
from ..eviction import Evictor
from ..recent import Recent
from ..spool import Spool
from ..store import SMALL_BYTES_MAX, Store
from .listings import Messages
from .pins import Pin, Pins
from .uploads import Uploads

T = TypeVar("T")

OUTPUTS_KEPT_SECONDS = 15 * 60
# The rest is for outputs and for uploads.
PINNED_SHARE_MAX = 0.9


@dataclass(frozen=True, slots=True)
class OpenAction:
    """`command` is shared between actions: do not change it."""

    digest: Digest
    action: re_pb.Action
    action_bytes: bytes
    command: re_pb.Command


@dataclass(frozen=True, slots=True)
class Usage:
    blobs: int
    bytes: int
    max_bytes: int
    pinned_bytes: int
    evicted: int


def _stored(digests: Iterable[Digest]) -> list[Digest]:
    return [digest for digest in digests if digest.size or not digest.is_empty]


def _action(digest: Digest, data: bytes) -> tuple[re_pb.Action, bytes]:
    try:
        return re_pb.Action.FromString(data), data
    except DecodeError:
        raise BadRequest(f"blob {digest} is not an Action message") from None


def _command(digest: Digest, data: bytes) -> re_pb.Command:
    try:
        return re_pb.Command.FromString(data)
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Command message") from None


def _part(action: re_pb.Action, field: str, function: Function) -> Digest:
    try:
        return Digest.from_proto(getattr(action, field), function)
    except BadRequest as error:
        raise BadRequest(f"the Action's {field} is not valid: {error}") from None


class Storage:
    """Every lookup counts as a use of the blob, and the empty blob is always there."""

    def __init__(self, store: Store, max_bytes: int) -> None:
        self.store = store
        self.messages = Messages(store)
        self.uploads = Uploads(store.incoming, self.commit, max_bytes)
        self._pins = Pins(store, self.messages)
        self._evictor = Evictor(store, max_bytes, self._pins)
        self._commands: Recent[Digest, re_pb.Command] = Recent(8 * MIB)

    def start_evicting(self) -> None:
        """Until then nothing is evicted and no pin is refused, so that restored jobs can be pinned first."""
        self._evictor.set_active(True)

    def stop_evicting(self) -> None:
        """Pins stay until they are released, but no longer hold: another replica may be evicting."""
        self._evictor.set_active(False)
        self._pins.doubt()

    def usage(self) -> Usage:
        return Usage(self.store.blobs, self.store.size, self._evictor.max_bytes, self._pins.size, self._evictor.evicted)

    async def maintain(self) -> None:
        async with background(self._evictor.watch()):
            while True:
                await asyncio.sleep(10)
                self.uploads.expire()

    async def missing(self, digests: Iterable[Digest]) -> list[Digest]:
        return await self.store.missing(_stored(digests))

    async def read_many(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        """Those that are present. The caller bounds their total size."""
        stored = _stored(digests)
        found = await self.store.get(stored)
        return found | dict.fromkeys(EMPTY.values(), b"") if len(stored) < len(digests) else found

    async def read(self, digest: Digest) -> bytes:
        if (data := (await self.read_many([digest])).get(digest)) is None:
            raise MissingBlobs([digest])
        return data

    async def stream(self, digest: Digest, offset: int = 0, limit: int = 0) -> AsyncGenerator[bytes]:
        if not 0 <= offset <= digest.size:
            raise OutOfRange(f"offset {offset} is outside blob {digest}")
        if limit < 0:
            raise BadRequest(f"the read limit is {limit}; it is 0 for no limit, or more")
        if not digest.is_empty:
            end = min(digest.size, offset + limit) if limit else digest.size
            async with contextlib.aclosing(self.store.stream(digest, offset, end)) as chunks:
                async for chunk in chunks:
                    yield chunk

    def check_size(self, digest: Digest) -> None:
        if digest.size > BLOB_BYTES_MAX:
            raise BadRequest(f"blob {digest} is over the limit of {format_size(BLOB_BYTES_MAX)}")
        self._evictor.check_fits(digest)

    async def write(self, data: bytes, function: Function) -> Digest:
        small = len(data) <= SMALL_BYTES_MAX
        digest = Digest.of(data, function) if small else await asyncio.to_thread(Digest.of, data, function)
        self.check_size(digest)
        await self.write_verified({digest: data})
        return digest

    async def write_verified(self, blobs: Mapping[Digest, bytes]) -> None:
        if self._evictor.is_tight(sum(map(len, blobs.values())), len(blobs)):
            blobs = {digest: blobs[digest] for digest in await self.missing(blobs)}
        if blobs := {digest: data for digest, data in blobs.items() if data}:
            with await self._evictor.room(sum(map(len, blobs.values())), len(blobs)):
                await self.store.put(blobs)

    async def commit(self, spool: Spool) -> None:
        """Stores a verified spool, which the caller then discards."""
        if await self.missing([spool.digest]):
            with await self._evictor.room(spool.size):
                await spool.put_into(self.store)

    async def check(self, digests: Iterable[Digest]) -> list[Digest]:
        """Hashes the stored copies and drops the damaged. Returns those that are now absent."""
        return await self.store.check(_stored(dict.fromkeys(digests)))

    def at_hand(self, digest: Digest) -> bytes | None:
        """Returns the bytes of a small Command or Directory if they are in memory. It never waits."""
        return self.messages.at_hand(digest)

    async def parse_messages(
        self, digests: Collection[Digest], parse: Callable[[Digest, bytes], T], kind: str
    ) -> dict[Digest, T]:
        """Reads and hashes blobs that hold messages of type `kind`, and leaves out the missing and the damaged."""
        return await self.messages.parse(digests, parse, kind)

    async def open_action(self, digest: Digest) -> OpenAction:
        if not (read := await self.messages.parse([digest], _action, "Action")):
            raise MissingBlobs([digest])
        action, data = read[digest]
        command_digest = _part(action, "command_digest", digest.function)
        if (command := self._commands.get(command_digest)) is None:
            command = (await self.messages.parse([command_digest], _command, "Command")).get(command_digest)
            if command is None:
                raise MissingBlobs([command_digest, *await self._missing_inputs(action, digest.function)])
            self._commands.put(command_digest, command, 2 * command_digest.size + 1500)
        return OpenAction(digest, action, data, command)

    async def _missing_inputs(self, action: re_pb.Action, function: Function) -> list[Digest]:
        listings, missing = await self.messages.walk({_part(action, "input_root_digest", function): ""})
        return missing + await self.missing({*listings}.union(*(listing.files for listing in listings.values())))

    async def pin_inputs(self, opened: OpenAction) -> Pin:
        """Keeps the Action, its Command and its input tree until `release`."""
        function = opened.digest.function
        root = _part(opened.action, "input_root_digest", function)
        blobs = opened.digest, _part(opened.action, "command_digest", function)
        bytes_max = int(self._evictor.max_bytes * PINNED_SHARE_MAX) if self._evictor.active else None
        return await self._pins.pin(root, blobs, bytes_max)

    def release(self, pin: Pin) -> None:
        self._pins.release(pin)

    async def missing_outputs(self, result: re_pb.ActionResult, function: Function) -> list[Digest]:
        """What `result` refers to and the store lacks. The rest is kept for OUTPUTS_KEPT_SECONDS."""
        named = [file.digest for file in result.output_files]
        named += (digest for digest in (result.stdout_digest, result.stderr_digest) if digest.hash or digest.size_bytes)
        needed = set(digests_from_protos(named, function))
        missing: list[Digest] = []
        roots, trees = {}, []
        for directory in result.output_directories:
            if directory.HasField("root_directory_digest"):
                roots[Digest.from_proto(directory.root_directory_digest, function)] = directory.path
            if directory.HasField("tree_digest") or not directory.HasField("root_directory_digest"):
                trees.append(Digest.from_proto(directory.tree_digest, function))
        for tree in dict.fromkeys(trees):
            if (files := await self.messages.tree_files(tree)) is None:
                missing.append(tree)
            else:
                needed.update((tree, *files))
        if roots:
            listings, absent = await self.messages.walk(roots)
            missing += absent
            needed.update(listings, *(listing.files for listing in listings.values()))
        if stored := _stored(needed):
            missing += await self.store.missing(stored, OUTPUTS_KEPT_SECONDS)
        return list(dict.fromkeys(missing))

    async def inline(
        self, result: re_pb.ActionResult, function: Function, *, stdout: bool, stderr: bool, files: Sequence[str]
    ) -> None:
        """Fills in what was asked for, as far as the result then still fits a default client's message."""
        if not (stdout or stderr or files):
            return
        paths = set(files)
        wanted: list[tuple[re_pb.ActionResult | re_pb.OutputFile, str, re_pb.Digest]] = []
        wanted += [(result, "stdout_raw", result.stdout_digest)] if stdout else []
        wanted += [(result, "stderr_raw", result.stderr_digest)] if stderr else []
        wanted += [(file, "contents", file.digest) for file in result.output_files if file.path in paths]
        room, chosen = BATCH_BYTES_MAX - result.ByteSize(), []
        for message, field, digest in wanted:
            if 0 < digest.size_bytes <= room and not getattr(message, field):
                room -= digest.size_bytes + 8
                chosen.append((message, field, Digest.from_proto(digest, function)))
        found = await self.read_many({digest for _, _, digest in chosen})
        for message, field, blob in chosen:
            setattr(message, field, found.get(blob, b""))
