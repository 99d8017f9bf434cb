"""Follows devices as they come, go and move. It remembers missing ones, and keeps a hold with its device.

A hold is always kept under a bot's id and a handle. When a hardware id turns up elsewhere, the hold is put there.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...common.limits import DEVICES_PER_BOT_MAX, PROPERTIES_PER_BOT_MAX
from ...common.text import clip
from .agenda import Agenda
from .holds import HoldBook
from .model import Availability, Bot, Hold, Holds, MissingDevice, Policy
from .offers import Device
from .sight import HIDDEN

_DAY_SECONDS = 86_400.0
MISSING_KEPT_SECONDS = 30 * _DAY_SECONDS


class _Key(NamedTuple):
    hardware_id: str
    instance: str  # Empty unless readers may be limited. Then one instance's bots have no say in another's holds.


class _Place(NamedTuple):
    bot_id: str
    handle: str
    is_attached: bool


class Inventory:
    def __init__(self, policy: Policy, agenda: Agenda, bots: Mapping[str, Bot], holds: HoldBook) -> None:
        self._policy, self._agenda, self._bots, self._holds = policy, agenda, bots, holds
        self._seen_at: dict[_Key, set[str]] = {}  # The bots that may have each device. `_places` checks that they do.
        self._expiring: set[str] = set()  # The bots that have a timer.

    def restore(self, now: float) -> None:
        """Call this once the stored bots and holds have been taken in."""
        for bot in self._bots.values():
            self._index(bot.id, (self._key(one.hardware_id, bot.instance) for one in bot.offer.devices.values()))
        for bot_id, holds in self._holds.by_bot.items():
            self._index(bot_id, (self._key(one.hardware_id, one.instance) for one in holds.missing.values()))
            self._expire_later(bot_id, now)

    def set_hold(self, bot_id: str, handle: str, hold: Hold | None, user: str, now: float) -> None:
        """Like `HoldBook.set`, but for every bot that lists the device, such as a dead one that it was taken from."""
        self._holds.set(bot_id, handle, hold, user, now)
        if (bot := self._bots.get(bot_id)) and (device := bot.offer.devices.get(handle)):
            for place in self._places(self._key(device.hardware_id, bot.instance)):
                if (place.bot_id, place.handle) != (bot_id, handle):
                    self._holds.set(place.bot_id, place.handle, hold, user, now)

    def note_offer(self, bot: Bot, before: Mapping[str, Device], instance: str, seen_at: float, now: float) -> None:
        """The bot has a new offer. At `seen_at`, it had the devices `before`, and served `instance`."""
        after, holds = bot.offer.devices, bot.holds
        stored = dict(holds.missing), dict(holds.devices)
        moves = {(one.handle, self._key(one.hardware_id, instance)) for one in before.values()}
        moves ^= {(one.handle, self._key(one.hardware_id, bot.instance)) for one in after.values()}
        keys = {key for _, key in moves}
        for handle, device in before.items():
            if handle not in after or not _is_same(handle, device.hardware_id, after[handle].hardware_id):
                holds.missing[handle] = MissingDevice(device.properties, device.hardware_id, instance, seen_at)
        for handle in [handle for handle in after if handle in holds.missing]:
            record = holds.missing.pop(handle)
            if not _is_same(handle, record.hardware_id, after[handle].hardware_id):
                _set_aside(holds, handle, record, after)
        if stored != (holds.missing, holds.devices):
            self._store(bot.id, holds, now)
            gone = (record for handle, record in stored[0].items() if holds.missing.get(handle) is not record)
            keys.update(self._key(record.hardware_id, record.instance) for record in gone)
        self._gather(bot.id, keys, now)

    def note_forgotten(self, bot: Bot, now: float) -> None:
        """The bot has left the fleet. Its held devices count as missing, so that their holds can still follow them."""
        devices, holds = bot.offer.devices.values(), bot.holds
        if held := [device for device in devices if device.handle in holds.devices.keys() | holds.reserved_devices]:
            for one in held:
                holds.missing[one.handle] = MissingDevice(one.properties, one.hardware_id, bot.instance, bot.last_seen)
            self._store(bot.id, holds, now)
        self._gather(bot.id, {self._key(device.hardware_id, bot.instance) for device in devices}, now)

    def forget(self, bot_id: str, handle: str, user: str, now: float) -> None:
        """Drops a missing device, or all that is left of a bot, with its holds."""
        missing = self._holds.of(bot_id).missing
        keys = [self._key(one.hardware_id, one.instance) for name, one in missing.items() if handle in ("", name)]
        self._holds.forget(bot_id, handle, user, now)
        self._gather(bot_id, set(keys), now)

    def _key(self, hardware_id: str, instance: str) -> _Key:
        return _Key(hardware_id, instance if self._policy.has_limited_readers else "")

    def _index(self, bot_id: str, keys: Iterable[_Key]) -> None:
        for key in keys:
            if key.hardware_id:
                self._seen_at.setdefault(key, set()).add(bot_id)

    def _places(self, key: _Key) -> list[_Place]:
        places = []
        for bot_id in sorted(self._seen_at.pop(key, ())):
            if (bot := self._bots.get(bot_id)) and self._key(key.hardware_id, bot.instance) == key:
                devices = bot.offer.devices.values()
                places += [_Place(bot_id, one.handle, True) for one in devices if one.hardware_id == key.hardware_id]
            for handle, record in self._holds.of(bot_id).missing.items():
                if record.hardware_id == key.hardware_id and self._key(record.hardware_id, record.instance) == key:
                    places.append(_Place(bot_id, handle, False))
        if places:
            self._seen_at[key] = {place.bot_id for place in places}
        return places

    def _gather(self, bot_id: str, keys: set[_Key], now: float) -> None:
        """Puts each of these devices' holds wherever it is attached. It is then no longer missing anywhere."""
        self._index(bot_id, keys)
        for key in sorted(keys):
            places = self._places(key)
            if len(places) < 2 or not (attached := [place for place in places if place.is_attached]):
                continue
            holds = {place: self._holds.of(place.bot_id).devices.get(place.handle) for place in places}
            if held := [(hold, place) for place, hold in holds.items() if hold]:
                hold, source = max(held, key=lambda pair: pair[0].kind)
                if key.instance and self._holds.of(source.bot_id).instance != key.instance:
                    hold = hold._replace(reason=HIDDEN)  # It may have been written for another instance.
                for place in attached:
                    if not (own := holds[place]) or own.kind < hold.kind:
                        origin = f"the hold on {clip(source.handle)} at {clip(source.bot_id)}"
                        self._holds.set(place.bot_id, place.handle, hold, origin, now)
            self._move_reservation(places, now)
            for place in places:
                if not place.is_attached:
                    self._drop(place.bot_id, [place.handle])

    def _move_reservation(self, places: list[_Place], now: float) -> None:
        """Unlike a hold, a reservation is in one place only: on a live bot that has the device, if there is one."""
        target = max(places, key=lambda place: (place.is_attached, self._is_live(place.bot_id)))
        for place in places:
            holds, is_in_use = self._holds.of(place.bot_id), place.is_attached and self._is_live(place.bot_id)
            if place != target and not is_in_use and (reservation := holds.reserved_devices.pop(place.handle, None)):
                self._holds.store(place.bot_id, holds)
                # Its name may have been chosen for another instance.
                if not self._policy.has_limited_readers or holds.instance == self._bots[target.bot_id].instance:
                    self._holds.put_reservation(reservation, target.bot_id, target.handle, now)

    def _is_live(self, bot_id: str) -> bool:
        return bot_id in self._bots and self._bots[bot_id].availability[0] != Availability.DEAD

    def _drop(self, bot_id: str, handles: Iterable[str]) -> None:
        holds = self._holds.of(bot_id)
        for handle in handles:
            holds.drop_device(handle)
        self._holds.store(bot_id, holds)

    def _store(self, bot_id: str, holds: Holds, now: float) -> None:
        """A bot's missing devices have the same limits as its attached ones. Held ones, then the latest, are kept."""
        missing, size = holds.missing, 0
        ranked = sorted(missing, key=lambda handle: (handle not in holds.devices, -missing[handle].last_seen))
        for number, handle in enumerate(ranked):
            size += sum(map(len, missing[handle].properties.values()))
            if number >= DEVICES_PER_BOT_MAX or size > PROPERTIES_PER_BOT_MAX:
                del missing[handle]
        self._holds.store(bot_id, holds)
        self._expire_later(bot_id, now)

    def _expire_later(self, bot_id: str, now: float) -> None:
        if self._holds.of(bot_id).missing and bot_id not in self._expiring:
            self._expiring.add(bot_id)
            self._agenda.at(now + _DAY_SECONDS, self._expire, bot_id)

    def _expire(self, bot_id: str, now: float) -> None:
        self._expiring.discard(bot_id)
        holds = self._holds.of(bot_id)
        old = {
            handle: self._key(record.hardware_id, record.instance)
            for handle, record in holds.missing.items()
            if record.last_seen + MISSING_KEPT_SECONDS <= now and handle not in holds.devices
        }
        if old:
            self._drop(bot_id, old)
            self._gather(bot_id, set(old.values()), now)
        self._expire_later(bot_id, now)


def _is_same(handle: str, old_id: str, new_id: str) -> bool:
    """Whether a handle still names the same device. A bot that cannot ask a phone gives no id, or the handle."""
    return old_id in ("", new_id, handle) or new_id in ("", handle)


def _set_aside(holds: Holds, handle: str, record: MissingDevice, attached: Mapping[str, Device]) -> None:
    """Another device has taken the handle, as it may a network address. This one goes by its hardware id instead."""
    if record.hardware_id not in attached:
        holds.missing[record.hardware_id] = record
    if hold := holds.devices.pop(handle, None):
        holds.devices[record.hardware_id] = hold
    if reservation := holds.reserved_devices.pop(handle, None):
        holds.reserved_devices[record.hardware_id] = reservation
