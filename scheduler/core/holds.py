"""Keeps the holds on bots: drains, quarantines and reservations. A hold belongs to an id, and outlasts its sessions."""

from collections.abc import Callable, Sequence

from ...common.errors import BadRequest, NotFound, NotReady
from ...common.text import clip
from ...common.units import format_duration
from .agenda import Agenda
from .effects import BotEvent, HoldsChanged
from .model import Availability, DeviceReservation, Hold, Holds, Reservation
from .placement.placement import Placement

_EVENTS = {Availability.DRAINING: "drained", Availability.QUARANTINED: "quarantined"}


def _check_end(until: float, now: float) -> None:
    if until <= now:
        raise BadRequest("the reservation's end has already passed: give a time in the future")


def check_unreserved(bot_id: str, holds: Holds, name: str, device: str = "") -> None:
    """Raises if another reservation than `name` has the bot, or that device, or without `device` any of its devices."""
    if holds.reservation and holds.reservation.name != name:
        raise NotReady(f"the bot '{clip(bot_id)}' is already reserved for '{clip(holds.reservation.name)}'")
    for handle, current in holds.reserved_devices.items():
        if device in ("", handle) and current.name != name:
            raise NotReady(f"{clip(handle)} on the bot '{clip(bot_id)}' is already reserved for '{clip(current.name)}'")


