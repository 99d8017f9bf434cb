"""Tries jobs on stand-ins for bots, with the same `admit` as placement. Nothing here changes the fleet or the queue."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass

from ....common.needs.language import Needs
from ..matching.refusals import Refusal, admit
from ..model import Bot, Demand, Job, Lease, Shape
from ..placement.placement import occupy, room_taken

# A stand-in counts as full after it has refused this many kinds of job.
REFUSALS_MAX = 32


@dataclass(slots=True, eq=False)
class Pile:
    """Jobs that ask the same of a bot, and have no room yet."""

    demand: Demand
    example: Job
    count: int
    shape: Shape | None = None


def empty_like(bot: Bot) -> Bot:
    return Bot(bot.id, bot.instance, bot.offer)


def stand_in(bot: Bot) -> Bot:
    """A copy that has the bot's jobs, and can take more."""
    twin = copy(bot)
    twin.leases, twin.used, twin.busy_devices = dict(bot.leases), dict(bot.used), dict(bot.busy_devices)
    return twin


def takes(bot: Bot, demand: Demand) -> bool:
    return not isinstance(admit(demand, bot), Refusal)


def fill(bot: Bot, piles: Iterable[Pile]) -> Counter[Pile]:
    """Puts jobs on a stand-in, in order. Returns how many of each it took, and leaves the piles as they are."""
    taken, refusals = Counter[Pile](), 0
    for pile in piles:
        while taken[pile] < pile.count and bot.has_slot:
            if isinstance(devices := admit(pile.demand, bot), Refusal):
                refusals += 1
                break
            room = room_taken(pile.demand, pile.demand.expected_memory, bot)
            occupy(Lease(str(len(bot.leases)), pile.example, bot, devices, *room))
            taken[pile] += 1
        if refusals == REFUSALS_MAX or not bot.has_slot:
            break
    return taken


def fill_new(model: Bot, piles: Sequence[Pile], bots_max: int) -> int:
    """Moves jobs from the piles to empty bots like `model`, and returns how many bots that took.

    Bots that would get the same jobs are filled only once, so the length of a pile costs nothing.
    """
    bots = 0
    while bots < bots_max and (piles := [pile for pile in piles if pile.count]):
        if not (taken := fill(empty_like(model), piles)):
            break
        repeats = min(bots_max - bots, *(pile.count // number for pile, number in taken.items()))
        for pile, number in taken.items():
            pile.count -= repeats * number
        bots += repeats
    return bots


def fewest_for(bots: Sequence[Bot], kinds_max: int) -> int:
    """How many of these bots their jobs would take if they were packed. Placement spreads jobs instead."""
    piles: dict[object, Pile] = {}
    for bot in bots:
        for lease in bot.leases.values():
            key = lease.resources, lease.is_exclusive, lease.job.demand.needs.devices
            if key not in piles:
                needs = Needs(resources=key[0], devices=key[2], estimated=tuple(name for name, _ in key[0]))
                piles[key] = Pile(Demand(needs, exclusive=key[1]), lease.job, 0)
            piles[key].count += 1
    if not piles or len(piles) > kinds_max:
        return len(bots)
    packed = fill_new(bots[0], sorted(piles.values(), key=lambda pile: pile.demand.needs.resources)[::-1], len(bots))
    return len(bots) if any(pile.count for pile in piles.values()) else packed
