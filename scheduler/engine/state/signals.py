"""Wakes the calls that wait: streams that follow jobs, and bots' open updates."""

import asyncio
from collections.abc import Hashable, Iterable
from typing import Self

from ....common.timers import Timers
from ...core.model import Job


class Signal:
    """One stream's subscription. Changes that come while it is busy pile up as one, so it never slows their source."""

    __slots__ = ("_changed", "_future", "_keys", "_signals", "_timers")

    def __init__(self, signals: dict[Hashable, list["Signal"]], keys: Iterable[Hashable], timers: Timers) -> None:
        self._signals, self._keys, self._timers = signals, tuple(keys), timers
        self._changed: dict[int, Job] = {}
        self._future: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        for key in self._keys:
            self._signals.setdefault(key, []).append(self)
        return self

    def __exit__(self, *_: object) -> None:
        for key in self._keys:
            self._signals[key].remove(self)
            if not self._signals[key]:
                del self._signals[key]

    def notify(self, job: Job | None = None) -> None:
        if job:
            self._changed[job.id] = job
        if self._future and not self._future.done():
            self._future.set_result(None)

    async def wait(self, seconds_max: float) -> list[Job]:
        """The jobs that have changed since the last call: none if the time ran out."""
        if not self._changed:
            self._future = asyncio.get_running_loop().create_future()
            timer = self._timers.call_later(seconds_max, self.notify)
            try:
                await self._future
            finally:
                timer.cancel()
        changed, self._changed = self._changed, {}
        return list(changed.values())


class Signals:
    """Subscriptions, by job id or by any other key."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[Signal]] = {}
        self._timers = Timers()

    def on(self, keys: Iterable[Hashable]) -> Signal:
        return Signal(self._by_key, keys, self._timers)

    def notify(self, key: Hashable, job: Job | None = None) -> None:
        for signal in self._by_key.get(key, ()):
            signal.notify(job)

    def notify_all(self) -> None:
        for key in self._by_key:
            self.notify(key)


class Polls:
    """The bots' open updates, one for each bot at most."""

    def __init__(self) -> None:
        self._open: dict[str, asyncio.Future[None]] = {}

    def __contains__(self, bot_id: str) -> bool:
        return bot_id in self._open

    def open(self, bot_id: str) -> "asyncio.Future[None]":
        """Returns what to wait for. An older update of the bot is answered, and gives up its place."""
        self.supersede(bot_id)
        poll = self._open[bot_id] = asyncio.get_running_loop().create_future()
        return poll

    def supersede(self, bot_id: str) -> None:
        self.answer(bot_id)
        self._open.pop(bot_id, None)

    def close(self, bot_id: str, poll: "asyncio.Future[None]") -> bool:
        """Returns whether this was still the bot's latest update."""
        if is_latest := self._open.get(bot_id) is poll:
            del self._open[bot_id]
        return is_latest

    def answer(self, bot_id: str) -> None:
        if (poll := self._open.get(bot_id)) and not poll.done():
            poll.set_result(None)

    def answer_all(self) -> None:
        for bot_id in self._open:
            self.answer(bot_id)
