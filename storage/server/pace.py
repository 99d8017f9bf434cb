"""Splits work on a large tree into steps, between which the event loop serves other calls.

A thread would not do. It holds the interpreter lock, and the loop has to win that back after each of its system calls.
"""

import asyncio
from collections.abc import Iterable
from itertools import islice

from ..digests import EMPTY, Digest
from .catalog.interface import Catalog

# A step handles about this many files, which takes a few milliseconds.
STEP_ENTRIES = 2000
# A directory costs about as much as this many files.
DIRECTORY_ENTRIES = 10
# `sleep(0)` would let each waiting call take only one of its several turns.
_PAUSE_SECONDS = 0.001
_EMPTY_BLOBS = frozenset(EMPTY.values())


class Pace:
    """Counts one call's work. Its first step is free. The later steps of all calls with the same `turns` take turns."""

    __slots__ = ("_entries", "_turns")

    def __init__(self, turns: asyncio.Lock) -> None:
        self._turns, self._entries = turns, 0

    def is_due(self, entries: int) -> bool:
        """Counts work, and returns whether it is time to `pause`."""
        self._entries += entries
        return self._entries >= STEP_ENTRIES

    async def pause(self) -> None:
        self._entries = 0
        async with self._turns:
            await asyncio.sleep(_PAUSE_SECONDS)


async def missing_in_steps(
    catalog: Catalog, digests: Iterable[Digest], pace: Pace, keep_seconds: float = 0
) -> list[Digest]:
    """Like `Catalog.missing`, for any number of blobs. They may repeat, and may include the empty blob."""
    missing: dict[Digest, None] = {}
    remaining = iter(digests)
    while some := list(islice(remaining, STEP_ENTRIES)):
        if stored := set(some) - _EMPTY_BLOBS:
            missing |= dict.fromkeys(await catalog.missing(stored, keep_seconds))
        if pace.is_due(len(some)):
            await pace.pause()
    return list(missing)
