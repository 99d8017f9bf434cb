"""Gives every PostgreSQL statement a deadline on our side. Importing this module needs the `postgres` extra.

TCP's own timeouts do not help when a proxy acknowledges bytes and forwards none, and `statement_timeout` does not
help when the reply is lost. A fixed deadline would kill the same long statement at every try. So when a statement has
had no answer for a few seconds, a second connection asks whether PostgreSQL is still working on it.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import psycopg

from ..limits import MIB

SILENT_SECONDS = 3.0
# A statement gets more time for sending its parameters, as if the network were this slow.
SENT_BYTES_PER_SECOND = MIB // 4
WORKING_SECONDS = 20.0
LONGER_LIMIT_LASTS_SECONDS = 3600.0
LOOK_EVERY_SECONDS = 0.5

OWN_BACKEND = "SELECT pid, backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid()"
OTHER_BACKEND = "FROM pg_stat_activity WHERE pid = $1 AND backend_start = $2 AND pid != pg_backend_pid()"
_IS_WORKING = f"SELECT 1 {OTHER_BACKEND} AND state != 'idle' AND wait_event IS DISTINCT FROM 'ClientRead'"


class Backend(NamedTuple):
    """PostgreSQL's process for one connection. Its start tells it from a later one with the same id."""

    pid: int
    started_at: datetime


class _WorkingLimit:
    """How long PostgreSQL may work on one statement. Each overrun doubles it, so that a later try gets to the end."""

    def __init__(self) -> None:
        self._raised_to = self._raised_until = 0.0

    @property
    def seconds(self) -> float:
        return self._raised_to if time.monotonic() < self._raised_until else WORKING_SECONDS

    def note_overrun(self, seconds: float) -> None:
        self._raised_to = 2 * seconds
        self._raised_until = time.monotonic() + self._raised_to + LONGER_LIMIT_LASTS_SECONDS


# All connections share it, because the next try may come on another one.
_working_limit = _WorkingLimit()


class Watchdog:
    """Watches one connection from a thread, and shuts its socket when a statement is overdue.

    A request to cancel would wait on the same silent server. With `is_patient`, work in PostgreSQL has no limit.
    """

    def __init__(self, db: psycopg.Connection[Any], options: Mapping[str, Any], *, is_patient: bool) -> None:
        # The connection's thread sets these. The statement is its start and its parameters, for as long as it runs.
        self.backend: Backend | None = None
        self.statement: tuple[float, Sequence[Any]] | None = None
        self.verdict = ""  # Why the socket was shut, if it was.
        self._options, self._is_patient = options, is_patient
        self._socket = _own_socket(db)
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, name="postgres-watchdog", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_closed.set()
            self._socket.close()

    def _watch(self) -> None:
        worked_at = 0.0
        while not self._is_closed.wait(LOOK_EVERY_SECONDS):
            if not (statement := self.statement):
                continue
            now, (started_at, parameters) = time.monotonic(), statement
            sent = sum(len(value) for value in parameters if isinstance(value, bytes | str))
            sent_at, limit = started_at + sent / SENT_BYTES_PER_SECOND, _working_limit.seconds
            if now > sent_at + limit and not self._is_patient:
                _working_limit.note_overrun(limit)
                self._give_up(statement, f"a statement took more than {limit:g} seconds")
            elif now > max(sent_at, worked_at) + SILENT_SECONDS:
                if self._may_be_working():
                    worked_at = time.monotonic()
                elif not self._is_closed.wait(LOOK_EVERY_SECONDS):  # Its reply may be on the way.
                    self._give_up(statement, f"it has not answered for {now - started_at:.0f} seconds")

    def _may_be_working(self) -> bool:
        if self.backend is None:
            return False
        try:
            db = psycopg.connect(autocommit=True, **self._options)
        except psycopg.Error as error:
            # A database that has no connection to spare says nothing about the statement.
            return not isinstance(error, psycopg.errors.ConnectionTimeout)
        with contextlib.suppress(psycopg.Error), contextlib.closing(db), _shut_after(db, SILENT_SECONDS):
            return bool(db.execute(_IS_WORKING, self.backend).fetchall())
        return False

    def _give_up(self, statement: object, verdict: str) -> None:
        with self._lock:
            if self.statement is statement:
                self.verdict = verdict
                _shut(self._socket)


def _own_socket(db: psycopg.Connection[Any]) -> socket.socket:
    """Returns a duplicate that another thread may shut. libpq closes its own at any moment."""
    return socket.socket(fileno=os.dup(db.fileno()))


def _shut(duplicate: socket.socket) -> None:
    with contextlib.suppress(OSError):
        duplicate.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _shut_after(db: psycopg.Connection[Any], seconds: float) -> Iterator[None]:
    with _own_socket(db) as duplicate:
        timer = threading.Timer(seconds, _shut, [duplicate])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
