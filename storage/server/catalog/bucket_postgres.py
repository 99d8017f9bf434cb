"""The tables of a bucket's catalog in PostgreSQL, which replicas share.

Every change is one statement with a small reply, so a frozen replica holds no lock. Times come from the database's
clock, so the replicas' clocks need not agree.
"""

import asyncio
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import psycopg

from ....common.sql.postgres import CLOSE_SECONDS, PostgresConnection, set_up, summarise, unavailable
from ....common.sql.threads import ConnectionThreads, Session
from ...digests import Digest
from ..blobs.objects import FORMAT_VERSION, BucketObject, check_format
from .bucket_tables import (
    AHEAD_MICROSECONDS_MAX,
    GRACE_MICROSECONDS,
    UPLOAD_MICROSECONDS,
    BucketTables,
    CatalogState,
    covers_use,
)
from .interface import CatalogEntry
from .keys import KEY_BYTES, pack_keys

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
# This has a row for each of the joined keys in the first parameter, with its position and its element of the second.
_NAMED = f"""named AS MATERIALIZED (
    SELECT n, number, substring(?::bytea FROM (n::integer - 1) * {KEY_BYTES} + 1 FOR {KEY_BYTES}) AS key
    FROM unnest(?::bigint[]) WITH ORDINALITY AS given (number, n))"""

# Rows are locked in the order of their keys, so that replicas do not deadlock. A covered row is not locked.
_USE = f"""WITH {_NAMED},
    times AS MATERIALIZED (SELECT {_NOW} AS now, ?::bigint AS keep, ?::bigint AS grain),
    found AS MATERIALIZED (
        SELECT key, n, serial, {covers_use("now", "keep", "grain")} AS is_covered
        FROM named JOIN blob_ledger USING (key), times),
    locked AS (
        SELECT key, n FROM found JOIN blob_ledger USING (key) WHERE NOT is_covered
        ORDER BY key FOR UPDATE OF blob_ledger),
    changed AS (
        UPDATE blob_ledger SET
            used = greatest(now + 2 * grain, CASE WHEN used < now + {AHEAD_MICROSECONDS_MAX} THEN used END),
            kept_until = coalesce(now + 2 * grain + nullif(keep, 0), kept_until)
        FROM locked, times WHERE blob_ledger.key = locked.key RETURNING n, serial)
    SELECT array_agg(n), array_agg(serial)
    FROM (SELECT n, serial FROM changed UNION ALL SELECT n, serial FROM found WHERE is_covered) AS present"""

_ANNOUNCE = f"""WITH {_NAMED}
    INSERT INTO blob_loose SELECT number, key, {_NOW} + {UPLOAD_MICROSECONDS + GRACE_MICROSECONDS} FROM named
    ON CONFLICT DO NOTHING"""

_RECORD = f"""WITH
    added AS (
        INSERT INTO blob_ledger SELECT key, size, serial, {_NOW} + 2 * ?::bigint
        FROM unnest(?::bigint[], ?::bigint[]) AS given (serial, size) JOIN blob_loose USING (serial)
        WHERE due > {_NOW} + {GRACE_MICROSECONDS} ORDER BY key ON CONFLICT DO NOTHING RETURNING serial, size),
    held AS (DELETE FROM blob_loose WHERE serial IN (SELECT serial FROM added)),
    spare AS (
        UPDATE blob_loose SET due = 0
        WHERE serial = ANY (?::bigint[]) AND serial NOT IN (SELECT serial FROM added))
    UPDATE blob_state SET blobs = blobs + total.count, size = size + total.bytes
    FROM (SELECT count(*), coalesce(sum(size), 0) AS bytes FROM added) AS total
    RETURNING total.count, identity, blobs, size, losses, evictor"""

