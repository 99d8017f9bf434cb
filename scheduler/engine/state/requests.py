"""Recognises a request that a client repeats because it did not get the reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from ...database import history
from ...database.connections import Session
from ...database.job_index import request_label


class Requests:
    def __init__(self, query: Callable[[Callable[[Session], list[int]]], Awaitable[list[int]]]) -> None:
        self._query = query
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def earlier_jobs(self, user: str, request_id: str) -> AsyncIterator[list[int]]:
        """Gives the ids of the jobs that this request has already made. Another try of it waits for the block's end."""
        key = request_label(user, request_id)
        async with self._locks.setdefault(key, asyncio.Lock()):
            yield await self._query(lambda session: history.labelled(session, key))
