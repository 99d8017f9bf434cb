"""Defines `Storage`, through which the services, the pages and the scheduler use the server's blobs."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from ...common.budget import Budget, HasRoom, Holder, any_room
from ...common.errors import BadRequest, NeverFits, OutOfRange
from ...common.limits import BATCH_BYTES_MAX, BLOB_BYTES_MAX, KIB, MIB
from ...common.lru import LruCache
from ...common.tasks import background
from ...common.units import format_size
from ...protos import remote_execution_pb2 as re_pb
from ..digests import EMPTY, Digest, Function, MissingBlobs, digests_from_protos
from ..resource_names import Resource
from .blobs.incoming import IncomingBlob
from .blobs.sizes import SMALL_BYTES_MAX
from .catalog.eviction import Evictor
from .catalog.interface import CatalogEntry, pages_by_use
from .catalog.result_room import PurposeOf, ordinary
from .fresh_blobs import FreshBlobs
from .messages import MessageReader, blobs_of
from .pace import DIRECTORY_ENTRIES, STEP_ENTRIES, Pace, missing_in_steps
from .pins import Pin, Pins
from .stores.interface import BlobStore, put_incoming
from .tree_building import TreeBuilder
from .uploads import Upload, Uploads

T = TypeVar("T")

OUTPUTS_KEPT_SECONDS = 15 * 60
# Pins may fill this share of the store. The rest is left for outputs and uploads.
PINNED_SHARE_MAX = 0.9
# Most results have no more than this, and checking those in steps would take twice as long.
_FEW_FILES = 8
_UNPACED_BYTES_MAX = 32 * KIB


class OpenAction(NamedTuple):
    """Holds an Action and its Command. `command` is shared between actions, so do not change it."""

    digest: Digest
    action: re_pb.Action
    action_bytes: bytes
    command: re_pb.Command
    command_digest: Digest


@dataclass(frozen=True, slots=True)
class Usage:
    blobs: int
    bytes: int
    max_bytes: int
    pinned_bytes: int
    evicted: int


def _stored(digests: Iterable[Digest]) -> list[Digest]:
    """Leaves out the empty blob, which is never stored."""
    return [digest for digest in digests if digest.size or not digest.is_empty]


def _end_of_range(digest: Digest, offset: int, limit: int) -> int:
    if not 0 <= offset <= digest.size:
        raise OutOfRange(f"offset {offset} is outside blob {digest}")
    if limit < 0:
        raise BadRequest(f"the read limit is {limit}; it is 0 for no limit, or more")
    return min(digest.size, offset + limit) if limit else digest.size


def _parse_action(digest: Digest, data: bytes) -> tuple[re_pb.Action, bytes]:
    try:
        return re_pb.Action.FromString(data), data
    except DecodeError:
        raise BadRequest(f"blob {digest} is not an Action message") from None


def _parse_command(digest: Digest, data: bytes) -> re_pb.Command:
    try:
        return re_pb.Command.FromString(data)
    except DecodeError:
        raise BadRequest(f"blob {digest} is not a Command message") from None


def _digest_field(action: re_pb.Action, field: str, function: Function) -> Digest:
    try:
        return Digest.from_proto(getattr(action, field), function)
    except BadRequest as error:
        raise BadRequest(f"the Action's {field} is not valid: {error}") from None


def _streams(result: re_pb.ActionResult) -> list[re_pb.Digest]:
    return [digest for digest in (result.stdout_digest, result.stderr_digest) if digest.hash or digest.size_bytes]


def _few_outputs(result: re_pb.ActionResult, function: Function) -> list[Digest] | None:
    """Returns all the stored blobs that `result` refers to, unless finding them has to go in steps."""
    if len(files := result.output_files) > _FEW_FILES or result.output_directories:
        return None
    named = _streams(result) + [file.digest for file in files]
    return _stored({Digest.from_proto(digest, function): None for digest in named}) if named else []


class Storage:
    """Made by `open_storage`. Every lookup counts as a use of the blob, and the empty blob is always present."""

    def __init__(self, store: BlobStore, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._store, self._catalog = store, store.catalog
        self._disk_bytes = 0
        self._messages = MessageReader(store)
        self._fresh = FreshBlobs(self._messages)
        self._uploads = Uploads(store.incoming, self.write_incoming, max_bytes)
        self._turns = asyncio.Lock()
        self._pins = Pins(store.catalog, self._messages, self._turns)
        self.trees = TreeBuilder(self._messages, self.write_verified, self._turns)
        self._evictor = Evictor(store.catalog, max_bytes, self._pins)
        self._commands: LruCache[Digest, re_pb.Command] = LruCache(8 * MIB)

    # Eviction and upkeep

    def start_evicting(self) -> None:
        """Until this call nothing is evicted and no pin is refused, so that a restart can restore its pins first."""
        self._evictor.set_active(True)

    def stop_evicting(self) -> None:
        """Pins remain until they are released, but they protect nothing, because another replica may be evicting."""
        self._evictor.set_active(False)
        self._pins.doubt()

    def usage(self) -> Usage:
        catalog, evictor = self._catalog, self._evictor
        return Usage(catalog.blobs, catalog.size, evictor.max_bytes, self._pins.size, evictor.evicted)

    async def maintain(self) -> None:
        """Runs for ever. It evicts when the store is too full, and drops broken uploads that nobody resumed."""
        async with background(self._evictor.watch()):
            while True:
                await asyncio.sleep(10)
                self._uploads.expire()

    async def aclose(self) -> None:
        await self._uploads.close()

    # Reading

    def blobs_by_use(self) -> AsyncIterator[list[CatalogEntry]]:
        """Lists all blobs a page at a time, least recently used first."""
        return pages_by_use(self._catalog)

    async def missing(self, digests: Iterable[Digest]) -> list[Digest]:
        return await self._catalog.missing(_stored(digests))

    @property
    def removals(self) -> int:
        return self._catalog.removals

    def use_found(self, digests: Collection[Digest]) -> bool:
        """Spares blobs that were found since `removals` last changed a second lookup. Returns whether it could."""
        return self._catalog.use_found(digests)

    async def find_by_hash(self, hash_: str, function: Function) -> Digest | None:
        """For a caller that does not know the blob's size. This does not count as a use."""
        return next(iter(await self._catalog.with_hash(hash_, function)), None)

    async def read_many(self, digests: Collection[Digest]) -> dict[Digest, bytes]:
        """Returns the blobs that are present. The caller bounds their total size."""
        stored = _stored(digests)
        found = await self._store.get(stored)
        return found | dict.fromkeys(EMPTY.values(), b"") if len(stored) < len(digests) else found

    async def read(self, digest: Digest, offset: int = 0, limit: int = 0) -> bytes:
        """Like `stream`, for a blob that is small enough to hold whole."""
        end = _end_of_range(digest, offset, limit)
        if digest.is_empty:
            return b""
        if not (found := await self._store.get([digest])):
            raise MissingBlobs([digest])
        return found[digest][offset:end]

    async def stream(
        self, digest: Digest, offset: int = 0, limit: int = 0, has_room: HasRoom = any_room
    ) -> AsyncGenerator[bytes]:
        """Yields at most `limit` bytes from `offset` on, or raises `MissingBlobs`. A limit of 0 means all."""
        if digest.size > SMALL_BYTES_MAX:
            end = _end_of_range(digest, offset, limit)
            async with contextlib.aclosing(self._store.stream(digest, offset, end, has_room)) as chunks:
                async for chunk in chunks:
                    yield chunk
        elif data := await self.read(digest, offset, limit):
            yield data

    # Writing

    def check_size(self, digest: Digest) -> None:
        """Refuses a blob that could never be stored."""
        if digest.size > BLOB_BYTES_MAX:
            raise BadRequest(f"blob {digest} is over the limit of {format_size(BLOB_BYTES_MAX)}")
        self._evictor.check_fits(digest)
        if digest.size > self._disk_bytes:
            with contextlib.suppress(OSError):
                # It is measured again before each refusal, because a disk can be enlarged. Some report no size.
                self._disk_bytes = shutil.disk_usage(self._store.incoming).total or BLOB_BYTES_MAX
                if digest.size > self._disk_bytes:
                    size = format_size(self._disk_bytes)
                    raise NeverFits(f"blob {digest} is larger than the server's whole disk, {size}: enlarge it")

    async def write(self, data: bytes, function: Function) -> Digest:
        small = len(data) <= SMALL_BYTES_MAX
        digest = Digest.of(data, function) if small else await asyncio.to_thread(Digest.of, data, function)
        self.check_size(digest)
        await self.write_verified({digest: data})
        return digest

    async def write_verified(self, blobs: Mapping[Digest, bytes], purpose_of: PurposeOf = ordinary) -> None:
        """Stores blobs whose digests the caller has checked."""
        # Blobs that are present already must not cause others to be evicted.
        if self._evictor.is_tight(sum(map(len, blobs.values())), len(blobs)):
            blobs = {digest: blobs[digest] for digest in await self.missing(blobs)}
        if blobs := {digest: data for digest, data in blobs.items() if data}:
            with await self._evictor.room_for(blobs, purpose_of):
                await self._store.put(blobs)
            self._fresh.remember(blobs)

    def new_incoming(self, digest: Digest) -> IncomingBlob:
        """Returns a place to collect a blob for `write_incoming`. The caller discards it afterwards."""
        return IncomingBlob(digest, self._store.incoming)

    async def write_incoming(self, blob: IncomingBlob, purpose_of: PurposeOf = ordinary) -> None:
        """Stores a blob that the caller has verified."""
        if await self.missing([blob.digest]):
            with await self._evictor.room_for([blob.digest], purpose_of):
                await put_incoming(self._store, blob)

    def open_upload(
        self, resource: Resource, offset: int, budget: Budget, holder: Holder
    ) -> contextlib.AbstractAsyncContextManager[Upload]:
        """Starts a streamed upload at offset 0, or resumes a broken one at a later offset."""
        return self._uploads.open(resource, offset, budget, holder)

    async def finish_upload(self, upload: Upload, last_data: bytes, purpose_of: PurposeOf = ordinary) -> None:
        """Verifies and stores the blob. This goes through even if the caller is cancelled."""
        await self._uploads.finish(upload, last_data, purpose_of)

    async def upload_progress(self, resource: Resource) -> int:
        """Returns the offset at which an upload can be resumed, which is 0 for an unknown one."""
        return await self._uploads.progress(resource)

    async def check(self, digests: Iterable[Digest]) -> list[Digest]:
        """Hashes the stored copies and drops the damaged ones. Returns the blobs that are now absent."""
        return await self._store.check(_stored(dict.fromkeys(digests)))

    # Actions and their results

    def take_for_lease(self, command: Digest, root: Digest) -> list[bytes]:
        """Returns the blobs of an action that are worth sending with its lease, and are in memory. It never waits."""
        return self._fresh.take_for(command, root)

    async def parse_messages(
        self, digests: Collection[Digest], parse: Callable[[Digest, bytes], T], kind: str
    ) -> dict[Digest, T]:
        """Reads and hashes blobs that hold messages of type `kind`, and leaves out the missing and the damaged."""
        return await self._messages.parse(digests, parse, kind, Pace(self._turns))

    async def _parse_message(self, digest: Digest, parse: Callable[[Digest, bytes], T], kind: str) -> T | None:
        """Like `parse_messages`, for one. A small one is not worth pacing."""
        if digest.size > _UNPACED_BYTES_MAX:
            return (await self.parse_messages([digest], parse, kind)).get(digest)
        data = (await self._messages.read_intact([digest], kind)).get(digest)
        return None if data is None else parse(digest, data)

    async def open_action(self, digest: Digest) -> OpenAction:
        """Reads an Action and its Command. If the Command is missing, the error lists the missing inputs too."""
        if not (read := await self._parse_message(digest, _parse_action, "Action")):
            raise MissingBlobs([digest])
        action, data = read
        command_digest = _digest_field(action, "command_digest", digest.function)
        if (command := self._commands.get(command_digest)) is None:
            command = await self._parse_message(command_digest, _parse_command, "Command")
            if command is None:
                raise MissingBlobs([command_digest, *await self._missing_inputs(action, digest.function)])
            self._commands.put(command_digest, command, 2 * command_digest.size + 1500)
        return OpenAction(digest, action, data, command, command_digest)

    async def _missing_inputs(self, action: re_pb.Action, function: Function) -> list[Digest]:
        root, pace = _digest_field(action, "input_root_digest", function), Pace(self._turns)
        directories, missing = await self._messages.walk({root: ""}, pace)
        return missing + await missing_in_steps(self._catalog, blobs_of(directories), pace)

    async def pin_inputs(self, opened: OpenAction) -> Pin:
        """Protects the Action, its Command and its input tree from eviction until `release` is called."""
        root = _digest_field(opened.action, "input_root_digest", opened.digest.function)
        return await self.pin_tree(root, (opened.digest, opened.command_digest))

    async def pin_tree(self, root: Digest, blobs: tuple[Digest, ...] = ()) -> Pin:
        bytes_max = int(self._evictor.max_bytes * PINNED_SHARE_MAX) if self._evictor.active else None
        return await self._pins.pin(root, blobs, bytes_max)

    def release(self, pin: Pin) -> None:
        self._pins.release(pin)

    def has_outputs_at_hand(self, result: re_pb.ActionResult, function: Function) -> bool:
        """Does what `missing_outputs` does, if memory alone shows that none is missing. Returns whether it did."""
        few = _few_outputs(result, function)
        return few is not None and self._catalog.use_if_known(few, OUTPUTS_KEPT_SECONDS)

    async def missing_outputs(self, result: re_pb.ActionResult, function: Function) -> list[Digest]:
        """Returns the blobs that `result` refers to and the store lacks. The rest are kept for OUTPUTS_KEPT_SECONDS."""
        if (few := _few_outputs(result, function)) is not None:
            return await self._catalog.missing(few, OUTPUTS_KEPT_SECONDS)
        files, pace = result.output_files, Pace(self._turns)
        needed: list[Iterable[Digest]] = [[Digest.from_proto(digest, function) for digest in _streams(result)]]
        for start in range(0, len(files), STEP_ENTRIES):
            needed.append(
                some := digests_from_protos([f.digest for f in files[start : start + STEP_ENTRIES]], function)
            )
            if pace.is_due(len(some)):
                await pace.pause()
        missing: list[Digest] = []
        roots, trees = {}, set()
        for directory in result.output_directories:
            if directory.HasField("root_directory_digest"):
                roots[Digest.from_proto(directory.root_directory_digest, function)] = directory.path
            if directory.HasField("tree_digest") or not directory.HasField("root_directory_digest"):
                trees.add(Digest.from_proto(directory.tree_digest, function))
            if pace.is_due(DIRECTORY_ENTRIES):
                await pace.pause()
        for tree in trees:
            if (listed := await self._messages.tree_files(tree, pace)) is None:
                missing.append(tree)
            else:
                needed += [tree], listed
        if roots:
            directories, absent = await self._messages.walk(roots, pace)
            missing += absent
            needed.append(blobs_of(directories))
        absent = await missing_in_steps(self._catalog, chain.from_iterable(needed), pace, OUTPUTS_KEPT_SECONDS)
        return list(dict.fromkeys(missing + absent)) if missing else absent

    async def inline(
        self,
        result: re_pb.ActionResult,
        function: Function,
        *,
        stdout: bool,
        stderr: bool,
        files: Sequence[str],
        reserve: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        """Copies the requested outputs into `result`, as long as it still fits a client's default message size.

        `reserve` is awaited with the size that the result will have, before anything is read.
        """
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
        if reserve:
            await reserve(BATCH_BYTES_MAX - room)
        found = await self.read_many({digest for _, _, digest in chosen})
        for message, field, blob in chosen:
            setattr(message, field, found.get(blob, b""))