_REMOVE = f"""WITH {_NAMED},
    locked AS (SELECT key FROM named JOIN blob_ledger USING (key) WHERE {{condition}}
        ORDER BY key FOR UPDATE OF blob_ledger),
    removed AS (DELETE FROM blob_ledger WHERE key IN (SELECT key FROM locked) RETURNING key, serial, size),
    loosened AS (INSERT INTO blob_loose SELECT serial, key, 0 FROM removed)
    UPDATE blob_state SET blobs = blobs - total.count, size = size - total.bytes, losses = losses + {{losses}}
    FROM (SELECT count(*), coalesce(sum(size), 0) AS bytes FROM removed) AS total RETURNING total.count"""
_LOSE = _REMOVE.format(condition="serial = number", losses="total.count")
_EVICT = _REMOVE.format(condition="used = number AND (SELECT evictor FROM blob_state) = ?", losses="0")


def _array(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _named(rows: Sequence[tuple[Digest, int]]) -> list[object]:
    """Returns the two parameters of `_NAMED`."""
    return [pack_keys([row[0] for row in rows]), _array([row[1] for row in rows])]


def _set_up(session: Session) -> None:
    session.execute(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
    if session.execute("SELECT to_regclass('blob_state')") == [(None,)]:
        session.execute(_SCHEMA)
        session.execute("INSERT INTO blob_state VALUES (?, ?)", (FORMAT_VERSION, uuid.uuid4().hex))
    for (version,) in session.execute("SELECT version FROM blob_state"):
        check_format(version, "the record of blobs in PostgreSQL")


async def _run(thread: ConnectionThreads, sql: str, parameters: Sequence[Any]) -> list[Any]:
    try:
        return await thread.run(lambda session: session.execute(sql, parameters))
    except psycopg.Error as error:
        raise unavailable(summarise(error)) from error


class PostgresBucketTables(BucketTables):
    """Made by `open`. Lookups, uploads and upkeep have a connection each, so that none waits behind another."""

    BLOBS, LOOSE, STATE, NOW = "blob_ledger", "blob_loose", "blob_state", _NOW

    def __init__(self, url: str) -> None:
        # Otherwise a plan that was made for an empty table would be kept while the table grows.
        plans = "plan_cache_mode = force_custom_plan"
        # Losing the last moments' uses in a crash costs little, and waiting for the disk on each would cost much.
        settings = [plans, "synchronous_commit = off"], [plans], [plans]
        connections = [PostgresConnection(url, prepared="WITH", idle_seconds=10, settings=s) for s in settings]
        self._uses, self._uploads, self._upkeep = (ConnectionThreads("blob-catalog", [c]) for c in connections)

    @classmethod
    async def open(cls, url: str) -> "PostgresBucketTables":
        await set_up(url, _set_up, "the record of blobs in PostgreSQL")
        return cls(url)

    async def use(self, digests: Sequence[Digest], keep: int, grain: int) -> dict[Digest, int]:
        parameters = pack_keys(digests), _array([0] * len(digests)), keep, grain
        [(positions, serials)] = await _run(self._uses, _USE, parameters)
        return {digests[position - 1]: serial for position, serial in zip(positions or (), serials or (), strict=True)}

    async def announce(self, objects: Sequence[BucketObject]) -> None:
        await _run(self._uploads, _ANNOUNCE, _named(objects))

    async def record(self, objects: Sequence[BucketObject], grain: int) -> tuple[int, CatalogState]:
        serials, sizes = _array(serial for _, serial in objects), _array(digest.size for digest, _ in objects)
        [(recorded, *state)] = await _run(self._uploads, _RECORD, (grain, serials, sizes, serials))
        return int(recorded), CatalogState(*state)

    async def lose(self, objects: Sequence[BucketObject]) -> None:
        await _run(self._uploads, _LOSE, _named(objects))

    async def evict(self, entries: Sequence[CatalogEntry], evictor: int) -> int:
        [(evicted,)] = await self._execute(_EVICT, [*_named([(e.digest, e.used) for e in entries]), evictor])
        return int(evicted)

    async def close(self) -> None:
        await asyncio.gather(*(thread.close(CLOSE_SECONDS) for thread in (self._uses, self._uploads, self._upkeep)))

    async def _execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return await _run(self._upkeep, sql, parameters)
