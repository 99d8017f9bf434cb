"""The action cache's table, with what is known of it in memory. Lookups that arrive together share one query."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from functools import partial

from ...common.errors import MatchyardError
from .database import Database, Session
from .entries import store_results
from .sieve import Sieve

KEYS_PER_QUERY_MAX = 256
KEYS_SIFTED_PER_STEP = 2000
# How stale an entry's time of last use may be. Sparing these writes is what keeps hits cheap.
USE_NOTED_EVERY_SECONDS = 3600.0


def _select(keys: Sequence[bytes], session: Session) -> list[tuple[bytes, float, bytes]]:
    return session.execute(f"SELECT * FROM action_cache WHERE key IN ({','.join('?' * len(keys))})", keys)


def _keys_after(last: bytes, session: Session) -> list[bytes]:
    sql = f"SELECT key FROM action_cache WHERE key > ? ORDER BY key LIMIT {KEYS_SIFTED_PER_STEP}"
    return [key for (key,) in session.execute(sql, [last])]


class Results:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unfolded: dict[bytes, bytes] = {}  # In the journal, and not yet in the table.
        self._sieve = Sieve()
        self._asked: list[tuple[bytes, asyncio.Future[bytes | None]]] = []
        self._task: asyncio.Task[None] | None = None

    async def sift(self) -> None:
        """Learns every key, after which a miss needs no query. Only for a table that no other process writes."""
        with contextlib.suppress(MatchyardError):
            last = b""
            while keys := await self._database.read(partial(_keys_after, last)):
                self._sieve.add(keys)
                last = keys[-1]
            self._sieve.is_complete = True

    def note_journalled(self, results: dict[bytes, bytes]) -> None:
        self._unfolded |= results
        self._sieve.add(results)

    def note_folded(self) -> None:
        self._unfolded.clear()

    async def get(self, key: bytes) -> bytes | None:
        if self._sieve.rules_out(key):
            return None
        if key in self._unfolded:
            return self._unfolded[key]
        future: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self._asked.append((key, future))
        self._task = self._task or asyncio.create_task(self._answer())
        return await future

    async def put(self, key: bytes, result: bytes) -> None:
        self._sieve.add([key])
        await self._database.write(lambda session: store_results(session, [(key, time.time(), result)]))
        self._unfolded.pop(key, None)

    async def _answer(self) -> None:
        while asked := self._asked[:KEYS_PER_QUERY_MAX]:
            del self._asked[:KEYS_PER_QUERY_MAX]
            try:
                found = await self._look_up([key for key, _ in asked])
            except Exception as error:
                for _, future in asked:
                    if not future.done():
                        future.set_exception(error)
                continue
            for key, future in asked:
                if not future.done():
                    future.set_result(found.get(key))
        self._task = None

    async def _look_up(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        rows = await self._database.read(partial(_select, keys))
        now = time.time()
        if stale := [key for key, used_at, _ in rows if used_at < now - USE_NOTED_EVERY_SECONDS]:
            sql = f"UPDATE action_cache SET used_at = ? WHERE key IN ({','.join('?' * len(stale))})"
            # A hit neither waits for this nor fails with it.
            noted = self._database.write(lambda session: session.execute(sql, [now, *stale]))
            noted.add_done_callback(lambda done: done.exception())
        return {key: result for key, _, result in rows}
