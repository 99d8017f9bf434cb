"""Notices that an open SQLite database has been deleted, replaced or damaged, and fails the health check.

SQLite itself goes on committing to a file that no longer has a name, and all of that is lost when the server stops.
"""

import asyncio
import contextlib
import os
import sqlite3
from pathlib import Path

from ..errors import Unavailable
from ..health import Fault

WATCH_EVERY_SECONDS = 1.0


def is_damage(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


class SqliteFile:
    """Make this once a connection that will stay open has read the database, so that its write-ahead log exists.

    `name` is what messages call the file, and `cure` says what the operator can do once it is lost.
    """

    def __init__(self, path: Path, name: str, cure: str) -> None:
        self._path, self._name, self._cure = path.absolute(), name, cure
        self._absence, self._damage = Fault(), Fault()
        self.note_opened()

    def note_opened(self) -> None:
        """Takes the files that are there now for the right ones. Call it if this was made before the connection."""
        self._opened = [(each, end, _identity(each)) for end in ("", "-wal") if (each := f"{self._path}{end}")]

    def check(self) -> None:
        """Raises `Unavailable` unless a commit would be kept. Call it after a commit, before acknowledging that.

        It takes two `stat` calls. The fault clears if the same file is moved back, but damage lasts until a restart.
        """
        if message := self._damage.message:
            raise Unavailable(message)
        for path, end, opened in self._opened:
            if opened and (found := _identity(path)) != opened:
                cause = f"the server's {self._name}{end} has been {'replaced' if found else 'deleted or moved'}"
                raise Unavailable(self._absence.set(cause, self._cure))
        self._absence.clear()

    def damaged(self, finding: object) -> Unavailable:
        """Records damage, such as an error for which `is_damage` holds. Returns the error to raise."""
        return Unavailable(self._damage.set(f"the server's {self._name} is damaged ({finding})", self._cure))

    async def watch(self) -> None:
        """Keeps the health check true while nothing is written. Run it with `background`."""
        while True:
            await asyncio.sleep(WATCH_EVERY_SECONDS)
            with contextlib.suppress(Unavailable):
                self.check()

    def close(self) -> None:
        self._absence.clear()
        self._damage.clear()
