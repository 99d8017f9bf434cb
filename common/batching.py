"""Serves many concurrent callers with one query or one commit."""

import asyncio
from collections.abc import Awaitable, Callable, Sized
from typing import Generic, TypeVar

from .tasks import detach

Request = TypeVar("Request", bound=Sized)
T = TypeVar("T")


class Batcher(Generic[Request, T]):
    """Runs one batch at a time. The requests that arrive meanwhile make up the next batch.

    Each request is a collection of items, and a batch takes no more requests once it has `items_max` items.
    Every request in a batch gets the result of the whole batch, or its exception.
    """

    def __init__(self, run: Callable[[list[Request]], Awaitable[T]], items_max: int) -> None:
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
            while self._waiting:
                batch = self._take()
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

    def _take(self) -> list[tuple[Request, asyncio.Future[T]]]:
        taken = items = 0
        while taken < len(self._waiting) and items < self._items_max:
            items += len(self._waiting[taken][0])
            taken += 1
        batch, self._waiting = self._waiting[:taken], self._waiting[taken:]
        return batch
