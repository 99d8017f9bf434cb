"""The ledger in PostgreSQL, shared by replicas.

Every change is one statement with a small reply, so a frozen replica holds no lock. Times come from
the database's clock.
"""

import asyncio
import contextlib
import os
import socket
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg

from ..common.errors import Exhausted, MatchyardError, SetupError, Unavailable
from ..common.text import clip
from .batching import detach
from .digests import Digest
from .ledger import GRACE_MICROSECONDS, ROWS_MAX, UPLOAD_MICROSECONDS, VERSION, Copy, State, check_version
from .store import KEY_BYTES, Entry, pack_keys, unpack_key

_CONNECT_SECONDS = 5
_STATEMENT_SECONDS = 20
_SETUP_LOCK = int.from_bytes(b"my-blobs")

_SCHEMA = """
CREATE TABLE blob_ledger (
    key bytea PRIMARY KEY, size bigint NOT NULL, serial bigint NOT NULL, used bigint NOT NULL, kept_until bigint
) WITH (autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX ON blob_ledger (used, serial);
CREATE INDEX ON blob_ledger (kept_until) WHERE kept_until IS NOT NULL;
CREATE TABLE blob_loose (serial bigint PRIMARY KEY, key bytea NOT NULL, due bigint NOT NULL);
CREATE INDEX ON blob_loose (due);
CREATE TABLE blob_state (
    version integer NOT NULL, identity text NOT NULL, blobs bigint NOT NULL DEFAULT 0, size bigint NOT NULL DEFAULT 0,
    losses bigint NOT NULL DEFAULT 0, evictor bigint NOT NULL DEFAULT 0
);
"""

_NOW = "(SELECT (extract(epoch FROM statement_timestamp()) * 1000000)::bigint)"
# One row for each key in %(keys)b, with its position and its element of %(numbers)s.
_NAMED = f"""named AS MATERIALIZED (
    SELECT n, number, substring(%(keys)b::bytea FROM (n::integer - 1) * {KEY_BYTES} + 1 FOR {KEY_BYTES}) AS key
    FROM unnest(%(numbers)s::bigint[]) WITH ORDINALITY AS given (number, n))"""

# Rows are locked in the order of their keys, so that replicas do not deadlock.
_USE = f"""WITH {_NAMED},
    locked AS (SELECT key, n FROM named JOIN blob_ledger USING (key) ORDER BY key FOR UPDATE OF blob_ledger),
    changed AS (
        UPDATE blob_ledger SET used = {_NOW}, kept_until = coalesce({_NOW} + nullif(%(keep)s::bigint, 0), kept_until)
        FROM locked WHERE blob_ledger.key = locked.key RETURNING n, serial)
    SELECT array_agg(n), array_agg(serial) FROM changed"""

_RECORD = f"""WITH
    added AS (
        INSERT INTO blob_ledger SELECT key, size, serial, {_NOW}
        FROM unnest(%(serials)s::bigint[], %(sizes)s::bigint[]) AS given (serial, size) JOIN blob_loose USING (serial)
        WHERE due > {_NOW} + {GRACE_MICROSECONDS} ORDER BY key ON CONFLICT DO NOTHING RETURNING serial, size),
    held AS (DELETE FROM blob_loose WHERE serial IN (SELECT serial FROM added)),
    spare AS (
        UPDATE blob_loose SET due = 0
        WHERE serial = ANY (%(serials)s::bigint[]) AND serial NOT IN (SELECT serial FROM added))
    UPDATE blob_state SET blobs = blobs + total.count, size = size + total.bytes
    FROM (SELECT count(*), coalesce(sum(size), 0) AS bytes FROM added) AS total RETURNING total.count"""

_REMOVE = f"""WITH {_NAMED},
    locked AS (SELECT key FROM named JOIN blob_ledger USING (key) WHERE {{condition}}
        ORDER BY key FOR UPDATE OF blob_ledger),
    removed AS (DELETE FROM blob_ledger WHERE key IN (SELECT key FROM locked) RETURNING key, serial, size),
    loosened AS (INSERT INTO blob_loose SELECT serial, key, 0 FROM removed)
    UPDATE blob_state SET blobs = blobs - total.count, size = size - total.bytes, losses = losses + {{losses}}
    FROM (SELECT count(*), coalesce(sum(size), 0) AS bytes FROM removed) AS total RETURNING total.count"""
