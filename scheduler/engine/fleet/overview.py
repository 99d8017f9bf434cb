"""Describes the whole farm at one moment, for the dashboard and the metrics."""

import heapq
from collections import Counter

from ....protos import fleet_pb2
from ...core.model import Availability, Job, Shape
from ...identity import Requester
from ..state.encoding import origin_of
from ..state.masking import mask
from ..state.state import EngineState
from ..views import FarmView
from .pacing import in_turns, pause_if_large

SHAPES_SHOWN_MAX = 100
# Each explanation looks at every bot, so a large fleet gets fewer of them.
BOTS_LOOKED_AT_MAX = 50_000
EXPLANATIONS_MIN = 3
PINNED_SHOWN_MAX = 5
MISSING = "MISSING"  # It is counted beside the states, but is not one, because released clients know no other.


async def overview(
    state: EngineState, request: fleet_pb2.GetOverviewRequest, requester: Requester
) -> fleet_pb2.Overview:
    farm = FarmView(state, requester)
    states, slots, running_bots = await _count_bots(state, farm)
    devices = await _count_devices(state, farm)
    shapes = farm.queued_shapes()
    view = farm.count_jobs(shapes)
    view.devices.update(devices)
    view.on_demand.extend(farm.on_demand())
    view.slots, view.running_bots = slots, running_bots
    view.bots.update({state.name: number for state, number in states.items()})
    longest = heapq.nlargest(min(request.shapes_max, SHAPES_SHOWN_MAX), shapes, key=lambda shape: len(shape.jobs))
    for shape in longest:
        front = _front(shape)
        origin = origin_of(front)
        view.shapes.add(
            instance_name=shape.demand.instance,
            needs=origin.needs,
            bots=heapq.nsmallest(PINNED_SHOWN_MAX, origin.spec.bots),
            bots_total=len(origin.spec.bots),
            reservation=shape.demand.reservation,
            exclusive=shape.demand.exclusive,
            queued=len(shape.jobs),
            waiting_since=front.waiting_since,
            example_job_id=front.id,
            unmatched=not shape.witness,
        )
        mask(view.shapes[-1].needs)
    if not request.without_explanations:
        bots = len(state.core.fleet.bots)
        explained = longest[: max(BOTS_LOOKED_AT_MAX // (bots + 1), EXPLANATIONS_MIN)]
        for index, shape in enumerate(explained):
            await pause_if_large(bots)
            if shape.jobs:  # It may have emptied during a pause.
                view.shapes[index].explanation.CopyFrom(farm.explain_job(_front(shape)))
    return view


def _front(shape: Shape) -> Job:
    return next(iter(shape.jobs.values()))


async def _count_devices(state: EngineState, farm: FarmView) -> Counter[str]:
    states = Counter({MISSING: sum(map(farm.count_missing, farm.forgotten_holds().values()))})
    async for bots in in_turns(
        [bot for bot in state.core.fleet.bots.values() if bot.offer.devices or bot.holds.missing]
    ):
        for bot in farm.visible(bots):
            states.update(one.name for one in farm.device_states(bot))
            states[MISSING] += farm.count_missing(bot.holds)
    return +states


async def _count_bots(state: EngineState, farm: FarmView) -> tuple[Counter[Availability], int, int]:
    """Returns the number of bots in each state, the slots of those that are not dead, and how many run a job."""
    states, slots, running = Counter[Availability](), 0, 0
    async for bots in in_turns(state.core.fleet.bots.values()):
        seen = [(bot.availability[0], bot.offer.slots) for bot in farm.visible(bots)]
        states.update(state for state, _ in seen)
        slots += sum(number for state, number in seen if state != Availability.DEAD)
        running += sum(farm.runs_jobs(bot) for bot in bots if bot.leases)
    return states, slots, running
