"""Reads and writes the table that holds the action cache's entries."""

import time
from collections.abc import Sequence
from typing import Any

from .connections import Database, Session, insert

KEYS_PER_PAGE = 2000
# An entry's time of last use is updated at most this often, so that nearly all hits need no write.
USE_NOTED_EVERY_SECONDS = 3600.0
# An entry that seems this much newer than a bot's result was dated by a wrong clock, and must not block results.
WRONG_CLOCK_SECONDS = 600

_REPLACE = "ON CONFLICT (key) DO UPDATE SET used_at = excluded.used_at, result = excluded.result"


def store_results(session: Session, rows: Sequence[tuple[bytes, float, Any]]) -> None:
    insert(session, "action_cache", rows, _REPLACE)


def store_late_results(session: Session, rows: Sequence[tuple[bytes, float, Any]]) -> None:
    """For results that have waited in the journal. An entry that a client has stored meanwhile is newer, and stays."""
    ahead = "action_cache.used_at - excluded.used_at"
    insert(session, "action_cache", rows, f"{_REPLACE} WHERE {ahead} <= 0 OR {ahead} > {WRONG_CLOCK_SECONDS}")


def _among(keys: Sequence[bytes]) -> str:
    return f"key IN ({','.join('?' * len(keys))})"


class ActionResults:
    """Implements the storage's `ResultTable`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def look_up(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        select = f"SELECT * FROM action_cache WHERE {_among(keys)}"
        rows = await self._database.read(lambda session: session.execute(select, keys))
        now = time.time()
        if stale := [key for key, used_at, _ in rows if used_at < now - USE_NOTED_EVERY_SECONDS]:
            update = f"UPDATE action_cache SET used_at = ? WHERE {_among(stale)}"
            # A hit neither waits for this write nor fails with it.
            noted = self._database.write(lambda session: session.execute(update, [now, *stale]))
            noted.add_done_callback(lambda done: done.exception())
        return {key: result for key, _, result in rows}

    async def stored_after(self, key: bytes, moment: float) -> bytes | None:
        select = "SELECT result FROM action_cache WHERE key = ? AND used_at > ? AND used_at <= ?"
        rows = await self._database.read(
            lambda session: session.execute(select, [key, moment, moment + WRONG_CLOCK_SECONDS])
        )
        return rows[0][0] if rows else None

    async def store(self, key: bytes, result: bytes) -> None:
        await self._database.write(lambda session: store_results(session, [(key, time.time(), result)]))

    async def keys_after(self, last: bytes) -> list[bytes]:
        select = f"SELECT key FROM action_cache WHERE key > ? ORDER BY key LIMIT {KEYS_PER_PAGE}"
        return [key for (key,) in await self._database.read(lambda session: session.execute(select, [last]))]
