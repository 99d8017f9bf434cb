"""A PostgreSQL connection that reconnects by itself. Importing this module needs the `postgres` extra.

psycopg-pool does not fit. It keeps callers waiting while it reconnects with a growing delay, whereas the server has
to report an outage at once, and to carry on as soon as the database is back.
"""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..errors import BadRequest, Exhausted, SetupError, Unavailable
from ..text import clip
from .postgres_deadlines import OTHER_BACKEND, OWN_BACKEND, Backend, Watchdog
from .threads import ConnectionThreads, Session

T = TypeVar("T")

# How long closing waits for a statement that is still running.
CLOSE_SECONDS = 2.0
# How long a new connection waits for PostgreSQL to end its predecessor.
END_BACKEND_SECONDS = 3.0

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
    Every statement has a deadline, which `Watchdog` keeps. Call `set_up` first, which checks the URL.
    """

    def __init__(
        self,
        url: str,
        *,
        prepared: str,
        name: str = "matchyard",
        idle_seconds: int = 5,
        settings: Sequence[str] = (),
        is_patient: bool = False,
    ) -> None:
        # In the database's own encoding, text would come back as bytes from SQL_ASCII, and not at all from some others.
        ours = {"application_name": name, "client_encoding": "UTF8", "cursor_factory": psycopg.RawCursor}
        self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url) | ours
        # Without sequential scans, plans stay on the indexes that the schemas were designed for.
        idle = f"idle_in_transaction_session_timeout = '{idle_seconds}s'"
        self._settings = [idle, "jit = off", "enable_seqscan = off", *settings]
        self._prepared, self._is_patient = prepared, is_patient
        self._db: psycopg.Connection[Any] | None = None
        self._may_retry = False
        self._watchdog: Watchdog | None = None
        self._backend: Backend | None = None  # It outlasts the connection.

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        assert self._db and self._watchdog
        self._watchdog.statement = time.monotonic(), parameters
        try:
            prepare = sql.startswith(self._prepared)
            cursor = self._db.execute(_numbered(sql), parameters or None, prepare=prepare)
        finally:
            self._watchdog.statement = None
        self._may_retry = False
        has_rows = cursor.pgresult and cursor.pgresult.status == psycopg.pq.ExecStatus.TUPLES_OK
        return cursor.fetchall() if has_rows else []

    def run(self, work: Callable[[Session], T]) -> T:
        # If the first statement fails, the connection may have broken long ago while it was idle.
        self._may_retry = self._db is not None
        try:
            if not self._db:
                self._connect()
            return work(self)
        except psycopg.errors.DiskFull:
            raise Exhausted("PostgreSQL's disk is full: free some room, and the server will carry on") from None
        except psycopg.errors.UntranslatableCharacter as error:
            raise BadRequest(
                f"the PostgreSQL database cannot hold this name ({summarise(error)}): "
                "choose another, or use a database whose encoding is UTF8"
            ) from None
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            verdict = self._watchdog and self._watchdog.verdict
            self.close()
            if verdict:
                raise unavailable(verdict) from None
            if self._may_retry:
                return self.run(work)
            raise unavailable(summarise(error)) from None
        finally:
            if self._db and self._db.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                self.close()

    def _connect(self) -> None:
        self._db = psycopg.connect(autocommit=True, **self._options)
        self._watchdog = watchdog = Watchdog(self._db, self._options, is_patient=self._is_patient)
        try:
            self.execute("; ".join(f"SET {setting}" for setting in self._settings))
            watchdog.backend = Backend(*self.execute(OWN_BACKEND)[0])
            self._end_last_backend()
        except BaseException:
            self.close()
            raise
        self._backend = watchdog.backend

    def _end_last_backend(self) -> None:
        """A connection that we gave up on may still hold locks, or deliver a statement after those that follow it."""
        give_up_at = time.monotonic() + END_BACKEND_SECONDS
        while self._backend and self.execute(f"SELECT pg_terminate_backend(pid) {OTHER_BACKEND}", self._backend):
            if time.monotonic() > give_up_at:
                raise unavailable("it has not ended a connection that was given up")
            time.sleep(0.02)

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.close()
            self._watchdog = None
        if self._db:
            self._db.close()
            self._db = None


def _numbered(sql: str) -> str:
    """Turns each `?` into `$1`, `$2` and so on. psycopg would do it in Python, at 5% of a busy server's time."""
    return sql.replace("%", "%%").replace("?", "$%d") % tuple(range(1, sql.count("?") + 1))


def summarise(error: psycopg.Error) -> str:
    """Returns the first line of the error, for a message."""
    return clip(re.sub(r"\s+", " ", str(error).partition("\n")[0]), 300)


def unavailable(cause: str) -> Unavailable:
    return Unavailable(f"PostgreSQL cannot be used just now: {cause}")


def in_transaction(session: Session, work: Callable[[Session], T]) -> T:
    """If `work` raises, `PostgresConnection.run` closes the connection, which rolls the transaction back."""
    session.execute("BEGIN")
    result = work(session)
    session.execute("COMMIT")
    return result


async def set_up(url: str, work: Callable[[Session], None], what: str) -> None:
    """Checks the URL, and makes or upgrades the tables of `what` in one transaction, however long that takes."""
    try:
        connection = PostgresConnection(url, prepared="INSERT", idle_seconds=10, is_patient=True)
    except psycopg.ProgrammingError:
        # The message from psycopg may quote the password.
        raise SetupError("--store is not a valid URL: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE") from None
    thread = ConnectionThreads("set-up", [connection])
    try:
        await thread.run(lambda session: in_transaction(session, work))
    except psycopg.Error as error:
        raise SetupError(f"cannot set up {what}: {summarise(error)}") from None
    finally:
        await thread.close(CLOSE_SECONDS)
