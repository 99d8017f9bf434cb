"""PostgreSQL: the same tables as the embedded database, and the row that says which replica may write them."""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...common.errors import BadRequest, Exhausted, SetupError, Unavailable
from ...common.text import clip
from . import schema
from .connections import Session, Threads
from .journal import Deposed

T = TypeVar("T")
READERS = 3
CLOSE_SECONDS = 2.0

_TYPES = {
    "key": "BIGINT PRIMARY KEY",
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "bytes": "BYTEA",
    "clustered": "",
}
# `fence` is unique so that changing it conflicts with the key lock that each write takes, and renewing does not.
_LEADERSHIP = """CREATE TABLE leadership (
    fence BIGINT NOT NULL UNIQUE, expires_at TIMESTAMPTZ NOT NULL,
    address TEXT NOT NULL, certificate BYTEA NOT NULL, secret TEXT NOT NULL, blobs TEXT NOT NULL
)"""
_HOLDS_FENCE = "FROM leadership WHERE fence = ? FOR KEY SHARE"
_UPGRADE_LOCK = 0x6D61746368
# Unless the URL says otherwise, a database that has gone silent is given up on within seconds.
_DEFAULTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
}


def writer_name(fence: int) -> str:
    """How the connection that writes under this fence is listed, so that a successor can end it."""
    return f"matchyard fence {fence}"


class _Connection:
    """Connects when first used, and again after a failure."""

    def __init__(self, url: str, fence: int | None = None) -> None:
        name = "matchyard" if fence is None else writer_name(fence)
        # A scheduler may think for long within a large write. If it has frozen, its successor ends the connection.
        self._idle_seconds = 5 if fence is None else 120
        # Left to the database's own encoding, text would come back as bytes from SQL_ASCII, and not at all from some.
        self._options = _DEFAULTS | conninfo_to_dict(url) | {"application_name": name, "client_encoding": "UTF8"}
        self._db: psycopg.Connection[Any] | None = None
        self._statements = 0

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        assert self._db
        # Lists of ids are written into statements, so only the inserts are worth preparing.
        cursor = self._db.execute(sql.replace("?", "%s"), parameters or None, prepare=sql.startswith("INSERT"))
        self._statements += 1
        return cursor.fetchall() if cursor.description else []

    def run(self, work: Callable[[Session], T]) -> T:
        was_open, self._statements = self._db is not None, 0
        try:
            self._db = self._db or self._connect()
            return work(self)
        except psycopg.errors.DiskFull:
            raise Exhausted("PostgreSQL's disk is full: free some room, and the server will carry on") from None
        except psycopg.errors.UntranslatableCharacter as error:
            raise BadRequest(
                f"the PostgreSQL database cannot hold this name ({_brief(error)}): "
                "choose another, or use a database whose encoding is UTF8"
            ) from None
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            self.close()
            if was_open and not self._statements:
                return self.run(work)  # It broke while idle, perhaps long ago.
            raise Unavailable(f"PostgreSQL cannot be used just now: {_brief(error)}") from None
        finally:
            if self._db and self._db.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                self.close()

    def _connect(self) -> psycopg.Connection[Any]:
        db = psycopg.connect(autocommit=True, **self._options)  # type: ignore[arg-type]
        # The first frees the locks of a frozen replica. The others keep plans on the indexes that we chose.
        idle = f"SET idle_in_transaction_session_timeout = '{self._idle_seconds}s'"
        db.execute(f"{idle}; SET jit = off; SET enable_seqscan = off")
        return db

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def _brief(error: Exception) -> str:
    return clip(re.sub(r"\s+", " ", str(error).partition("\n")[0]), 300)


def _in_transaction(session: Session, work: Callable[[Session], T]) -> T:
    session.execute("BEGIN")
    result = work(session)
    session.execute("COMMIT")
    return result


def _upgrade(session: Session) -> None:
    session.execute(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})")
    if session.execute("SELECT to_regclass('store_format')") == [(None,)]:
        session.execute("CREATE TABLE store_format AS SELECT 0 AS version")
        session.execute(_LEADERSHIP)
        session.execute("INSERT INTO leadership VALUES (0, '-infinity', '', '', '', '')")
    [(found,)] = session.execute("SELECT version FROM store_format")
    schema.check_version(found, "the PostgreSQL database")
    if found < schema.VERSION:
        schema.upgrade(session, found, _TYPES)
        session.execute("UPDATE store_format SET version = ?", [schema.VERSION])


class Postgres:
    """With a fence, every write checks that the fence is still the current one, or else raises `Deposed`."""

    def __init__(self, url: str, fence: int | None = None, readers: int = READERS) -> None:
        self._url, self._fence = url, fence
        self._writer = Threads("store-writer", [_Connection(url, fence)])
        self._readers = Threads("store-reader", [_Connection(url) for _ in range(readers)])

    @classmethod
    async def open(cls, url: str) -> "Postgres":
        try:
            database = cls(url)
        except psycopg.ProgrammingError:
            # Its own message may quote the password.
            raise SetupError(
                "--store is not a valid URL: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
            ) from None
        try:
            await database.write(_upgrade)
        except BaseException as error:
            await database.close()
            if isinstance(error, psycopg.Error):
                raise SetupError(f"cannot set up the database at --store: {_brief(error)}") from None
            raise
        return database

    def another(self, fence: int | None = None, readers: int = READERS) -> "Postgres":
        """The same database, through connections of its own."""
        return Postgres(self._url, fence, readers)

    def read(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        return self._readers.run(work)

    def write(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        def fenced(session: Session) -> T:
            if self._fence is not None:
                _check(session.execute(f"SELECT 1 {_HOLDS_FENCE}", [self._fence]))
            return work(session)

        return self._writer.run(lambda session: _in_transaction(session, fenced))

    def append(self, number: int, entry: bytes) -> "asyncio.Future[Any]":
        # One statement: one round trip, and no lock is held while we are between statements.
        sql = (
            f"INSERT INTO journal SELECT ?, ? {_HOLDS_FENCE} "
            "ON CONFLICT (number) DO UPDATE SET entry = excluded.entry RETURNING 1"
        )
        return self._writer.run(lambda session: _check(session.execute(sql, [number, entry, self._fence])))

    async def close(self) -> None:
        await asyncio.gather(self._readers.close(CLOSE_SECONDS), self._writer.close(CLOSE_SECONDS))


def _check(rows: list[Any]) -> None:
    if not rows:
        raise Deposed("another replica has taken over the scheduling: try again")
