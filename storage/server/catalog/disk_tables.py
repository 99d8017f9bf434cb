"""The SQLite tables of the disk catalog. They hold every blob's key and last use, and the bytes of the small blobs.

Small blobs are packed into these tables so that one commit stores both the bytes and the presence of many uploads.

Each method runs a few statements that return one row, however many blobs it is about. Python takes the GIL back after
every row, and beside a busy event loop each time can cost a switch interval of 5 ms.
"""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ....common.errors import SetupError, Unavailable
from ....common.health import Fault
from ....common.limits import MIB
from ....common.sql.sqlite import check_sqlite
from ....common.sql.sqlite_file import SqliteFile, is_damage
from ....common.sql.threads import Session
from ...digests import Digest, Function
from ..blobs.disk_io import disk_errors, is_disk_full
from .interface import PAGE_ENTRIES_MAX, CatalogEntry, now
from .keys import KEY_BYTES, keys_of_hash, pack_key, pack_keys, unpack_key

T = TypeVar("T")

VERSION = 1
PAGE_BYTES = 8192

_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
-- `data` is NULL for a blob that has a file.
CREATE TABLE blobs (id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, data BLOB);
-- This is apart from `blobs`, so that recording a use does not write the data again.
CREATE TABLE uses (id INTEGER PRIMARY KEY, size INTEGER NOT NULL, used INTEGER NOT NULL, kept_until INTEGER);
CREATE INDEX uses_by_time ON uses (used);
CREATE INDEX uses_kept ON uses (kept_until, size) WHERE kept_until IS NOT NULL;
-- These files may not have reached the disk yet, so a power cut could still damage them.
CREATE TABLE unsynced (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE totals (blobs INTEGER NOT NULL, size INTEGER NOT NULL);
INSERT INTO totals VALUES (0, 0);
PRAGMA user_version = {VERSION};
COMMIT;
"""

_PROBES = (
    "SELECT max(key) FROM blobs",
    "SELECT max(id) FROM uses",
    "SELECT max(used) FROM uses",
    "SELECT max(kept_until) FROM uses WHERE kept_until IS NOT NULL",
)

# Row `n.key` of the JSON array :values goes with key number `n.key` of :keys.
_KEY = f"substr(:keys, n.key * {KEY_BYTES} + 1, {KEY_BYTES})"
_NAMED = f"json_each(:values) AS n CROSS JOIN blobs ON blobs.key = {_KEY}"
_ADD_BLOBS = f"""INSERT OR IGNORE INTO blobs SELECT :first + n.key, {_KEY},
    iif(value & 0xffffff, substr(:data, value >> 24, value & 0xffffff), NULL) FROM json_each(:values) AS n"""
_ADD_USES = "INSERT OR FAIL INTO uses SELECT ? + key, value, ?, NULL FROM json_each(?) WHERE value"

# A row that is inserted into this view changes all three tables. The view and its trigger are not stored in the file.
_NEW_BLOBS = """
CREATE TEMP VIEW new_blobs (id, key, data, size, used) AS SELECT 0, 0, 0, 0, 0;
CREATE TEMP TRIGGER add_new_blob INSTEAD OF INSERT ON new_blobs BEGIN
    INSERT INTO blobs VALUES (new.id, new.key, new.data);
    INSERT INTO uses VALUES (new.id, new.size, new.used, NULL);
    UPDATE totals SET blobs = blobs + 1, size = size + new.size;
END;
"""
# A commit of 3 blobs takes 15% less CPU time through that view, and one of 500 takes 14% more.
_FEW_BLOBS_MAX = 12


def _named(digests: Collection[Digest], values: Sequence[int] | None = None) -> dict[str, object]:
    return {
        "keys": pack_keys(digests),
        "values": json.dumps(values) if values else f"[{'0,' * len(digests)}"[:-1] + "]",
    }


class DiskTables:
    """Any thread may read, and one thread at a time may write. No method accepts an empty list of blobs.

    It is the `Connection` of each of the catalog's threads. The constructor blocks, and raises SQLite's own errors.
    """

    def __init__(self, path: Path, *, fsync: bool, log_bytes: int) -> None:
        check_sqlite()
        self._path, self._fsync, self._log_bytes = path, fsync, log_bytes
        self._local = threading.local()
        # This file says that a run has met damage. The next start then checks the whole database.
        self._suspicion = path.with_name("check-at-start")
        # This connection stays open, so that the write-ahead log stays the same file.
        self._first = db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise SetupError(
                    f"the blob store in {path.parent} has format {version}, "
                    f"and this Matchyard reads up to {VERSION}: upgrade Matchyard"
                )
            if not version:
                db.executescript(_SCHEMA)
            db.execute("PRAGMA journal_mode = WAL")
            self._check_at_start(db)
            # These are the number of blobs and their total size. Only the writer changes them.
            self.totals: tuple[int, int] = db.execute("SELECT blobs, size FROM totals").fetchone()
            (self._next_id,) = db.execute("SELECT coalesce(max(id), 0) + 1 FROM blobs").fetchone()
            self.unsynced_at_start = {unpack_key(key) for (key,) in db.execute("SELECT key FROM unsynced")}
        except BaseException:
            db.close()
            raise
        name = "blobs/" + ("cache/" if path.parent.name == "cache" else "") + path.name
        cure = f"stop it, restore or remove {name.rpartition('/')[0]}/ in its data folder, and start it again"
        self._file, self._write_failure = SqliteFile(path, name, cure), Fault()
        # This says why nothing here can be counted on. It is empty while all is well.
        self.trouble = ""

    def _check_at_start(self, db: sqlite3.Connection) -> None:
        """Reads one path through each table and index, which takes no longer in a large store."""
        for statement in _PROBES:
            db.execute(statement).fetchall()
        if self._suspicion.exists():
            if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(finding.splitlines()[-1])
            self._suspicion.unlink()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._db.execute(sql, parameters).fetchall()

    def run(self, work: Callable[[Session], T]) -> T:
        try:
            return work(self)
        except (OSError, sqlite3.Error) as error:
            if is_damage(error):
                with contextlib.suppress(OSError):
                    self._suspicion.touch()
                self._file.damaged(error)
            self.check()
            with disk_errors():
                raise

    def check(self) -> None:
        """Raises `Unavailable`, and fails the health check, if the database is deleted, replaced or damaged."""
        try:
            self._file.check()
        except Unavailable as error:
            self.trouble = str(error)
            raise
        self.trouble = ""

    def watch(self) -> None:
        """Keeps the health check true while nothing is uploaded. It counts as a write."""
        self.check()
        if self._write_failure.message:
            with self._transaction() as db:
                db.execute(f"PRAGMA user_version = {VERSION}")

    @property
    def _db(self) -> sqlite3.Connection:
        db: sqlite3.Connection | None = getattr(self._local, "db", None)
        if db is None:
            # In this mode, SQLite does not put an empty database in the place of a deleted one.
            db = sqlite3.connect(
                f"{self._path.absolute().as_uri()}?mode=rw", uri=True, isolation_level=None, timeout=30
            )
            db.executescript(f"""
                PRAGMA synchronous = {"FULL" if self._fsync else "NORMAL"};
                PRAGMA secure_delete = OFF;
                PRAGMA temp_store = MEMORY;
                PRAGMA cache_size = -8192;
                PRAGMA wal_autocheckpoint = {self._log_bytes // PAGE_BYTES};
                PRAGMA journal_size_limit = {self._log_bytes};
                {_NEW_BLOBS}
            """)
            self._local.db = db
        return db

    def close(self) -> None:
        """Closes the calling thread's connection."""
        if db := vars(self._local).pop("db", None):
            db.close()

    def release(self) -> None:
        """Call this last, when every thread has closed its connection."""
        self._first.close()
        self._file.close()
        self._write_failure.clear()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if self.trouble:
            self.check()
        db = self._db
        try:
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")
        except sqlite3.OperationalError as error:
            self._note_write_failure(error)
            raise
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
        self._write_failure.clear()

    def _note_write_failure(self, error: sqlite3.OperationalError) -> None:
        if not is_disk_full(error):
            self._write_failure.set(f"the server cannot write its blob index ({error})", "check its disk")

    def present(self, digests: Sequence[Digest]) -> list[Digest]:
        (found,) = self._db.execute(f"SELECT json_group_array(n.key) FROM {_NAMED}", _named(digests)).fetchone()
        return [digests[number] for number in json.loads(found)]

    def read(self, digests: Sequence[Digest]) -> dict[Digest, bytes]:
        """Returns the bytes of the small blobs that are present."""
        named = _named(digests)
        numbers, joined = self._db.execute(
            f"SELECT json_group_array(n.key), CAST(group_concat(data, '') AS BLOB) FROM {_NAMED}", named
        ).fetchone()
        found, start = {}, 0
        joined = joined or b""
        for number in json.loads(numbers):
            digest = digests[number]
            found[digest] = joined[start : start + digest.size]
            start += digest.size
        if start == len(joined):
            return found
        # A row is damaged, or this is an old SQLite, which stops joining at a zero byte.
        rows = self._db.execute(f"SELECT n.key, CAST(data AS BLOB) FROM {_NAMED}", named)
        return {digests[number]: data or b"" for number, data in rows}

    def add(self, blobs: Mapping[Digest, bytes], *, unsynced: bool = False) -> list[Digest]:
        """Adds blobs, and returns those that were there already. A blob that has a file is given with no bytes."""
        if len(blobs) <= _FEW_BLOBS_MAX and not (unsynced or self.trouble) and self._add_if_all_new(blobs):
            return []
        digests, first = list(blobs), self._next_id
        self._next_id += len(digests)
        spans, start = [], 1
        # Each span holds a blob's offset in the joined data, with its length in the low 24 bits.
        for data in blobs.values():
            spans.append(start << 24 | len(data))
            start += len(data)
        named = _named(digests, spans) | {"first": first, "data": b"".join(blobs.values())}
        sizes, old = [digest.size for digest in digests], []
        with self._transaction() as db:
            added = db.execute(_ADD_BLOBS, named).rowcount
            if added < len(digests):
                (numbers,) = db.execute(
                    "SELECT json_group_array(id - ?1) FROM blobs WHERE id >= ?1", [first]
                ).fetchone()
                for number in set(range(len(digests))).difference(json.loads(numbers)):
                    old.append(digests[number])
                    sizes[number] = 0
            totals = self.totals[0] + added, self.totals[1] + sum(sizes)
            if added:
                db.execute(_ADD_USES, (first, now(), json.dumps(sizes)))
                if unsynced:
                    db.execute(f"INSERT OR IGNORE INTO unsynced SELECT {_KEY} FROM json_each(:values) AS n", named)
                db.execute("UPDATE totals SET blobs = ?, size = ?", totals)
        self.totals = totals
        return old

    def _add_if_all_new(self, blobs: Mapping[Digest, bytes]) -> bool:
        """Takes one statement in place of five. If any blob is there already, it adds none and returns False."""
        values, used, (count, size) = list[object](), now(), self.totals
        for digest, data in blobs.items():
            values += self._next_id, pack_key(digest), data or None, digest.size, used
            self._next_id += 1
            size += digest.size
        try:
            self._db.execute("INSERT INTO new_blobs VALUES (?,?,?,?,?)" + ",(?,?,?,?,?)" * (len(blobs) - 1), values)
        except sqlite3.IntegrityError:
            return False
        except sqlite3.OperationalError as error:
            self._note_write_failure(error)
            raise
        self._write_failure.clear()
        self.totals = count + len(blobs), size
        return True

    def record_uses(self, used: Mapping[Digest, int], kept_until: Mapping[Digest, int]) -> None:
        with self._transaction() as db:
            for column, times in (("used", used), ("kept_until", kept_until)):
                if times:
                    db.execute(
                        f"""UPDATE uses SET {column} = noted.value
                            FROM (SELECT blobs.id, n.value FROM {_NAMED} LIMIT -1) AS noted WHERE uses.id = noted.id""",
                        _named(times, list(times.values())),
                    )

    def remove(self, used_by: Mapping[Digest, int]) -> list[Digest]:
        """Removes each blob that was last used at or before its time."""
        digests = list(used_by)
        with self._transaction() as db:
            numbers, ids = db.execute(
                f"""SELECT json_group_array(n.key), json_group_array(blobs.id)
                    FROM {_NAMED} CROSS JOIN uses ON uses.id = blobs.id WHERE used <= n.value""",
                _named(digests, list(used_by.values())),
            ).fetchone()
            removed = [digests[number] for number in json.loads(numbers)]
            for table in ("blobs", "uses"):
                db.execute(f"DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))", (ids,))
            totals = self.totals[0] - len(removed), self.totals[1] - sum(digest.size for digest in removed)
            db.execute("UPDATE totals SET blobs = ?, size = ?", totals)
        self.totals = totals
        return removed

    def oldest(self, after: CatalogEntry | None) -> list[CatalogEntry]:
        used, serial = (after.used, after.serial) if after else (-1, 0)
        (rows,) = self._db.execute(
            f"""SELECT json_group_array(json_array(used, id, hex(key), coalesce(kept_until, 0) > ?))
                FROM (SELECT * FROM uses WHERE (used, id) > (?, ?) ORDER BY used, id LIMIT {PAGE_ENTRIES_MAX})
                CROSS JOIN blobs USING (id)""",
            (now(), used, serial),
        ).fetchone()
        return [
            CatalogEntry(unpack_key(bytes.fromhex(key)), used, serial, bool(kept))
            for used, serial, key, kept in sorted(json.loads(rows))
        ]

    def hashes_after(self, last: str) -> list[str]:
        """Returns the next page of the blobs' hashes, in order. The byte after a key's hash is never 0xff."""
        (hashes,) = self._db.execute(
            f"""SELECT json_group_array(lower(hex(substr(key, 1, 32))))
                FROM (SELECT key FROM blobs WHERE key > ? ORDER BY key LIMIT {PAGE_ENTRIES_MAX})""",
            (bytes.fromhex(last) + b"\xff" if last else b"",),
        ).fetchone()
        return sorted(json.loads(hashes))

    def with_hash(self, hash_: str, function: Function) -> list[Digest]:
        rows = self._db.execute("SELECT key FROM blobs WHERE key BETWEEN ? AND ?", keys_of_hash(hash_, function))
        return [unpack_key(key) for (key,) in rows]

    def kept_bytes(self) -> int:
        return int(self._db.execute("SELECT total(size) FROM uses WHERE kept_until > ?", (now(),)).fetchone()[0])

    def mark_synced(self, digests: Collection[Digest]) -> None:
        self._db.execute(
            f"DELETE FROM unsynced WHERE key IN (SELECT {_KEY} FROM json_each(:values) AS n)", _named(digests)
        )

    def checkpoint(self) -> None:
        """Copies the log into the database. Another thread does this, so that the writer seldom has to."""
        self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def shrink(self) -> bool:
        """Gives some free pages back to the file system, if there are more than new blobs will soon fill."""
        (free,) = self._db.execute("PRAGMA freelist_count").fetchone()
        if spare := free * PAGE_BYTES > self._log_bytes:
            self._db.executescript(f"PRAGMA incremental_vacuum({MIB // PAGE_BYTES})")
        return bool(spare)

    def faults(self) -> list[str]:
        """Returns what is wrong with the database's own structure."""
        return [line for (line,) in self._db.execute("PRAGMA integrity_check(5)") if line != "ok"]
