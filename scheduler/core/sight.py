"""Decides what a reader who is limited to some instances may know of jobs' instances, bots and what is said about bots.

A bot that serves every instance is in everyone's sight. But its reservation and the reasons for its state may speak of
any instance's work, so a limited reader gets `HIDDEN` in their place.
"""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

from .model import Bot, DeviceReservation, Hold, Holds, Reservation

HIDDEN = "(hidden)"


class Sight(NamedTuple):
    instances: frozenset[str] | None = None  # None for all.

    def sees(self, instance: str) -> bool:
        return self.instances is None or instance in self.instances

    def sees_bots_of(self, instance: str) -> bool:
        return self.instances is None or not instance or instance in self.instances

    def owns_bots_of(self, instance: str) -> bool:
        """Whether such bots work for nobody else, so that whatever is said about them may be read."""
        return self.instances is None or (bool(instance) and instance in self.instances)

    def shown(self, bot: Bot, named_reservation: str = "") -> Bot:
        """The bot, or a copy without the words that may not be read. The copy refuses just the same jobs."""
        if self.instances is None:
            return bot
        holds, offer = bot.holds, bot.offer
        if holds and not (self.owns_bots_of(bot.instance) and self.owns_bots_of(holds.instance)):
            holds = _without_words(holds, named_reservation)
        if not self.owns_bots_of(bot.instance):
            if offer.unhealthy_reason:
                offer = replace(offer, unhealthy_reason=HIDDEN)
            if faulty := {one.handle: replace(one, fault=HIDDEN) for one in offer.devices.values() if one.fault}:
                offer = replace(offer, devices={**offer.devices, **faulty})
        if holds is not bot.holds or offer is not bot.offer:
            bot = copy(bot)
            bot.holds, bot.offer = holds, offer
        return bot


EVERYTHING = Sight()


def _without_words(holds: Holds, named_reservation: str) -> Holds:
    def hidden(hold: Hold) -> Hold:
        return Hold(hold.kind, hold.reason and HIDDEN)

    def name(reservation: Reservation | DeviceReservation) -> str:
        # The stand-in must not equal the name that was asked about.
        stand_in = HIDDEN if named_reservation != HIDDEN else f"({HIDDEN})"
        return named_reservation if reservation.name == named_reservation else stand_in

    reservation = holds.reservation and holds.reservation._replace(name=name(holds.reservation))
    devices = {handle: hidden(hold) for handle, hold in holds.devices.items()}
    reserved = {handle: one._replace(name=name(one), user=HIDDEN) for handle, one in holds.reserved_devices.items()}
    return Holds(holds.bot and hidden(holds.bot), devices, reservation, "", holds.missing, reserved)
