"""Indexes the bots that could be handed a job this instant, so that a new job finds one without a scan."""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ....common.needs.vocabulary import MEMORY
from ..matching.refusals import free_devices
from ..model import Bot, BotClass, Shape

# Bots of one class with equal keys give the same answer to every job that names no bot or device.
RoomKey = tuple[Any, ...]


def _room_key(bot: Bot) -> RoomKey:
    """Sorts the commonest bots first and, among those, the idle ones."""
    offer, reservation, saved = bot.offer, bot.holds.reservation, bot.saving_for
    return (
        bot.rarity,
        bool(bot.leases),
        reservation.name if reservation else "",
        (saved.number, bot.saving_priority, offer.slots, bot.id if saved.by_identity else "") if saved else (),
        tuple([(key, total - bot.used.get(key, 0)) for key, total in offer.resources.items()]),
        tuple([device.kind for device in free_devices(bot)]) if offer.devices else (),
        offer.resources.get(MEMORY, 0),
        bot.id if bot.promises or bot.holds.reserved_devices else "",
    )


class Vacancies:
    def __init__(self) -> None:
        self._keys: dict[BotClass, list[RoomKey]] = {}
        self._buckets: dict[tuple[BotClass, RoomKey], OrderedDict[Bot, None]] = {}
        self._places: dict[Bot, tuple[BotClass, RoomKey]] = {}

    def __contains__(self, bot: Bot) -> bool:
        return bot in self._places

    def __iter__(self) -> Iterator[Bot]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, bot: Bot) -> None:
        place = self._places[bot] = (bot.bot_class, _room_key(bot))
        bucket = self._buckets.get(place)
        if bucket is None:
            bucket = self._buckets[place] = OrderedDict()
            insort(self._keys.setdefault(place[0], []), place[1])
        bucket[bot] = None

    def discard(self, bot: Bot) -> None:
        place = self._places.pop(bot, None)
        if place is None:
            return
        bucket = self._buckets[place]
        del bucket[bot]
        if not bucket:
            keys = self._keys[place[0]]
            del self._buckets[place], keys[bisect_left(keys, place[1])]
            if not keys:
                del self._keys[place[0]]

    def refresh(self, bot: Bot) -> None:
        """After a change to its class or rarity, which makes it fit no new job."""
        if bot in self._places:
            self.discard(bot)
            self.add(bot)

    def candidates(self, shape: Shape) -> Iterator[Bot]:
        """For an unpinned shape: best first, and only one of each set of bots that it cannot tell apart."""
        keys = self._keys
        heads = [(keys[bot_class][0], bot_class.number, 0, bot_class) for bot_class in keys.keys() & shape.classes]
        heapq.heapify(heads)
        while heads:
            key, number, index, bot_class = heapq.heappop(heads)
            bucket = self._buckets[bot_class, key]
            if shape.by_identity:
                yield from bucket
            else:
                yield next(iter(bucket))
            if index + 1 < len(keys[bot_class]):
                heapq.heappush(heads, (keys[bot_class][index + 1], number, index + 1, bot_class))
