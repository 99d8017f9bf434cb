"""Keeps quiet streams open. A proxy resets one that has sent nothing for a while, and pings do not count."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

from ...common.limits import HEARTBEAT_SECONDS

T = TypeVar("T")


async def with_heartbeats(replies: AsyncGenerator[T], heartbeat: Callable[[], T]) -> AsyncGenerator[T]:
    """The replies, with `heartbeat()` after each `HEARTBEAT_SECONDS` without one."""
    async with aclosing(replies):
        while True:
            # In a task, because a timeout around the wait would end the generator.
            pending = asyncio.ensure_future(anext(replies, None))
            try:
                while not (await asyncio.wait([pending], timeout=HEARTBEAT_SECONDS))[0]:
                    yield heartbeat()
            except BaseException:
                pending.cancel()
                await asyncio.gather(pending, return_exceptions=True)
                raise
            if (reply := pending.result()) is None:
                return
            yield reply
