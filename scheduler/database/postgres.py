"""The scheduler's database in PostgreSQL.

It has the same tables as the embedded database, and one more row, which says which replica may write to them.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ...common.errors import SetupError
from ...common.sql.postgres import CLOSE_SECONDS, PostgresConnection, in_transaction, set_up
from ...common.sql.threads import ConnectionThreads
from . import schema
from .connections import Session
from .journal import Deposed

T = TypeVar("T")
READERS = 3

_TYPES = {
    "key": "BIGINT PRIMARY KEY",
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "bytes": "BYTEA",
    "clustered": "",
}
# `fence` is unique so that a takeover conflicts with the key lock that each write takes, while a renewal does not.
_LEADERSHIP = """CREATE TABLE leadership (
    fence BIGINT NOT NULL UNIQUE, expires_at TIMESTAMPTZ NOT NULL,
    address TEXT NOT NULL, certificate BYTEA NOT NULL, secret TEXT NOT NULL, blobs TEXT NOT NULL
)"""
_HOLDS_FENCE = "FROM leadership WHERE fence = ? FOR KEY SHARE"
_UPGRADE_LOCK = 0x6D61746368
# The first release's claim to schedule lasts this long, and another replica takes a free one within the second time.
_CLAIM_SECONDS, _TAKEOVER_SECONDS = 4.0, 1.0


def writer_name(fence: int) -> str:
    """Names the connection that writes under this fence, so that the next leader can find it and end it."""
    return f"matchyard fence {fence}"


def _connection(url: str, fence: int | None = None) -> PostgresConnection:
    # Lists of ids are written into statements, so only the inserts are worth preparing.
    if fence is None:
        return PostgresConnection(url, prepared="INSERT")
    # The leader may compute for a long time within a large write. If it has frozen, its successor ends the connection.
    return PostgresConnection(url, prepared="INSERT", name=writer_name(fence), idle_seconds=120)


def _check_unused(session: Session, found: int) -> None:
    """An older replica would go on reading the new tables, and take a large cached result for an empty one.

    If any is running, it renews its claim to schedule, or takes over from a claim that has run out.
    """
    left = "SELECT least(greatest(extract(epoch FROM expires_at) - extract(epoch FROM clock_timestamp()), 0), ?)"
    claim = "SELECT fence, expires_at::text FROM leadership"
    before = session.execute(claim)
    session.execute(f"SELECT pg_sleep(({left} FROM leadership)::float + ?)", [_CLAIM_SECONDS, _TAKEOVER_SECONDS])
    if session.execute(claim) != before:
        raise SetupError(
            f"an older server is running on the PostgreSQL database, which has format {found} and needs an upgrade: "
            "stop every replica, and then start them again. Nothing was changed"
        )


def _upgrade(session: Session, *, may_upgrade: bool) -> None:
    session.execute(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})")
    if session.execute("SELECT to_regclass('store_format')") == [(None,)]:
        session.execute("CREATE TABLE store_format AS SELECT 0 AS version")
        session.execute(_LEADERSHIP)
        session.execute("INSERT INTO leadership VALUES (0, '-infinity', '', '', '', '')")
    [(found,)] = session.execute("SELECT version FROM store_format")
    schema.check_version(found, "the PostgreSQL database")
    if found < schema.VERSION and (may_upgrade or not found):
        if found:
            _check_unused(session, found)
        schema.upgrade(session, found, _TYPES)
        session.execute("UPDATE store_format SET version = ?", [schema.VERSION])


class Postgres:
    """A `Database`. If it is given a fence, a write raises `Deposed` once that fence is no longer the current one."""

    def __init__(self, url: str, fence: int | None = None, readers: int = READERS) -> None:
        self._url, self._fence = url, fence
        self._writer = ConnectionThreads("store-writer", [_connection(url, fence)])
        self._readers = ConnectionThreads("store-reader", [_connection(url) for _ in range(readers)])

    @classmethod
    async def open(cls, url: str, *, may_upgrade: bool = True) -> "Postgres":
        await set_up(url, partial(_upgrade, may_upgrade=may_upgrade), "the database at --store")
        return cls(url)

    def another(self, fence: int | None = None, readers: int = READERS) -> "Postgres":
        """Returns the same database with connections of its own."""
        return Postgres(self._url, fence, readers)

    def read(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        return self._readers.run(work)

    def write(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        def fenced(session: Session) -> T:
            if self._fence is not None:
                _check(session.execute(f"SELECT 1 {_HOLDS_FENCE}", [self._fence]))
            return work(session)

        return self._writer.run(lambda session: in_transaction(session, fenced))

    def append(self, number: int, entry: bytes) -> "asyncio.Future[Any]":
        # A single statement takes one round trip, and a replica that freezes cannot be left holding its lock.
        sql = (
            f"INSERT INTO journal SELECT ?, ? {_HOLDS_FENCE} "
            "ON CONFLICT (number) DO UPDATE SET entry = excluded.entry RETURNING 1"
        )
        return self._writer.run(lambda session: _check(session.execute(sql, [number, entry, self._fence])))

    async def shrink(self, *, is_asked: bool = False) -> None:
        if is_asked:
            await self.read(lambda session: session.execute("VACUUM jobs, job_labels, large_results, journal"))

    async def close(self) -> None:
        await asyncio.gather(self._readers.close(CLOSE_SECONDS), self._writer.close(CLOSE_SECONDS))


def _check(rows: list[Any]) -> None:
    if not rows:
        raise Deposed("another replica has taken over the scheduling: try again")
