"""Lets other calls run during a loop over many jobs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.004
# `sleep(0)` would let each waiting call take only one of its several steps.
PAUSE_SECONDS = 0.001


async def paced(items: Iterable[T], clock: Callable[[], float]) -> AsyncIterator[T]:
    """The items, with a pause whenever the loop over them has had a whole turn. A short loop never pauses."""
    turn_ends_at = clock() + TURN_SECONDS
    for item in items:
        yield item
        if clock() > turn_ends_at:
            await asyncio.sleep(PAUSE_SECONDS)
            turn_ends_at = clock() + TURN_SECONDS
