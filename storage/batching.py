"""Doing the work of many callers in one go, and work that outlives its caller."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sized
from typing import Any, Generic, TypeVar

log = logging.getLogger(__name__)

Request = TypeVar("Request", bound=Sized)
T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()


def detach(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs `work` to its end. Its failure reaches only those who await the task."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()


@contextlib.asynccontextmanager
async def background(upkeep: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs an endless loop for as long as the block lasts."""

    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            log.error("upkeep of the blob store hit a bug and has stopped", exc_info=task.exception())

    task = asyncio.create_task(upkeep)
    task.add_done_callback(report)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


class Batcher(Generic[Request, T]):
    """Requests that arrive while one batch runs make up the next, and all get that batch's outcome."""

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
