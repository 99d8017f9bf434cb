"""What the rest of the store needs of a database, and the threads that keep it off the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
ROWS_PER_STATEMENT = 256


class Session(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Runs one statement, with `?` for each parameter, and returns its rows."""


class Database(Protocol):
    """Raises `Exhausted` for a full disk, and `Unavailable` while the database is away."""

    def read(self, work: Callable[[Session], T]) -> "asyncio.Future[T]": ...

    def write(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        """One transaction. Writes happen in the order of the calls."""

    def append(self, number: int, entry: bytes) -> "asyncio.Future[Any]":
        """Commits one journal entry. Safe to repeat."""

    async def close(self) -> None: ...


def insert(session: Session, table: str, rows: Sequence[Sequence[Any]], on_conflict: str = "") -> None:
    """Many rows to a statement: each statement costs a round trip, or a wait for the GIL."""
    start = 0
    while left := len(rows) - start:
        # Powers of two, so that the few distinct statements stay prepared.
        size = min(1 << left.bit_length() - 1, ROWS_PER_STATEMENT)
        values = ",".join([f"({','.join('?' * len(rows[0]))})"] * size)
        parameters = [value for row in rows[start : start + size] for value in row]
        session.execute(f"INSERT INTO {table} VALUES {values} {on_conflict}", parameters)
        start += size


def listed(numbers: Iterable[int]) -> str:
    """For `IN`. There is no limit on these, as there is on parameters."""
    return "(" + (",".join(f"{number:d}" for number in numbers) or "NULL") + ")"


class Connection(Protocol):
    def run(self, work: Callable[[Session], T]) -> T: ...
    def close(self) -> None: ...


class Threads:
    """Each thread has its own connection. Costs a third of what `run_in_executor` does, which shows in each commit."""

    def __init__(self, name: str, connections: Sequence[Connection]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[tuple[Callable[[Session], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._serve, args=[c], name=name, daemon=True) for c in connections]
        for thread in self._threads:
            thread.start()

    def run(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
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
                self._loop.call_soon_threadsafe(_resolve, item[1], result, error)
            del item, result, error
        connection.close()

    async def close(self, patience_seconds: float | None = None) -> None:
        for _ in self._threads:
            self._queue.put(None)
        await asyncio.gather(*(asyncio.to_thread(thread.join, patience_seconds) for thread in self._threads))


def _resolve(future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
