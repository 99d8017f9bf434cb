"""The action cache's table. Lookups that arrive together share one query."""

import asyncio
import time
from collections.abc import Sequence

from .database import Database, Session
from .entries import store_results

KEYS_PER_QUERY_MAX = 256
# How stale an entry's time of last use may be. Sparing these writes is what keeps hits cheap.
USE_NOTED_EVERY_SECONDS = 3600.0


def _select(session: Session, keys: Sequence[bytes]) -> list[tuple[bytes, float, bytes]]:
    return session.execute(f"SELECT * FROM action_cache WHERE key IN ({','.join('?' * len(keys))})", keys)


class Results:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._asked: list[tuple[bytes, asyncio.Future[bytes | None]]] = []
        self._task: asyncio.Task[None] | None = None

    def get(self, key: bytes) -> "asyncio.Future[bytes | None]":
        self._asked.append((key, future := asyncio.get_running_loop().create_future()))
        self._task = self._task or asyncio.create_task(self._answer())
        return future

    async def put(self, key: bytes, result: bytes) -> None:
        await self._database.write(lambda session: store_results(session, [(key, time.time(), result)]))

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
        rows = await self._database.read(lambda session: _select(session, keys))
        now = time.time()
        if stale := [key for key, used_at, _ in rows if used_at < now - USE_NOTED_EVERY_SECONDS]:
            sql = f"UPDATE action_cache SET used_at = ? WHERE key IN ({','.join('?' * len(stale))})"
            # A hit neither waits for this nor fails with it.
            noted = self._database.write(lambda session: session.execute(sql, [now, *stale]))
            noted.add_done_callback(lambda done: done.exception())
        return {key: result for key, _, result in rows}
