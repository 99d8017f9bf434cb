"""The record of which blobs are in a bucket, and its form for a single server.

Each upload goes to an object of its own, so deleting an evicted blob can never hit a fresh copy of it.
An object is *loose* from before its upload until it is recorded, and again from its eviction until it
is deleted. So whenever a server dies, no object is forgotten.
"""

import asyncio
import contextlib
import sqlite3
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from ..common.errors import SetupError
from .digests import Digest
from .sqlite_support import check_sqlite
from .store import Entry, disk_errors, now, pack_keys, unpack_key

T = TypeVar("T")

VERSION = 1
ROWS_MAX = 2000
# An upload has this long to be recorded; an hour later, its object is deleted.
UPLOAD_MICROSECONDS = 24 * 3600 * 10**6
GRACE_MICROSECONDS = 3600 * 10**6


class Copy(NamedTuple):
    """One upload of a blob. `serial` is random."""

    digest: Digest
    serial: int


class State(NamedTuple):
    identity: str
    blobs: int
    size: int
    losses: int
    # The one server that may evict.
    evictor: int


class Ledger(Protocol):
    """Each call is atomic, safe to repeat, and about at most ROWS_MAX blobs, each named once."""

    async def state(self) -> State: ...

    async def use(self, digests: Sequence[Digest], keep_microseconds: int) -> dict[Digest, int]:
        """The serial of each that is present."""

    async def announce(self, copies: Sequence[Copy]) -> None:
        """Comes before the upload."""

    async def record(self, copies: Sequence[Copy]) -> int:
        """Comes after the upload. Returns how many were new; the others stay loose."""

    async def lose(self, copies: Sequence[Copy]) -> None: ...

    async def appoint(self, evictor: int) -> None: ...

    async def evict(self, entries: Sequence[Entry], evictor: int) -> int: ...

    async def oldest(self, after: Entry | None) -> list[Entry]: ...

    async def kept_bytes(self) -> int: ...

    async def garbage(self) -> list[Copy]:
        """Some loose objects that are due to be deleted."""

    async def deleted(self, copies: Sequence[Copy]) -> None: ...

    async def close(self) -> None: ...


def check_version(version: int, where: str) -> None:
    if version > VERSION:
        raise SetupError(f"{where} has format {version}, and this Matchyard reads up to {VERSION}: upgrade Matchyard")


