"""Notices that an open SQLite database has been deleted, replaced or damaged, and fails the health check.

SQLite itself goes on committing to a file that no longer has a name, and all of that is lost when the server stops.
"""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from ..errors import Unavailable
from ..health import Fault
from .threads import Session

WATCH_EVERY_SECONDS = 1.0


def is_damage(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _look_at(path: str) -> tuple[tuple[int, int] | None, int]:
    """Returns the file's identity, and when it was modified."""
    try:
        found = os.stat(path)
    except OSError:
        return None, 0
    return (found.st_dev, found.st_ino), found.st_mtime_ns


class SqliteFile:
    """Make this once a connection that will stay open has read the database, so that its write-ahead log exists.

    `name` is what messages call the file, and `cure` says what the operator can do once it is lost.
    """

    def __init__(self, path: Path, name: str, cure: str) -> None:
        self._path, self._name, self._cure = str(path.absolute()), name, cure
        self._absence, self._damage = Fault(), Fault()
        self.note_opened()

    def note_opened(self) -> None:
        """Takes the files that are there now for the right ones. Call it if this was made before the connection."""
        identity, self._written_at = _look_at(self._path)
        self._opened = identity, _look_at(self._path + "-wal")[0]

    def check(self) -> None:
        """Raises `Unavailable` unless a commit would be kept. Call it after a commit, before acknowledging that.

        It takes two `stat` calls. The fault clears if the same file is moved back, but damage lasts until a restart.
        """
        self._check(_look_at(self._path)[0])

    def _check(self, identity: tuple[int, int] | None) -> None:
        if message := self._damage.message:
            raise Unavailable(message)
        for end, opened, found in zip(
            ("", "-wal"), self._opened, (identity, _look_at(self._path + "-wal")[0]), strict=True
        ):
            if opened and found != opened:
                cause = f"the server's {self._name}{end} has been {'replaced' if found else 'deleted or moved'}"
                raise Unavailable(self._absence.set(cause, self._cure))
        self._absence.clear()

    def confirm(self) -> None:
        """The same as `check` after one of our own writes, for an owner that also asks `has_been_written`."""
        identity, self._written_at = _look_at(self._path)
        self._check(identity)

    def has_been_written(self) -> bool:
        """Whether something has written to the file since `confirm` or the last call. Ask only between writes."""
        before, self._written_at = self._written_at, _look_at(self._path)[1]
        return bool(self._written_at) and self._written_at != before

    def verify(self, session: Session, version: int) -> None:
        """Reads the whole database from the disk, because the other writer may have been SQLite, which is harmless."""
        session.execute("PRAGMA shrink_memory")
        if session.execute("PRAGMA user_version") != [(version,)] or session.execute("PRAGMA quick_check(1)") != [
            ("ok",)
        ]:
            raise self.damaged("something else has written to it")

    def damaged(self, finding: object) -> Unavailable:
        """Records damage, such as an error for which `is_damage` holds. Returns the error to raise."""
        return Unavailable(self._damage.set(f"the server's {self._name} is damaged ({finding})", self._cure))

    async def watch(self, also: Callable[[], None] = lambda: None) -> None:
        """Keeps the health check true while nothing is written. Run it with `background`."""
        while True:
            await asyncio.sleep(WATCH_EVERY_SECONDS)
            with contextlib.suppress(Unavailable):
                self.check()
                also()

    def close(self) -> None:
        self._absence.clear()
        self._damage.clear()
