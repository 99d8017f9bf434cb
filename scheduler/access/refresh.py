"""Runs one reload at a time, and lets everyone who needs fresh data wait for that same reload."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable


class Refresh:
    def __init__(self, load: Callable[[], Awaitable[None]], gap_seconds: float) -> None:
        """Loads start at least `gap_seconds` apart."""
        self._load, self._gap_seconds = load, gap_seconds
        self._task: asyncio.Task[None] | None = None
        self._started_at = -math.inf

    async def __call__(self) -> None:
        await asyncio.shield(self.start())

    def start(self) -> "asyncio.Task[None]":
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
            # Everyone who waited may have left by the time that it fails.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._task

    async def _run(self) -> None:
        await asyncio.sleep(max(0, self._started_at + self._gap_seconds - time.monotonic()))
        self._started_at = time.monotonic()
        await self._load()