_SCHEMA = f"""
BEGIN;
CREATE TABLE blobs (
    key BLOB PRIMARY KEY, size INTEGER NOT NULL, serial INTEGER NOT NULL, used INTEGER NOT NULL, kept_until INTEGER
) WITHOUT ROWID;
CREATE INDEX blobs_by_use ON blobs (used, serial);
CREATE INDEX blobs_kept ON blobs (kept_until, size) WHERE kept_until IS NOT NULL;
CREATE TABLE loose (serial INTEGER PRIMARY KEY, key BLOB NOT NULL, due INTEGER NOT NULL);
CREATE INDEX loose_by_due ON loose (due);
CREATE TABLE state (identity TEXT, blobs INTEGER, size INTEGER, losses INTEGER, evictor INTEGER);
CREATE TRIGGER added AFTER INSERT ON blobs BEGIN
    UPDATE state SET blobs = blobs + 1, size = size + new.size;
    DELETE FROM loose WHERE serial = new.serial;
END;
CREATE TRIGGER removed AFTER DELETE ON blobs BEGIN
    UPDATE state SET blobs = blobs - 1, size = size - old.size;
    INSERT INTO loose VALUES (old.serial, old.key, 0);
END;
INSERT INTO state VALUES ('{{identity}}', 0, 0, 0, 0);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def key_of(digest: Digest) -> bytes:
    return pack_keys([digest])


class SqliteLedger:
    """A `Ledger` for one server."""

    def __init__(self, path: Path, *, fsync: bool) -> None:
        check_sqlite()
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            with contextlib.ExitStack() as undo:
                undo.callback(self._db.close)
                (version,) = self._db.execute("PRAGMA user_version").fetchone()
                check_version(version, str(path))
                if not version:
                    self._db.executescript(_SCHEMA.format(identity=uuid.uuid4().hex))
                self._db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {2 if fsync else 1}")
                undo.pop_all()
        except sqlite3.Error as error:
            raise SetupError(f"cannot open {path}: {error}") from None
        self._thread = ThreadPoolExecutor(1, "blob-ledger")

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            with disk_errors(), self._db:
                return work(self._db)

        return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)

    async def _each(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        return await self._run(lambda db: db.executemany(statement, rows).rowcount)

    async def state(self) -> State:
        return State(*await self._run(lambda db: db.execute("SELECT * FROM state").fetchone()))

    async def use(self, digests: Sequence[Digest], keep_microseconds: int) -> dict[Digest, int]:
        def use(db: sqlite3.Connection) -> dict[Digest, int]:
            times = now(), now() + keep_microseconds if keep_microseconds else None
            keys = {key_of(digest): digest for digest in digests}
            named = f"WHERE key IN ({','.join('?' * len(keys))})"
            db.execute(f"UPDATE blobs SET used = ?, kept_until = coalesce(?, kept_until) {named}", (*times, *keys))
            return {keys[key]: serial for key, serial in db.execute(f"SELECT key, serial FROM blobs {named}", [*keys])}

        return await self._run(use)

    async def announce(self, copies: Sequence[Copy]) -> None:
        due = now() + UPLOAD_MICROSECONDS + GRACE_MICROSECONDS
        await self._each("INSERT OR IGNORE INTO loose VALUES (?, ?, ?)", [(s, key_of(d), due) for d, s in copies])

    async def record(self, copies: Sequence[Copy]) -> int:
        rows = [(digest.size, now(), serial, now() + GRACE_MICROSECONDS) for digest, serial in copies]
        recorded = await self._each(
            "INSERT OR IGNORE INTO blobs SELECT key, ?, serial, ?, NULL FROM loose WHERE serial = ? AND due > ?", rows
        )
        if recorded < len(copies):
            await self._each("UPDATE loose SET due = 0 WHERE serial = ?", [(serial,) for _, serial in copies])
        return recorded

    async def lose(self, copies: Sequence[Copy]) -> None:
        lost = await self._each("DELETE FROM blobs WHERE key = ? AND serial = ?", [(key_of(d), s) for d, s in copies])
        await self._each("UPDATE state SET losses = losses + ?", [(lost,)])

    async def appoint(self, evictor: int) -> None:
        await self._each("UPDATE state SET evictor = ?", [(evictor,)])

    async def evict(self, entries: Sequence[Entry], evictor: int) -> int:
        return await self._each(
            "DELETE FROM blobs WHERE key = ? AND used = ? AND (SELECT evictor FROM state) = ?",
            [(key_of(entry.digest), entry.used, evictor) for entry in entries],
        )

    async def oldest(self, after: Entry | None) -> list[Entry]:
        statement = f"""SELECT key, used, serial, coalesce(kept_until, 0) > ? FROM blobs
            WHERE (used, serial) > (?, ?) ORDER BY used, serial LIMIT {ROWS_MAX}"""
        place = (after.used, after.serial) if after else (-1, 0)
        rows = await self._run(lambda db: db.execute(statement, (now(), *place)).fetchall())
        return [Entry(unpack_key(key), used, serial, bool(kept)) for key, used, serial, kept in rows]

    async def kept_bytes(self) -> int:
        statement = "SELECT total(size) FROM blobs WHERE kept_until > ?"
        return int(await self._run(lambda db: db.execute(statement, (now(),)).fetchone()[0]))

    async def garbage(self) -> list[Copy]:
        statement = f"SELECT key, serial FROM loose WHERE due <= ? LIMIT {ROWS_MAX}"
        rows = await self._run(lambda db: db.execute(statement, (now(),)).fetchall())
        return [Copy(unpack_key(key), serial) for key, serial in rows]

    async def deleted(self, copies: Sequence[Copy]) -> None:
        await self._each("DELETE FROM loose WHERE serial = ?", [(serial,) for _, serial in copies])

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        await asyncio.to_thread(self._db.close)
