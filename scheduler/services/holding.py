"""Keeps the streams that wait for jobs open while the engine recovers, or waits for room on its disk.

A build tool repeats a broken call for only seconds, and an action that nobody watches is cancelled in the end.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

from ...common.errors import Unavailable
from ...common.limits import HEARTBEAT_SECONDS
from ..engine import Engine

T = TypeVar("T")

LOOK_EVERY_SECONDS = 0.25


async def held_through_trouble(
    engine: Engine, replies: AsyncGenerator[T], resume: Callable[[T], AsyncGenerator[T]], heartbeat: Callable[[T], T]
) -> AsyncGenerator[T]:
    """Both functions get the latest reply. A stream that has not had one yet is refused like any other call."""
    latest: T | None = None
    while True:
        starts = engine.starts
        try:
            async with aclosing(replies):
                async for latest in replies:
                    yield latest
            return
        except Unavailable:
            if latest is None or (engine.starts == starts and not engine.trouble()):
                raise
        beat_at = time.monotonic()  # A heartbeat may be nearly due.
        while engine.trouble() and engine.is_worth_waiting_for():
            await asyncio.sleep(LOOK_EVERY_SECONDS)
            if time.monotonic() > beat_at:
                yield heartbeat(latest)
                beat_at = time.monotonic() + HEARTBEAT_SECONDS
        engine.check()
        replies = resume(latest)
