"""The action cache's entries, with what is known of them in memory. Lookups that arrive together share one query."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Protocol

from ...common.errors import MatchyardError
from .bloom_filter import BloomFilter

KEYS_PER_QUERY_MAX = 256


class ResultTable(Protocol):
    """Where entries rest. That is the scheduler's database, so that a job's end and its entry are one commit."""

    async def look_up(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Those that exist. This counts as a use of them."""

    async def store(self, key: bytes, result: bytes) -> None: ...

    async def keys_after(self, last: bytes) -> list[bytes]:
        """The next page of all keys, in order."""


class CachedResults:
    def __init__(self, table: ResultTable) -> None:
        self._table = table
        self._unfolded: dict[bytes, bytes] = {}  # In the journal, and not yet in the table.
        self._filter = BloomFilter()
        self._asked: list[tuple[bytes, asyncio.Future[bytes | None]]] = []
        self._task: asyncio.Task[None] | None = None

    async def load_keys(self) -> None:
        """Learns every key, after which a miss needs no query. Only for a table that no other process writes."""
        with contextlib.suppress(MatchyardError):
            last = b""
            while keys := await self._table.keys_after(last):
                self._filter.add(keys)
                last = keys[-1]
            self._filter.is_complete = True

    def note_journalled(self, results: dict[bytes, bytes]) -> None:
        self._unfolded |= results
        self._filter.add(results)

    def note_folded(self) -> None:
        self._unfolded.clear()

    async def get(self, key: bytes) -> bytes | None:
        if self._filter.rules_out(key):
            return None
        if key in self._unfolded:
            return self._unfolded[key]
        future: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self._asked.append((key, future))
        self._task = self._task or asyncio.create_task(self._answer())
        return await future

    async def put(self, key: bytes, result: bytes) -> None:
        self._filter.add([key])
        await self._table.store(key, result)
        self._unfolded.pop(key, None)

    async def _answer(self) -> None:
        while asked := self._asked[:KEYS_PER_QUERY_MAX]:
            del self._asked[:KEYS_PER_QUERY_MAX]
            try:
                found = await self._table.look_up([key for key, _ in asked])
            except Exception as error:
                for _, future in asked:
                    if not future.done():
                        future.set_exception(error)
                continue
            for key, future in asked:
                if not future.done():
                    future.set_result(found.get(key))
        self._task = None
