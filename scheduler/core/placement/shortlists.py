"""Remembers which shapes a bot has refused, so that its search for a job does not meet them again.

A class knows nothing of devices, resources or reservations, so it may fit thousands of shapes that a bot cannot start.
A shortlist starts as the shapes that fit, and loses each one that is refused. Its key holds all that
those refusals depend on. So bots that are alike share one, and a bot that changes simply gets another.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ....common.needs.vocabulary import ID
from ..matching.fleet import Fleet
from ..matching.refusals import (
    AVOIDED,
    FAILED_THERE,
    OTHER_DEVICES_BUSY,
    PROMISED,
    Refusal,
    bot_refusal,
    class_refusal,
    is_available,
    usable_devices,
)
from ..model import Bot, Shape

# With no more selective shapes than this, it is cheaper to try them all.
SELECTIVE_SHAPES_TRIED_MAX = 8
# Past this many shapes on all shortlists together, they start afresh. A shortlist itself counts as `_LIST_WEIGHT`.
LISTED_MAX = 1_000_000
_LIST_WEIGHT = 32
_PERSONAL = frozenset({AVOIDED, FAILED_THERE, OTHER_DEVICES_BUSY, PROMISED})


@dataclass(slots=True)
class _Shortlist:
    shapes: set[Shape]
    newest: int  # The number of the last shape that it has considered.
    changes: int = 0  # Since its set was made.


def _kit(bot: Bot) -> Hashable:
    """Equal for bots that could run the same shapes if they were idle, unless a shape names one of them."""
    offer, reservation = bot.offer, bot.holds.reservation
    usable = tuple([device.handle for device in usable_devices(bot)]) if offer.devices else ()
    reserved = [reservation.name if reservation else ""]
    for handle, one in bot.holds.reserved_devices.items():
        reserved += handle, one.name
    return bot.bot_class, offer.equipment, tuple(offer.devices), usable, *reserved


def is_personal(refusal: Refusal) -> bool:
    """Whether a bot that differs only in its id might not refuse."""
    return refusal.key == ID or refusal in _PERSONAL


class Shortlists:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lists: dict[Hashable, _Shortlist] = {}
        self._listed = 0

    @property
    def are_worthwhile(self) -> bool:
        return self._fleet.selective_shapes > SELECTIVE_SHAPES_TRIED_MAX

    def when_idle(self, bot: Bot) -> set[Shape]:
        """The shapes that the bot might start if it ran nothing. Do not change the set."""
        if self._listed > LISTED_MAX:
            self._lists, self._listed = {}, 0
        kit = _kit(bot)
        shapes = self._get(kit, bot.bot_class.shapes, bot)
        if pinned := self._fleet.pinned.get(bot.id):
            return shapes | self._get((kit, bot.id), pinned, bot)
        return shapes

    def beside_saved(self, bot: Bot) -> set[Shape]:
        """The shapes that the bot might start now, in the room that it is not saving. Do not change the set."""
        return self._get(self._room(bot), self.when_idle(bot), bot)

    def note_refused(self, bot: Bot, shapes: Sequence[Shape]) -> None:
        """Takes those shapes off `when_idle` that the bot would refuse even then. None was refused personally."""
        if lasting := [one for one in shapes if bot_refusal(one.demand, bot) or not is_available(one.demand, bot)]:
            kit = _kit(bot)
            self._strike(kit, lasting)
            self._strike((kit, bot.id), lasting)

    def note_no_room(self, bot: Bot, shapes: Sequence[Shape]) -> None:
        """Takes shapes off `beside_saved`. None was refused personally."""
        if shapes:
            self._strike(self._room(bot), shapes)

    def _room(self, bot: Bot) -> Hashable:
        name = bot.id if bot.id in self._fleet.pinned else ""
        in_use = frozenset(bot.busy_devices), frozenset(bot.used.items()), bool(bot.leases), bot.offer.slots
        return _kit(bot), name, in_use, bot.saving_for, bot.saving_priority

    def _get(self, key: Hashable, source: Collection[Shape], bot: Bot) -> set[Shape]:
        fleet, listed = self._fleet, self._lists.get(key)
        if listed is None:
            listed = self._lists[key] = _Shortlist(set(), fleet.newest_shape)
            self._listed += _LIST_WEIGHT
            new = source
        elif listed.newest == fleet.newest_shape:
            return listed.shapes
        else:
            since, listed.newest = listed.newest, fleet.newest_shape
            newer = takewhile(lambda shape: shape.number > since, reversed(fleet.shapes.values()))
            new = [shape for shape in newer if shape in source]
            listed.changes += len(new)
            self._tidy(listed)
        # What no known bot could run, this one cannot, and neither can a later one like it with another id.
        added = [
            shape
            for shape in new
            if (shape.witness or shape.demand.needs.identity)
            and (shape.pinned is None or not class_refusal(shape.demand, bot.bot_class))
        ]
        listed.shapes.update(added)
        self._listed += len(added)
        return listed.shapes

    def _strike(self, key: Hashable, shapes: Sequence[Shape]) -> None:
        if listed := self._lists.get(key):
            before = len(listed.shapes)
            listed.shapes.difference_update(shapes)
            self._listed -= before - len(listed.shapes)
            listed.changes += len(shapes)
            self._tidy(listed)

    def _tidy(self, listed: _Shortlist) -> None:
        """Makes the set afresh, without the shapes that the fleet has dropped. A set never shrinks by itself."""
        if listed.changes * 2 > (before := len(listed.shapes)):
            kept = self._fleet.shapes
            listed.shapes = {shape for shape in listed.shapes if shape.jobs or kept.get(shape.demand) is shape}
            listed.changes = 0
            self._listed -= before - len(listed.shapes)
