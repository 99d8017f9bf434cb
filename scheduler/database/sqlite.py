"""The scheduler's embedded database, which is one SQLite file in WAL mode."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ...common.errors import Exhausted, MatchyardError, SetupError, Unavailable
from ...common.sql.sqlite import check_sqlite
from ...common.sql.sqlite_file import SqliteFile, is_damage
from ...common.sql.threads import ConnectionThreads
from ...common.tasks import detach
from . import schema
from .connections import Session

log = logging.getLogger(__name__)

T = TypeVar("T")
FILE_NAME = "matchyard.sqlite"
READERS = 3
BUSY_SECONDS = 30
PAGES_FREED_PER_STEP = 512
LOG_TRIES, LOG_TRIED_EVERY_SECONDS = 20, 0.1
_INCREMENTAL = 2
_CURE = (
    "stop the server, and restore that file from a backup, or remove it and its -wal file to start without its jobs, "
    "tokens and cached results"
)

_TYPES = {"key": "INTEGER PRIMARY KEY", "serial": "INTEGER PRIMARY KEY", "bytes": "BLOB", "clustered": "WITHOUT ROWID"}


class _Connection:
    def __init__(self, path: Path, file: SqliteFile, *, fsync: bool) -> None:
        self._file = file
        self._db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        self.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        # Commits wait while the log is copied into the database, so that is done less often than by default.
        self.execute("PRAGMA wal_autocheckpoint = 4000")
        self.execute("PRAGMA journal_size_limit = 67108864")

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._db.execute(sql, parameters).fetchall()

    def run(self, work: Callable[[Session], T]) -> T:
        try:
            return work(self)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_ERROR:
                self._file.check()  # In a file that has been overwritten, a missing table is no bug of ours.
                raise
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise Exhausted("the server's disk is full: free some room, and it will carry on") from None
            raise Unavailable(f"the server cannot use its database: {error}") from None
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            raise self._file.damaged(error) from None
        finally:
            if self._db.in_transaction:
                self._db.rollback()

    def close(self) -> None:
        self._db.close()


def _in_transaction(session: Session, work: Callable[[Session], T]) -> T:
    session.execute("BEGIN IMMEDIATE")
    result = work(session)
    session.execute("COMMIT")
    return result


def _prepare(session: Session, place: str, may_upgrade: bool) -> None:
    def upgrade(session: Session) -> None:
        [(found,)] = session.execute("PRAGMA user_version")
        schema.upgrade(session, found, _TYPES)
        session.execute(f"PRAGMA user_version = {schema.VERSION}")

    [(found,)] = session.execute("PRAGMA user_version")
    schema.check_version(found, place)
    if not found:
        session.execute("PRAGMA auto_vacuum = INCREMENTAL")
    session.execute("PRAGMA journal_mode = WAL")
    if found < schema.VERSION and (may_upgrade or not found):
        _in_transaction(session, upgrade)
    if may_upgrade and session.execute("PRAGMA auto_vacuum") != [(_INCREMENTAL,)]:
        _rewrite(session)


def _rewrite(session: Session) -> None:
    """A file of the first format cannot shrink until it has been written afresh, which is one transaction."""
    log.info("rewriting %s once, so that it can shrink", FILE_NAME)
    try:
        session.execute("PRAGMA auto_vacuum = INCREMENTAL")
        session.execute("VACUUM")
    except sqlite3.OperationalError as error:
        log.warning("%s cannot shrink until a start has room to rewrite it: %s", FILE_NAME, error)
    _empty_log(session)


def _free_pages(session: Session) -> bool:
    """Moves some pages from the file's end into its gaps. Returns whether there may be more."""
    [(before,)] = session.execute("PRAGMA freelist_count")
    session.execute(f"PRAGMA incremental_vacuum({PAGES_FREED_PER_STEP})")
    return session.execute("PRAGMA freelist_count") != [(before,)]


def _empty_log(session: Session) -> bool:
    """Both files shrink only now. Returns false if a query is in the way, rather than have commits wait for it."""
    session.execute("PRAGMA busy_timeout = 0")
    try:
        return not session.execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
    finally:
        session.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")


def _connect(path: Path, file: SqliteFile, fsync: bool, may_upgrade: bool) -> list[_Connection]:
    check_sqlite()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        writer = _Connection(path, file, fsync=fsync)
        writer.run(lambda session: _prepare(session, str(path), may_upgrade))
        writer.run(lambda session: session.execute("PRAGMA user_version"))  # This opens the write-ahead log.
        file.note_opened()
        return [writer, *(_Connection(path, file, fsync=fsync) for _ in range(READERS))]
    except SetupError:
        raise
    except (sqlite3.DatabaseError, MatchyardError) as error:
        file.close()
        # A connection reads the schema as it is made.
        is_damaged = isinstance(error, sqlite3.DatabaseError) and is_damage(error)
        cause = f"{FILE_NAME} is damaged ({error}): {_CURE}" if is_damaged else error
        raise SetupError(f"cannot open {path}: {cause}") from None


class Sqlite:
    """A `Database` with one thread that writes and several that read."""

    def __init__(self, connections: Sequence[_Connection], file: SqliteFile) -> None:
        self._file, self._watching = file, detach(file.watch(self._verify_if_overwritten))
        self._writer = ConnectionThreads("store-writer", connections[:1], file.confirm)
        self._last_write: asyncio.Future[Any] | None = None
        self._readers = ConnectionThreads("store-reader", connections[1:])

    @classmethod
    async def open(cls, folder: Path, *, fsync: bool = False, may_upgrade: bool = True) -> "Sqlite":
        file = SqliteFile(path := folder / FILE_NAME, FILE_NAME, _CURE)
        return cls(await asyncio.to_thread(_connect, path, file, fsync, may_upgrade), file)

    def read(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        return self._readers.run(work)

    def write(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        def checked(session: Session) -> T:
            self._file.check()
            return _in_transaction(session, work)

        return self._run_write(checked)

    def append(self, number: int, entry: bytes) -> "asyncio.Future[Any]":
        return self._run_write(lambda session: session.execute("REPLACE INTO journal VALUES (?, ?)", (number, entry)))

    async def shrink(self, *, is_asked: bool = False) -> None:
        while await self._run_write(_free_pages):
            pass
        for _ in range(LOG_TRIES):
            if await self._run_write(_empty_log):
                return
            await asyncio.sleep(LOG_TRIED_EVERY_SECONDS)

    def _run_write(self, work: Callable[[Session], T]) -> "asyncio.Future[T]":
        self._verify_if_overwritten()
        self._last_write = future = self._writer.run(work)
        return future

    def _verify_if_overwritten(self) -> None:
        """A file that is copied over ours keeps our inode, and SQLite goes on from the pages that it has cached."""
        if (not self._last_write or self._last_write.done()) and self._file.has_been_written():
            self._last_write = self._writer.run(lambda session: self._file.verify(session, schema.VERSION))
            self._last_write.add_done_callback(lambda done: done.exception())

    async def close(self) -> None:
        self._watching.cancel()
        await self._readers.close()
        await self._writer.close()
        self._file.close()
