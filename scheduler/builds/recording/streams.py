"""Takes a stream of events in batches, and acknowledges each event once it is committed."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from ....common.errors import Exhausted
from ....common.limits import KIB
from ....common.tasks import detach
from ....protos import publish_build_event_pb2 as bes
from ...database.connections import Database
from ..idle_turns import IdleTurns
from .recorder import HEARD_FOR_SECONDS, Recorder, Sender

STREAMS_MAX = 2000
BATCH_EVENTS_MAX, BATCH_BYTES_MAX = 100, 128 * KIB
# An event waits this long for others to share its commit.
GATHER_SECONDS = 0.05
# About what it costs to receive and acknowledge one event.
_EVENT_SECONDS = 50e-6

Requests = AsyncIterator[bes.PublishBuildToolEventStreamRequest]


class _Inbox:
    """The events that are not acknowledged yet. Reading stops while it is full, which holds the client back."""

    def __init__(self, first: bes.OrderedBuildEvent) -> None:
        self.events, self._size = [first], first.ByteSize()
        self._has_room, self._has_events, self._is_due = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def fill(self, requests: Requests) -> None:
        try:
            while True:
                while len(self.events) >= BATCH_EVENTS_MAX or self._size >= BATCH_BYTES_MAX:
                    self._is_due.set()
                    self._has_room.clear()
                    await self._has_room.wait()
                if (request := await anext(requests, None)) is None:
                    return
                self.events.append(event := request.ordered_build_event)
                self._size += event.ByteSize()
                self._has_events.set()
                if event.event.HasField("component_stream_finished"):
                    self._is_due.set()
                del request, event
        finally:
            self._has_events.set()
            self._is_due.set()

    async def wait(self, seconds: float) -> None:
        """Returns when a batch is due, or after that long without any event."""
        with contextlib.suppress(TimeoutError):
            if not self.events:
                await asyncio.wait_for(self._has_events.wait(), seconds)
            if not self._is_due.is_set():
                await asyncio.wait_for(self._is_due.wait(), GATHER_SECONDS)

    def drop(self, count: int) -> None:
        del self.events[:count]
        self._size = sum(event.ByteSize() for event in self.events)
        self._has_events.clear()
        self._is_due.clear()
        self._has_room.set()


class Streams:
    def __init__(self, database: Database, turns: IdleTurns) -> None:
        self._database, self._turns, self._open = database, turns, 0

    async def record(self, sender: Sender, first: bes.OrderedBuildEvent, rest: Requests) -> AsyncGenerator[int]:
        """Yields the number of each event that may be acknowledged."""
        if self._open >= STREAMS_MAX:
            raise Exhausted(f"this server is recording {STREAMS_MAX:,} builds, which is the limit: try again")
        recorder, inbox = Recorder(self._database, self._turns, sender), _Inbox(first)
        del first
        await recorder.open()
        reading = detach(inbox.fill(rest))
        self._open += 1
        try:
            while inbox.events or not reading.done():
                await inbox.wait(HEARD_FOR_SECONDS / 3)
                numbers = [event.sequence_number for event in inbox.events]
                await recorder.add(list(inbox.events))
                for number in numbers:
                    yield number
                await self._turns.wait(len(numbers) * _EVENT_SECONDS)
                inbox.drop(len(numbers))
            reading.result()
        finally:
            self._open -= 1
            reading.cancel()
            detach(recorder.vouch(0))
