"""The interface that SQLite and PostgreSQL both offer to the scheduler, and helpers for writing statements."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol, TypeVar

from ...common.sql.threads import Session, listed

__all__ = ["Database", "Session", "insert", "listed"]

T = TypeVar("T")
ROWS_PER_STATEMENT = 256


class Database(Protocol):
    """Each call raises `Exhausted` if the disk is full, and `Unavailable` while the database cannot be reached."""

    def read(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        """Runs `work` on one of several threads, outside any transaction."""

    def write(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        """Runs `work` in one transaction. Writes happen in the order of the calls."""

    def append(self, number: int, entry: bytes) -> "asyncio.Future[Any]":
        """Commits one journal entry. It is safe to repeat the call."""

    async def shrink(self, *, is_asked: bool = False) -> None:
        """Gives the room of deleted rows back to the file system, as far as that can be done while commits go on.

        Unless a user has asked for it, a database that does so by itself is left to it.
        """

    async def close(self) -> None: ...


def insert(session: Session, table: str, rows: Sequence[Sequence[Any]], on_conflict: str = "") -> None:
    """Inserts many rows with each statement, because a statement costs a round trip or a wait for the GIL."""
    start = 0
    while left := len(rows) - start:
        # Row counts are powers of two, so that there are few distinct statements and they stay prepared.
        size = min(1 << left.bit_length() - 1, ROWS_PER_STATEMENT)
        values = ",".join([f"({','.join('?' * len(rows[0]))})"] * size)
        parameters = list(chain.from_iterable(rows[start : start + size]))
        session.execute(f"INSERT INTO {table} VALUES {values} {on_conflict}", parameters)
        start += size
