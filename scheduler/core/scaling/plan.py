"""Works out how many bots each entry wants for the jobs that run and wait. Each job counts once.

A waiting job goes to room that a connected bot has yet to ask for, or else to a bot that is starting, or else to a new
bot of the first entry that fits it and may grow.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..matching.refusals import bot_refusal, is_available
from ..model import Bot, Shape
from ..placement.placement import Placement
from .packing import Pile, fewest_for, fill, fill_new, stand_in, takes

# How many distinct demands one plan looks at for each entry. The others have their turn once these have started.
SHAPES_MAX = 500


@dataclass(slots=True, eq=False)
class Supply:
    """What one entry has, and what the plan makes of it."""

    declared: Bot
    model: Bot  # An empty bot of the entry.
    bots: Sequence[Bot]  # Those that are connected.
    drained: Sequence[Bot] = ()  # Those of them that could be put back into service.
    starting: int = 0
    new_max: int = 0
    unfit: set[Shape] = field(default_factory=set)  # Kept from one plan to the next.

    piles: list[Pile] = field(default_factory=list)
    new: int = 0
    wanted: int = 0
    recalled: list[Bot] = field(default_factory=list)  # The drained bots that waiting jobs can use.


def plan(placement: Placement, supplies: Sequence[Supply]) -> None:
    """Fills in the second half of each supply."""
    piles = _waiting(placement, supplies)
    filled: dict[Bot, Bot] = {}

    def use_room(bot: Bot) -> bool:
        nonlocal piles
        shapes, twin = placement.fleet.shapes_for(bot), stand_in(bot)
        taken = fill(twin, (pile for pile in piles if pile.shape in shapes))
        for pile, number in taken.items():
            pile.count -= number
        if taken:
            filled[bot] = twin
        if not all(pile.count for pile in taken):
            piles = [pile for pile in piles if pile.count]
        return bool(taken)

    # A bot with an open update has already refused all that waits. After a restart, no bot has one.
    for bot in placement.fleet.bots.values() if piles else ():
        if piles and not bot.listening and bot.in_service and bot.has_slot:
            use_room(bot)
    for supply in supplies:
        supply.recalled = [bot for bot in supply.drained if piles and use_room(bot)]
    for supply in supplies:
        supply.wanted = fill_new(supply.model, supply.piles, supply.starting)
    for supply in supplies:
        supply.new = fill_new(supply.model, supply.piles, supply.new_max)
    for supply in supplies:
        busy = [filled.get(bot, bot) for bot in supply.bots if bot.leases or bot in filled]
        is_short = supply.wanted or supply.new or any(pile.count for pile in supply.piles)
        supply.wanted += supply.new + (len(busy) if is_short else fewest_for(busy, SHAPES_MAX))


def _waiting(placement: Placement, supplies: Sequence[Supply]) -> list[Pile]:
    """The jobs that some entry could run, in the queue's order. It also gives each supply those that it could."""
    fitting = {one: set(fitting_shapes(placement, one.declared, one.model, one.unfit)) for one in supplies}
    counts = placement.queue.count_startable(set[Shape]().union(*fitting.values()))
    piles = []
    for shape, number in counts.items():
        pile = Pile(shape.demand, next(iter(shape.jobs.values())), number, shape)
        able = [supply for supply in supplies if shape in fitting[supply]]
        if shape.demand.expected_memory:
            able = _large_enough(placement, pile, able)
        for supply in able:
            supply.piles.append(pile)
        piles += [pile] if able else []
    return piles


def fitting_shapes(placement: Placement, declared: Bot, model: Bot, unfit: set[Shape]) -> list[Shape]:
    """The oldest queued shapes that an empty bot like `model` would start. `unfit` remembers the others."""
    shapes = placement.fleet.shapes_for(declared)
    unfit &= shapes
    waiting = (shape for shape in shapes if shape.jobs and shape not in unfit)
    first = heapq.nsmallest(SHAPES_MAX, waiting, key=lambda shape: shape.number)
    for shape in first:
        if bot_refusal(shape.demand, model) or not takes(model, shape.demand._replace(takes_small_bot=True)):
            unfit.add(shape)
    return [shape for shape in first if shape not in unfit]


def _large_enough(placement: Placement, pile: Pile, able: list[Supply]) -> list[Supply]:
    """An estimate of memory must not keep a job waiting for a larger bot that nobody starts."""
    if large := [supply for supply in able if takes(supply.model, pile.demand)]:
        return large
    assert pile.shape
    pile.demand = pile.demand._replace(takes_small_bot=True)
    # Once any bot is in service, `ExpectedMemory` decides whether the job waits for it or takes a small one.
    return [] if any(is_available(pile.demand, bot) for bot in placement.fleet.able_bots(pile.shape)) else able