_LOSE = _REMOVE.format(condition="serial = number", losses="total.count")
_EVICT = _REMOVE.format(condition="used = number AND (SELECT evictor FROM blob_state) = %(evictor)s", losses="0")


def _array(numbers: Sequence[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _named(rows: Sequence[tuple[Digest, int]]) -> dict[str, object]:
    return {"keys": pack_keys([row[0] for row in rows]), "numbers": _array([row[1] for row in rows])}


def _failure(error: psycopg.Error) -> MatchyardError:
    if isinstance(error, psycopg.errors.DiskFull):
        return Exhausted("PostgreSQL's disk is full")
    return Unavailable(f"PostgreSQL is unavailable: {clip(' '.join(str(error).split()), 300)}")


async def _connect(url: str) -> psycopg.AsyncConnection:
    try:
        return await psycopg.AsyncConnection.connect(
            url, autocommit=True, connect_timeout=_CONNECT_SECONDS, client_encoding="UTF8"
        )
    except psycopg.ProgrammingError:
        # Its message would quote the URL, password and all.
        raise SetupError("the PostgreSQL URL is malformed: write postgresql://USER:PASSWORD@HOST/DATABASE") from None


def _cut(connection: psycopg.AsyncConnection) -> None:
    """Fails a statement that gets no answer. Cancelling it would wait on the same silent server."""
    with contextlib.suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as link:
        link.shutdown(socket.SHUT_RDWR)


class _Line:
    """One connection, made again whenever it has broken."""

    def __init__(self, url: str, settings: str = "") -> None:
        self._url = url
        # A plan that was made for an empty table, or without its index, would be kept while the table grows.
        self._settings = f"SET jit = off; SET enable_seqscan = off; SET plan_cache_mode = force_custom_plan; {settings}"
        self._connection: psycopg.AsyncConnection | None = None
        self._turn = asyncio.Lock()
        self._outage: psycopg.Error | None = None

    async def run(self, statement: str, parameters: Mapping[str, object] | None = None) -> list[Any]:
        try:
            return await asyncio.shield(detach(self._run(statement, parameters)))
        except psycopg.Error as error:
            raise _failure(error) from error

    async def _run(self, statement: str, parameters: Mapping[str, object] | None) -> list[Any]:
        earlier_outage = self._outage
        async with self._turn:
            # Those who queued behind a failed attempt do not each wait for their own.
            if self._outage and self._outage is not earlier_outage:
                raise self._outage
            try:
                if self._connection:
                    with contextlib.suppress(psycopg.OperationalError):
                        return await self._execute(self._connection, statement, parameters)
                self._connection = await _connect(self._url)
                await self._execute(self._connection, self._settings, None)
                return await self._execute(self._connection, statement, parameters)
            except psycopg.OperationalError as error:
                self._outage = error
                raise

    async def _execute(
        self, connection: psycopg.AsyncConnection, statement: str, parameters: Mapping[str, object] | None
    ) -> list[Any]:
        watchdog = asyncio.get_running_loop().call_later(_STATEMENT_SECONDS, _cut, connection)
        try:
            cursor = await connection.execute(statement, parameters, binary=parameters is not None)
            return await cursor.fetchall() if cursor.description else []
        except psycopg.Error:
            self._connection = None
            await connection.close()
            raise
        finally:
            watchdog.cancel()

    async def close(self) -> None:
        async with self._turn:
            if self._connection:
                await self._connection.close()


class PostgresLedger:
    """A `Ledger`. Made by `open`."""

    def __init__(self, url: str) -> None:
        # Losing the last moments' uses in a crash costs little, and waiting for the disk on each would cost much.
        self._uses = _Line(url, "SET synchronous_commit = off")
        self._writes = _Line(url)
        self._upkeep = _Line(url)

    @classmethod
    async def open(cls, url: str) -> "PostgresLedger":
        try:
            async with await _connect(url) as connection, connection.transaction():
                await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
                await connection.execute(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
                if await (await connection.execute("SELECT WHERE to_regclass('blob_state') IS NULL")).fetchall():
                    await connection.execute(_SCHEMA)
                    await connection.execute("INSERT INTO blob_state VALUES (%s, %s)", (VERSION, uuid.uuid4().hex))
                for (version,) in await (await connection.execute("SELECT version FROM blob_state")).fetchall():
                    check_version(version, "the record of blobs in PostgreSQL")
        except psycopg.OperationalError as error:
            raise _failure(error) from None
        except psycopg.Error as error:
            raise SetupError(f"cannot set up the record of blobs in PostgreSQL: {clip(str(error), 300)}") from None
        return cls(url)

    async def state(self) -> State:
        return State(*(await self._upkeep.run("SELECT identity, blobs, size, losses, evictor FROM blob_state"))[0])

    async def use(self, digests: Sequence[Digest], keep_microseconds: int) -> dict[Digest, int]:
        parameters = {"keys": pack_keys(digests), "numbers": _array([0] * len(digests)), "keep": keep_microseconds}
        [(positions, serials)] = await self._uses.run(_USE, parameters)
        return {digests[position - 1]: serial for position, serial in zip(positions or (), serials or (), strict=True)}

    async def announce(self, copies: Sequence[Copy]) -> None:
        await self._writes.run(
            f"""WITH {_NAMED} INSERT INTO blob_loose
                SELECT number, key, {_NOW} + {UPLOAD_MICROSECONDS + GRACE_MICROSECONDS} FROM named
                ON CONFLICT DO NOTHING""",
            _named(copies),
        )

    async def record(self, copies: Sequence[Copy]) -> int:
        serials, sizes = _array([copy.serial for copy in copies]), _array([copy.digest.size for copy in copies])
        return int((await self._writes.run(_RECORD, {"serials": serials, "sizes": sizes}))[0][0])

    async def lose(self, copies: Sequence[Copy]) -> None:
        await self._writes.run(_LOSE, _named(copies))

    async def appoint(self, evictor: int) -> None:
        await self._upkeep.run("UPDATE blob_state SET evictor = %(evictor)s", {"evictor": evictor})

    async def evict(self, entries: Sequence[Entry], evictor: int) -> int:
        parameters = _named([(entry.digest, entry.used) for entry in entries]) | {"evictor": evictor}
        return int((await self._upkeep.run(_EVICT, parameters))[0][0])

    async def oldest(self, after: Entry | None) -> list[Entry]:
        rows = await self._upkeep.run(
            f"""SELECT key, used, serial, coalesce(kept_until, 0) > {_NOW} FROM blob_ledger
                WHERE (used, serial) > (%(used)s::bigint, %(serial)s::bigint) ORDER BY used, serial LIMIT {ROWS_MAX}""",
            {"used": after.used if after else -1, "serial": after.serial if after else 0},
        )
        return [Entry(unpack_key(key), used, serial, kept) for key, used, serial, kept in rows]

    async def kept_bytes(self) -> int:
        rows = await self._upkeep.run(f"SELECT coalesce(sum(size), 0) FROM blob_ledger WHERE kept_until > {_NOW}")
        return int(rows[0][0])

    async def garbage(self) -> list[Copy]:
        rows = await self._upkeep.run(f"SELECT key, serial FROM blob_loose WHERE due <= {_NOW} LIMIT {ROWS_MAX}", {})
        return [Copy(unpack_key(key), serial) for key, serial in rows]

    async def deleted(self, copies: Sequence[Copy]) -> None:
        serials = _array([copy.serial for copy in copies])
        await self._upkeep.run(
            "DELETE FROM blob_loose WHERE serial = ANY (%(serials)s::bigint[])", {"serials": serials}
        )

    async def close(self) -> None:
        for line in (self._uses, self._writes, self._upkeep):
            await line.close()
