"""Reads and writes the table that holds the action cache's entries."""

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from . import large_results
from .connections import Database, Session, insert
from .large_results import RESULT

KEYS_PER_PAGE = 2000
# A hit updates its entry's time of last use at most this often, so that nearly all hits need no write.
USE_NOTED_EVERY_SECONDS = 3600.0
# The uses in between are remembered for this many entries, and stored before the cache is trimmed.
USES_REMEMBERED_MAX = 100_000
USES_PER_STATEMENT = 256
# An entry that seems this much newer than a bot's result was dated by a wrong clock, and must not block results.
WRONG_CLOCK_SECONDS = 600

_COLUMNS = ("used_at", "stored_at", "source", "result", "result_hash")
_REPLACE = "ON CONFLICT (key) DO UPDATE SET " + ", ".join(f"{column} = excluded.{column}" for column in _COLUMNS)
_STORED_AT = "coalesce(action_cache.stored_at, action_cache.used_at)"  # The first format had no `stored_at`.


Rows = Sequence[tuple[bytes, float, Any]]  # The key, the time and the result of each entry.
Sources = Mapping[bytes, bytes | None]  # A CacheEntrySource, by key.


def store_results(session: Session, rows: Rows, sources: Sources | None = None, condition: str = "") -> None:
    stored = large_results.store(session, [(key, at, at, (sources or {}).get(key), result) for key, at, result in rows])
    insert(session, f"action_cache (key, {', '.join(_COLUMNS)})", stored, f"{_REPLACE} {condition}")


def store_late_results(session: Session, rows: Rows, sources: Sources | None = None) -> None:
    """For results that have waited in the journal. An entry that a client has stored meanwhile is newer, and stays."""
    ahead = f"{_STORED_AT} - excluded.stored_at"
    store_results(session, rows, sources, f"WHERE {ahead} <= 0 OR {ahead} > {WRONG_CLOCK_SECONDS}")


def _store_uses(uses: Sequence[tuple[bytes, float]], session: Session) -> None:
    session.execute(
        f"UPDATE action_cache SET used_at = uses.column2 FROM (VALUES {','.join(['(?, ?)'] * len(uses))}) AS uses "
        "WHERE key = uses.column1 AND used_at < uses.column2",
        [value for use in uses for value in use],
    )


def _among(keys: Sequence[bytes]) -> str:
    return f"key IN ({','.join('?' * len(keys))})"


class ActionResults:
    """Implements the storage's `ResultTable`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._uses: OrderedDict[bytes, float] = OrderedDict()

    async def look_up(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        select = f"SELECT key, used_at, {RESULT} FROM action_cache WHERE {_among(keys)}"
        rows = await self._database.read(lambda session: session.execute(select, keys))
        now = time.time()
        for key, _, _ in rows:
            self.note_use(key)
        if stale := [key for key, used_at, _ in rows if used_at < now - USE_NOTED_EVERY_SECONDS]:
            update = f"UPDATE action_cache SET used_at = ? WHERE {_among(stale)}"
            # A hit neither waits for this write nor fails with it.
            noted = self._database.write(lambda session: session.execute(update, [now, *stale]))
            noted.add_done_callback(lambda done: done.exception())
        return {key: result for key, _, result in rows}

    def note_use(self, key: bytes) -> None:
        self._uses[key] = time.time()
        self._uses.move_to_end(key)
        if len(self._uses) > USES_REMEMBERED_MAX:
            self._uses.popitem(last=False)

    async def stored_after(self, key: bytes, moment: float) -> bytes | None:
        select = f"SELECT {RESULT} FROM action_cache WHERE key = ? AND {_STORED_AT} > ? AND {_STORED_AT} <= ?"
        rows = await self._database.read(
            lambda session: session.execute(select, [key, moment, moment + WRONG_CLOCK_SECONDS])
        )
        return rows[0][0] if rows else None

    async def store(self, key: bytes, result: bytes, source: bytes | None) -> None:
        await self._database.write(lambda session: store_results(session, [(key, time.time(), result)], {key: source}))

    async def store_uses(self) -> None:
        for _ in range(0, len(self._uses), USES_PER_STATEMENT):
            if uses := [self._uses.popitem(last=False) for _ in range(min(len(self._uses), USES_PER_STATEMENT))]:
                await self._database.write(partial(_store_uses, uses))

    async def keys_after(self, last: bytes) -> list[bytes]:
        select = f"SELECT key FROM action_cache WHERE key > ? ORDER BY key LIMIT {KEYS_PER_PAGE}"
        return [key for (key,) in await self._database.read(lambda session: session.execute(select, [last]))]
