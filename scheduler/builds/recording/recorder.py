"""Applies one build's events to its record, a batch at a time, and stores each batch in one transaction."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from ....common.errors import Denied, Exhausted, MatchyardError
from ....common.text import clip
from ....protos import build_event_stream_pb2 as bep
from ....protos import publish_build_event_pb2 as bes
from ....protos.build_records_pb2 import BuildRecord
from ....protos.builds_pb2 import Build, BuildDetails
from ...database.builds import rows
from ...database.builds.rows import BuildRow, Item, Kind
from ...database.connections import Database, Session
from ...database.job_index import label
from ..idle_turns import IdleTurns
from ..tool_text import plain_label
from . import console, overall, targets, tests
from .draft import Draft

T = TypeVar("T")

# A build counts as disconnected once its server has not vouched for it for this long.
HEARD_FOR_SECONDS = 60.0
STEP_SECONDS = 0.004
FULL_DISK_PAUSE_SECONDS = 1.0

# One that is a generator yields wherever it may be paused.
_HANDLERS: dict[str | None, Sequence[Callable[[Draft, bep.BuildEvent], Iterator[None] | None]]] = {
    "started": [overall.on_started],
    "expanded": [overall.on_expanded],
    "structured_command_line": [overall.on_command_line],
    "options_parsed": [overall.on_options],
    "workspace_status": [overall.on_workspace_status],
    "build_metadata": [overall.on_metadata],
    "finished": [overall.on_finished],
    "build_metrics": [overall.on_metrics],
    "build_tool_logs": [overall.on_logs],
    "configured": [targets.on_configured],
    "completed": [targets.on_completed],
    "named_set_of_files": [targets.on_file_set],
    "action": [targets.on_action],
    "test_result": [tests.on_result],
    "test_summary": [tests.on_summary],
    "aborted": [overall.on_expanded, targets.on_aborted, tests.on_aborted],
}
_ITEM_KINDS = {
    "target_configured": Kind.TARGET,
    "target_completed": Kind.TARGET,
    "test_result": Kind.TEST,
    "test_summary": Kind.TEST,
}


class Sender(NamedTuple):
    instance: str
    stream: bes.StreamId
    writer: str  # The authenticated user, if there is one.
    token: str


class Recorder:
    def __init__(self, database: Database, turns: IdleTurns, sender: Sender) -> None:
        self._database, self._turns, self._sender = database, turns, sender
        self._key = rows.build_key(sender.instance, sender.stream.invocation_id)
        self._last_number = 0
        self._is_own = True

    async def open(self) -> None:
        """Takes the build up where an earlier stream has left it, if there was one."""
        sender, key = self._sender, self._key
        row, details = await self._database.read(
            lambda session: (rows.get(session, key), rows.get_items(session, key, Kind.DETAILS, [b""]))
        )
        if row:
            record, self._last_number = BuildRecord.FromString(row.record), row.last_number
        else:
            build = Build(id=sender.stream.invocation_id, instance_name=sender.instance, user=sender.writer)
            build.status, build.has_events, build.started_at = Build.RUNNING, True, time.time()
            record = BuildRecord(build=build, tool_build_id=sender.stream.build_id, writer=sender.writer)
            record.salt = secrets.token_bytes(16)
        if record.writer != sender.writer:
            raise Denied(f"the build {clip(record.build.id)} is another user's: choose another --invocation_id")
        self._draft = Draft(record, BuildDetails.FromString(details.get(b"", b"")))
        self._draft.secrets.learn("authorization", sender.token)
        if row and record.tool_build_id != sender.stream.build_id:
            # Refusing the events would fail a good build.
            self._is_own = False
            if row.heard_until < time.time():  # Otherwise the record is still another stream's to write.
                self._draft.note("A later build had the same invocation id. Its events are left out.")
                await self._store(self._last_number)

    async def add(self, batch: Sequence[bes.OrderedBuildEvent]) -> None:
        """Returns once the events are committed. Those that are repeats change nothing."""
        draft, number = self._draft, self._last_number
        if not self._is_own or draft.record.has_ended:
            return
        events, is_last = [], False
        for sent in batch:
            if sent.sequence_number > number:
                if sent.sequence_number > number + 1:
                    draft.note("Some events never arrived, so this record may be incomplete.")
                number, is_last = sent.sequence_number, sent.event.HasField("component_stream_finished")
                try:
                    events.append(bep.BuildEvent.FromString(sent.event.bazel_event.value))
                except DecodeError:
                    draft.note("Some events could not be read, and are left out.")
        if not events and number == self._last_number:
            await self.vouch()
            return
        await self._load_items(events)
        await self._in_steps(self._apply(events))
        if is_last:
            overall.on_end_of_stream(draft)
        await self._store(number)

    async def _load_items(self, events: Sequence[bep.BuildEvent]) -> None:
        names: dict[Kind, set[bytes]] = {Kind.TARGET: set(), Kind.TEST: set(), Kind.CONSOLE_TAIL: set()}
        for event in events:
            if kind := _ITEM_KINDS.get(which := event.id.WhichOneof("id") or ""):
                names[kind].add(plain_label(getattr(event.id, which).label).encode())
            if event.HasField("progress"):
                names[Kind.CONSOLE_TAIL].add(b"")
        self._draft.stored |= await self._database.read(partial(_get_items, self._key, names))

    def _apply(self, events: Sequence[bep.BuildEvent]) -> Iterator[None]:
        """The console comes last, so that it loses the secrets that the other events reveal."""
        texts: list[str] = []
        for event in events:
            payload = event.WhichOneof("payload")
            if payload == "progress":
                texts += event.progress.stderr, event.progress.stdout
            for handler in _HANDLERS.get(payload, ()):
                yield from handler(self._draft, event) or ()
            yield
        for text in console.steps("".join(texts)):
            console.add(self._draft, text)
            yield

    async def _in_steps(self, work: Iterator[None]) -> None:
        started = time.thread_time()
        for _ in work:
            if (worked := time.thread_time() - started) > STEP_SECONDS:
                await self._turns.wait(worked)
                started = time.thread_time()
        await self._turns.wait(time.thread_time() - started)

    async def _store(self, number: int) -> None:
        draft, build, record = self._draft, self._draft.build, self._draft.record
        items = list(draft.changed.values())
        if draft.has_new_details:
            items.append(Item(Kind.DETAILS, b"", draft.details.SerializeToString()))
            record.sizes[Kind.DETAILS] = len(items[-1].record)
        record.secret_words[:] = [] if record.has_ended else draft.secrets.words
        if record.has_ended:
            record.salt = b""
        data = record.SerializeToString()
        row = BuildRow(
            key=self._key,
            name=label("group", build.id),
            instance=label("instance", build.instance_name),
            user=label("user", build.user),
            branch=label("branch", build.branch),
            commit=build.commit.lower().encode(),
            status=build.status,
            started_at=build.started_at,
            heard_until=time.time() + HEARD_FOR_SECONDS if self._is_own and not record.has_ended else 0,
            last_number=number,
            size=sum(record.sizes.values()) + len(data) + 200,
            record=data,
        )
        await self._write(lambda session: rows.store(session, row, self._last_number, items))
        self._last_number, draft.has_new_details, draft.changed, draft.stored = number, False, {}, {}

    async def _write(self, work: Callable[[Session], T]) -> T:
        """A full disk holds the events up. A refusal would fail the build within seconds."""
        while True:
            with contextlib.suppress(Exhausted):
                return await self._database.write(work)
            await asyncio.sleep(FULL_DISK_PAUSE_SECONDS)

    async def vouch(self, seconds: float = HEARD_FOR_SECONDS) -> None:
        """Says for how much longer the build counts as connected."""
        if self._is_own and self._last_number and not self._draft.record.has_ended:
            work = partial(
                rows.set_heard_until, key=self._key, last_number=self._last_number, moment=time.time() + seconds
            )
            with contextlib.suppress(MatchyardError):
                await self._database.write(work)


def _get_items(key: int, names: dict[Kind, set[bytes]], session: Session) -> dict[tuple[Kind, bytes], bytes]:
    return {
        (kind, name): record
        for kind, some in names.items()
        for name, record in rows.get_items(session, key, kind, some).items()
    }
