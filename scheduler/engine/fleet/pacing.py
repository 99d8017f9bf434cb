"""Walks a large fleet without holding up the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from ...core.model import Bot

BOTS_PER_TURN = 1000
# `sleep(0)` would let each waiting call take only one of its several steps.
PAUSE_SECONDS = 0.001


async def pause_if_large(bots: int) -> None:
    if bots > BOTS_PER_TURN:
        await asyncio.sleep(PAUSE_SECONDS)


async def in_turns(bots: Iterable[Bot]) -> AsyncIterator[list[Bot]]:
    """The bots as of now. Other calls run between the lists, so a bot may have changed or gone by its turn."""
    listed = list(bots)
    for start in range(0, len(listed), BOTS_PER_TURN):
        await pause_if_large(len(listed))
        yield listed[start : start + BOTS_PER_TURN]
