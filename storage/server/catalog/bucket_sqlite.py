"""The tables of a bucket's catalog in SQLite, for a single server. Triggers keep the totals and the loose objects."""

import asyncio
import contextlib
import sqlite3
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ....common.errors import SetupError
from ....common.sql.sqlite import check_sqlite
from ....common.sql.sqlite_file import SqliteFile, is_damage
from ...digests import Digest
from ..blobs.disk_io import DiskThreads
from ..blobs.objects import FORMAT_VERSION, BucketObject, check_format
from .bucket_tables import GRACE_MICROSECONDS, UPLOAD_MICROSECONDS, BucketTables, CatalogState, covers_use
from .interface import CatalogEntry, now
from .keys import pack_keys

T = TypeVar("T")

_CURE = "restore that file from a backup, or remove it and name an empty prefix in --blobs"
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
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def _key(digest: Digest) -> bytes:
    return pack_keys([digest])


class SqliteBucketTables(BucketTables):
    """The constructor blocks."""

    BLOBS, LOOSE, STATE = "blobs", "loose", "state"
    # As a subquery, the function is called once for a statement, and the result can be looked up in an index.
    NOW = "(SELECT now_microseconds())"

    def __init__(self, path: Path, *, fsync: bool) -> None:
        check_sqlite()
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            with contextlib.ExitStack() as undo:
                undo.callback(self._db.close)
                (version,) = self._db.execute("PRAGMA user_version").fetchone()
                check_format(version, str(path))
                if not version:
                    self._db.executescript(_SCHEMA.format(identity=uuid.uuid4().hex))
                self._db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {2 if fsync else 1}")
                self._db.create_function("now_microseconds", 0, now)
                for table in (self.BLOBS, self.LOOSE, self.STATE):
                    self._db.execute(f"SELECT * FROM {table} LIMIT 1").fetchall()
                undo.pop_all()
        except sqlite3.Error as error:
            if is_damage(error):
                raise SetupError(f"{path} is damaged ({error}): {_CURE}") from None
            raise SetupError(f"cannot open {path}: {error}") from None
        self._file = SqliteFile(path, f"blobs/{path.name}", f"stop the server, and {_CURE}")
        self._thread = DiskThreads(1, "blob-catalog")

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            try:
                with self._db:
                    outcome = work(self._db)
            except sqlite3.Error as error:
                if is_damage(error):
                    raise self._file.damaged(error) from None
                raise
            self._file.check()
            return outcome

        return await self._thread.run(transaction)

    async def _execute_many(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        """Runs the statement for each row, and returns how many rows it changed."""
        return await self._run(lambda db: db.executemany(statement, rows).rowcount)

    async def _execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return await self._run(lambda db: db.execute(sql, parameters).fetchall())

    async def use(self, digests: Sequence[Digest], keep: int, grain: int) -> dict[Digest, int]:
        def use(db: sqlite3.Connection) -> dict[Digest, int]:
            ahead = now() + 2 * grain
            keys = {_key(digest): digest for digest in digests}
            named = f"WHERE key IN ({','.join('?' * len(keys))})"
            db.execute(
                f"""UPDATE blobs SET used = ?, kept_until = coalesce(?, kept_until)
                    {named} AND NOT {covers_use(self.NOW, str(keep), str(grain))}""",
                (ahead, ahead + keep if keep else None, *keys),
            )
            return {keys[key]: serial for key, serial in db.execute(f"SELECT key, serial FROM blobs {named}", [*keys])}

        return await self._run(use)

    async def announce(self, objects: Sequence[BucketObject]) -> None:
        due = now() + UPLOAD_MICROSECONDS + GRACE_MICROSECONDS
        await self._execute_many(
            "INSERT OR IGNORE INTO loose VALUES (?, ?, ?)", [(s, _key(d), due) for d, s in objects]
        )

    async def record(self, objects: Sequence[BucketObject], grain: int) -> tuple[int, CatalogState]:
        rows = [(digest.size, now() + 2 * grain, serial, now() + GRACE_MICROSECONDS) for digest, serial in objects]
        recorded = await self._execute_many(
            "INSERT OR IGNORE INTO blobs SELECT key, ?, serial, ?, NULL FROM loose WHERE serial = ? AND due > ?", rows
        )
        if recorded < len(objects):
            await self._execute_many("UPDATE loose SET due = 0 WHERE serial = ?", [(serial,) for _, serial in objects])
        return recorded, await self.state()

    async def lose(self, objects: Sequence[BucketObject]) -> None:
        lost = await self._execute_many(
            "DELETE FROM blobs WHERE key = ? AND serial = ?", [(_key(d), s) for d, s in objects]
        )
        await self._execute_many("UPDATE state SET losses = losses + ?", [(lost,)])

    async def evict(self, entries: Sequence[CatalogEntry], evictor: int) -> int:
        return await self._execute_many(
            "DELETE FROM blobs WHERE key = ? AND used = ? AND (SELECT evictor FROM state) = ?",
            [(_key(entry.digest), entry.used, evictor) for entry in entries],
        )

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        await asyncio.to_thread(self._db.close)
        self._file.close()
