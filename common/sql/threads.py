"""Runs blocking database connections on threads of their own, so that no statement holds up the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from ..thread_policy import make_wait_their_turn

T = TypeVar("T")


class Session(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Runs one statement, with `?` for each parameter, and returns its rows."""


class Connection(Protocol):
    def run(self, work: Callable[[Session], T]) -> T:
        """Calls `work`, and turns the database's outages into a `MatchyardError`."""

    def close(self) -> None: ...


def listed(numbers: Iterable[int]) -> str:
    """Writes numbers as a list for `IN`. Databases limit the number of parameters, but not the length of a list."""
    return "(" + (",".join(f"{number:d}" for number in numbers) or "NULL") + ")"


class ConnectionThreads:
    """Gives each connection a thread. The threads take work from one queue, in order.

    A call costs 45 µs of CPU time, against 103 µs through `run_in_executor`, and every commit makes one.
    `confirm` runs on the event loop after each piece of work that succeeds, and fails it by raising.
    """

    def __init__(
        self, name: str, connections: Sequence[Connection], confirm: Callable[[], None] = lambda: None
    ) -> None:
        self._confirm = confirm
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[tuple[Callable[[Session], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._serve, args=[c], name=name, daemon=True) for c in connections]
        for thread in self._threads:
            thread.start()
        make_wait_their_turn(filter(None, (thread.native_id for thread in self._threads)))

    def run(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        """Queues `work`. It runs even if the future is cancelled."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue.put((work, future))
        return future

    def _serve(self, connection: Connection) -> None:
        while item := self._queue.get():
            result, error = None, None
            try:
                result = connection.run(item[0])
            except Exception as raised:
                error = raised
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._resolve, item[1], result, error)
            del item, result, error
        connection.close()

    async def close(self, patience_seconds: float | None = None) -> None:
        """Closes the connections after the queued work, and waits for that for at most `patience_seconds`."""
        for _ in self._threads:
            self._queue.put(None)
        await asyncio.gather(*(asyncio.to_thread(thread.join, patience_seconds) for thread in self._threads))

    def _resolve(self, future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
        if future.cancelled():
            return
        try:
            if error:
                raise error
            self._confirm()
        except Exception as raised:
            future.set_exception(raised)
        else:
            future.set_result(result)