class HoldBook:
    def __init__(self, agenda: Agenda, placement: Placement) -> None:
        self.by_bot: dict[str, Holds] = {}  # Only ids that have something held.
        self._agenda = agenda
        self._placement = placement
        self._bots = placement.fleet.bots

    def of(self, bot_id: str) -> Holds:
        bot = self._bots.get(bot_id)
        return bot.holds if bot else self.by_bot.get(bot_id) or Holds()

    def adopt(self, bot_id: str, holds: Holds) -> None:
        """Takes in stored holds after a restart, before any bot."""
        self.by_bot[bot_id] = holds
        if holds.reservation:
            self._agenda.at(holds.reservation.until, self._expire, bot_id)
        for reservation in holds.reserved_devices.values():
            self._agenda.at(reservation.until, self._expire, bot_id)

    def set(self, bot_id: str, device: str, hold: Hold | None, user: str, now: float) -> None:
        """Holds back a bot or one of its devices; with no `hold`, resumes it."""
        self._check_known(bot_id, device)
        holds, bot = self.of(bot_id), self._bots.get(bot_id)
        current = holds.devices.get(device) if device else holds.bot
        if hold and current and (hold.kind, current.kind) == (Availability.DRAINING, Availability.QUARANTINED):
            return  # A quarantined bot already gets no work, and a drain would erase the reason.
        if not device:
            holds.bot = hold
            if bot:
                bot.strikes = 0
        elif hold:
            holds.devices[device] = hold
        else:
            holds.devices.pop(device, None)
        if hold == current:
            return
        detail = (
            (f"device {device}, " if device else "")
            + f"by {user}"
            + (f": {hold.reason}" if hold and hold.reason else "")
        )
        if hold is None and bot and (fault := bot.fault_of(device)):
            self._changed(bot_id, holds, "hold lifted", f"{detail}; it stays out of service: {fault}", now)
        else:
            self._changed(bot_id, holds, _EVENTS[hold.kind] if hold else "resumed", detail, now)

    def reserve(self, reservation: Reservation, bot_ids: Sequence[str], user: str, now: float) -> None:
        """Reserves all of the bots or none."""
        _check_end(reservation.until, now)
        for bot_id in bot_ids:
            self._check_known(bot_id)
            check_unreserved(bot_id, self.of(bot_id), reservation.name)
        for bot_id in bot_ids:
            holds = self.of(bot_id)
            holds.reservation = reservation
            self._agenda.at(reservation.until, self._expire, bot_id)
            detail = f"for {reservation.name}, by {user}, for {format_duration(reservation.until - now)}"
            self._changed(bot_id, holds, "reserved", detail, now)

    def reserve_device(self, reservation: DeviceReservation, bot_id: str, device: str, now: float) -> None:
        _check_end(reservation.until, now)
        self._check_known(bot_id, device)
        check_unreserved(bot_id, self.of(bot_id), reservation.name, device)
        self.put_reservation(reservation, bot_id, device, now)

    def put_reservation(self, reservation: DeviceReservation, bot_id: str, device: str, now: float) -> None:
        """Like `reserve_device`, but it refuses nothing."""
        holds = self.of(bot_id)
        holds.reserved_devices[device] = name, until, user = reservation
        self._agenda.at(until, self._expire, bot_id)
        detail = f"device {device}, for {name}, by {user}, for {format_duration(max(until - now, 0))}"
        self._changed(bot_id, holds, "reserved", detail, now)

    def reserved(self, name: str) -> list[str]:
        """The bots that the reservation has, whole or in part."""
        return [
            bot_id
            for bot_id, holds in self.by_bot.items()
            if (holds.reservation and holds.reservation.name == name)
            or any(one.name == name for one in holds.reserved_devices.values())
        ]

    def devices_reserved_by(self, user: str) -> list[tuple[str, str]]:
        return [
            (bot_id, handle)
            for bot_id, holds in self.by_bot.items()
            for handle, one in holds.reserved_devices.items()
            if one.user == user
        ]

    def release(self, name: str, bot_ids: Sequence[str], user: str, now: float) -> None:
        """With no `bot_ids`, releases the whole reservation."""
        held = set(self.reserved(name))
        if not held:
            raise NotFound(f"there is no reservation '{clip(name)}'")
        for bot_id in bot_ids:
            if bot_id not in held:
                raise NotFound(f"the bot '{clip(bot_id)}' is not in the reservation '{clip(name)}'")
        for bot_id in sorted(set(bot_ids) or held):
            self._release(bot_id, lambda one: one.name == name, f"by {user}", now)

    def release_device(self, name: str, bot_id: str, device: str, user: str, now: float) -> None:
        current = self.of(bot_id).reserved_devices.get(device)
        if current is None or current.name != name:
            raise NotFound(f"{clip(device)} on the bot '{clip(bot_id)}' is not in the reservation '{clip(name)}'")
        self._release_device(bot_id, device, f"by {user}", now)

    def _expire(self, bot_id: str, now: float) -> None:
        self._release(bot_id, lambda one: one.until <= now, "at its end", now)

    def _release(
        self, bot_id: str, is_chosen: Callable[[Reservation | DeviceReservation], bool], why: str, now: float
    ) -> None:
        holds = self.of(bot_id)
        for device in [device for device, one in holds.reserved_devices.items() if is_chosen(one)]:
            self._release_device(bot_id, device, why, now)
        if (reservation := holds.reservation) and is_chosen(reservation):
            holds.reservation = None
            self._changed(bot_id, holds, "released", f"from {reservation.name}, {why}", now)

    def _release_device(self, bot_id: str, device: str, why: str, now: float) -> None:
        holds = self.of(bot_id)
        name = holds.reserved_devices.pop(device).name
        self._changed(bot_id, holds, "released", f"device {device}, from {name}, {why}", now)

    def forget(self, bot_id: str, device: str, user: str, now: float) -> None:
        """Drops all that is held of a device, or of a bot that has left the fleet."""
        holds = self.of(bot_id) if device else Holds(instance=self.of(bot_id).instance)
        holds.drop_device(device)
        self._changed(bot_id, holds, "forgotten", (f"device {device}, " if device else "") + f"by {user}", now)

    def _check_known(self, bot_id: str, device: str = "") -> None:
        bot, holds = self._bots.get(bot_id), self.of(bot_id)
        if bot is None and bot_id not in self.by_bot:
            raise NotFound(f"there is no bot '{clip(bot_id)}': see `matchyard fleet list`")
        known = holds.devices, holds.missing, holds.reserved_devices, bot.offer.devices if bot else {}
        if device and not any(device in handles for handles in known):
            raise NotFound(f"the bot '{clip(bot_id)}' has no device '{clip(device)}': see `matchyard fleet devices`")

    def _changed(self, bot_id: str, holds: Holds, kind: str, detail: str, now: float) -> None:
        self.store(bot_id, holds)
        self._agenda.emit(BotEvent(bot_id, now, kind, clip(detail, 1000), holds.instance))

    def store(self, bot_id: str, holds: Holds) -> None:
        """Call this after changing what `of` returned."""
        if (bot := self._bots.get(bot_id)) and bot.instance != holds.instance:
            holds.instance = "" if bot_id in self.by_bot else bot.instance
        if holds:
            self.by_bot[bot_id] = holds
        else:
            self.by_bot.pop(bot_id, None)
        self._agenda.emit(HoldsChanged(bot_id, holds or None))
        if bot:
            self._placement.room_saving.stop(bot)
