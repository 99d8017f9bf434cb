"""Recognises a request that a client repeats because it did not get the reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from weakref import WeakValueDictionary

from ....common.lru import LruCache
from ...database import history
from ...database.connections import Session
from ...database.job_index import request_label

RECENT_REQUESTS_MAX = 10_000


class Requests:
    def __init__(self, query: Callable[[Callable[[Session], list[int]]], Awaitable[list[int]]]) -> None:
        self._query = query
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._recent: LruCache[int, bool] = LruCache(RECENT_REQUESTS_MAX)

    def earlier_jobs(
        self, user: str, request_id: str, *, is_first_try: bool = False
    ) -> AbstractAsyncContextManager[list[int]]:
        """Gives the ids of the jobs that this request has already made. Another try of it waits for the block's end.

        A first try costs no query, unless its id was seen lately: a later try can overtake it, and a proxy can copy it.
        """
        return self._one_try(request_label(user, request_id), is_first_try) if request_id else nullcontext([])

    @asynccontextmanager
    async def _one_try(self, key: int, is_first_try: bool) -> AsyncIterator[list[int]]:
        is_new = is_first_try and not self._recent.peek(key)
        self._recent.put(key, True)
        async with self._locks.setdefault(key, asyncio.Lock()):
            yield [] if is_new else await self._query(lambda session: history.labelled(session, key))
