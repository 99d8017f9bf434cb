"""A PostgreSQL connection that reconnects by itself. Importing this module needs the `postgres` extra.

psycopg-pool does not fit. It keeps callers waiting while it reconnects with a growing delay, whereas the server has
to report an outage at once, and to carry on as soon as the database is back.
"""

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..errors import BadRequest, Exhausted, Unavailable
from ..text import clip
from .threads import Session

T = TypeVar("T")

# How long closing waits for a statement that is still running.
CLOSE_SECONDS = 2.0

# Unless the URL says otherwise, a database that has gone silent is given up on within seconds.
_DEFAULTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
}


class PostgresConnection:
    """A `Connection` that connects when it is first used, and again after each failure.

    `name` is what `pg_stat_activity` shows. PostgreSQL ends a transaction that has been idle for `idle_seconds`, which
    frees the locks of a frozen replica. Only statements that start with the word `prepared` are kept prepared.
    A malformed URL raises `psycopg.ProgrammingError`, whose message may quote the password.
    """

    def __init__(
        self, url: str, *, prepared: str, name: str = "matchyard", idle_seconds: int = 5, settings: Sequence[str] = ()
    ) -> None:
        # In the database's own encoding, text would come back as bytes from SQL_ASCII, and not at all from some others.
        self._options = _DEFAULTS | conninfo_to_dict(url) | {"application_name": name, "client_encoding": "UTF8"}
        # Without sequential scans, plans stay on the indexes that the schemas were designed for.
        idle = f"idle_in_transaction_session_timeout = '{idle_seconds}s'"
        self._settings = [idle, "jit = off", "enable_seqscan = off", *settings]
        self._prepared = prepared
        self._db: psycopg.Connection[Any] | None = None
        self._may_retry = False
        self._statement_started: float | None = None
        # Another thread may shut this duplicate of the connection's socket. libpq closes its own at any moment.
        self._socket: socket.socket | None = None
        self._socket_lock = threading.Lock()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        assert self._db
        self._statement_started = time.monotonic()
        try:
            prepare = sql.startswith(self._prepared)
            cursor = self._db.execute(sql.replace("?", "%s"), parameters or None, prepare=prepare)
        finally:
            self._statement_started = None
        self._may_retry = False
        has_rows = cursor.pgresult and cursor.pgresult.status == psycopg.pq.ExecStatus.TUPLES_OK
        return cursor.fetchall() if has_rows else []

    def run(self, work: Callable[[Session], T]) -> T:
        # If the first statement fails, the connection may have broken long ago while it was idle.
        self._may_retry = self._db is not None
        try:
            if not self._db:
                self._db = psycopg.connect(autocommit=True, **self._options)  # type: ignore[arg-type]
                self._socket = socket.socket(fileno=os.dup(self._db.fileno()))
                self.execute("; ".join(f"SET {setting}" for setting in self._settings))
            return work(self)
        except psycopg.errors.DiskFull:
            raise Exhausted("PostgreSQL's disk is full: free some room, and the server will carry on") from None
        except psycopg.errors.UntranslatableCharacter as error:
            raise BadRequest(
                f"the PostgreSQL database cannot hold this name ({summarise(error)}): "
                "choose another, or use a database whose encoding is UTF8"
            ) from None
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            self.close()
            if self._may_retry:
                return self.run(work)
            raise unavailable(error) from None
        finally:
            if self._db and self._db.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                self.close()

    def break_if_stalled(self, seconds: float) -> None:
        """Makes the running statement fail if it has had no answer for `seconds`. Any thread may call this.

        It shuts the socket, because a request to cancel would wait on the same silent server.
        """
        with self._socket_lock:
            started = self._statement_started
            if self._socket and started is not None and time.monotonic() - started > seconds:
                self._may_retry = False
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._socket_lock:
            if self._socket:
                self._socket.close()
                self._socket = None
        if self._db:
            self._db.close()
            self._db = None


def summarise(error: psycopg.Error) -> str:
    """Returns the first line of the error, for a message."""
    return clip(re.sub(r"\s+", " ", str(error).partition("\n")[0]), 300)


def unavailable(error: psycopg.Error) -> Unavailable:
    return Unavailable(f"PostgreSQL cannot be used just now: {summarise(error)}")


def in_transaction(session: Session, work: Callable[[Session], T]) -> T:
    """If `work` raises, `PostgresConnection.run` closes the connection, which rolls the transaction back."""
    session.execute("BEGIN")
    result = work(session)
    session.execute("COMMIT")
    return result
