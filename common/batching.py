"""Serves many concurrent callers with one query or one commit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sized
from typing import Generic, TypeVar

from .tasks import detach

Request = TypeVar("Request", bound=Sized)
T = TypeVar("T")

_GATHER_ROUNDS_MAX = 4


class Batcher(Generic[Request, T]):
    """Runs one batch at a time. The requests that arrive meanwhile make up the next batch.

    With `gather_seconds`, a request waits that long for company, and up to four times as long while more arrives.
    It waits only if a request had company in the last second.
    Each request is a collection of items, and a batch takes no more requests once it has `items_max` items.
    Every request in a batch gets the result of the whole batch, or its exception.
    """

    def __init__(self, run: Callable[[list[Request]], Awaitable[T]], items_max: int, gather_seconds: float = 0) -> None:
        self._gather_seconds, self._gather_until = gather_seconds, 0.0
        self._run, self._items_max = run, items_max
        self._waiting: list[tuple[Request, asyncio.Future[T]]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, request: Request) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        self._task = self._task or detach(self._drain())
        return future

    async def idle(self) -> None:
        """Returns once every request so far has been answered."""
        if self._task:
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        try:
            if time.monotonic() < self._gather_until:
                await self._gather()
            while self._waiting:
                batch = self._take()
                if self._gather_seconds and (len(batch) > 1 or self._waiting):
                    self._gather_until = time.monotonic() + 1
                try:
                    outcome = await self._run([request for request, _ in batch])
                except Exception as error:
                    for _, future in batch:
                        if not future.done():
                            future.set_exception(error)
                else:
                    for _, future in batch:
                        if not future.done():
                            future.set_result(outcome)
        finally:
            self._task = None

    async def _gather(self) -> None:
        for _ in range(_GATHER_ROUNDS_MAX):
            waiting = len(self._waiting)
            await asyncio.sleep(self._gather_seconds)
            if len(self._waiting) == waiting:
                return

    def _take(self) -> list[tuple[Request, asyncio.Future[T]]]:
        taken = items = 0
        while taken < len(self._waiting) and items < self._items_max:
            items += len(self._waiting[taken][0])
            taken += 1
        batch, self._waiting = self._waiting[:taken], self._waiting[taken:]
        return batch
