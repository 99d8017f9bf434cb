"""Describes the whole farm at one moment, for the dashboard and the metrics."""

import heapq
from collections import Counter

from ....protos import fleet_pb2
from ...core.model import Availability, Job, Shape
from ...identity import Requester
from ..jobs.views import explain_job
from ..state.encoding import origin_of
from ..state.masking import mask
from ..state.state import EngineState
from .pacing import in_turns, pause_if_large
from .views import is_visible

SHAPES_SHOWN_MAX = 100
# Each explanation looks at every bot, so a large fleet gets fewer of them.
BOTS_LOOKED_AT_MAX = 50_000
EXPLANATIONS_MIN = 3


async def overview(
    state: EngineState, request: fleet_pb2.GetOverviewRequest, requester: Requester
) -> fleet_pb2.Overview:
    states, slots = await _count_bots(state, requester)
    shapes = [
        shape for shape in state.core.fleet.shapes.values() if shape.jobs and requester.sees(shape.demand.instance)
    ]
    view = _count_jobs(state, shapes, requester)
    view.slots = slots
    view.bots.update({state.name: number for state, number in states.items()})
    longest = heapq.nlargest(min(request.shapes_max, SHAPES_SHOWN_MAX), shapes, key=lambda shape: len(shape.jobs))
    for shape in longest:
        front = _front(shape)
        view.shapes.add(
            instance_name=shape.demand.instance,
            needs=origin_of(front).needs,
            queued=len(shape.jobs),
            waiting_since=front.submitted_at,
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
                view.shapes[index].explanation.CopyFrom(explain_job(state, _front(shape)))
    return view


def _front(shape: Shape) -> Job:
    return next(iter(shape.jobs.values()))


async def _count_bots(state: EngineState, requester: Requester) -> tuple[Counter[Availability], int]:
    """Returns the number of bots in each state, and the slots of those that are not dead."""
    states, slots = Counter[Availability](), 0
    async for bots in in_turns(state.core.fleet.bots.values()):
        seen = [(bot.availability[0], bot.offer.slots) for bot in bots if is_visible(bot, requester)]
        states.update(state for state, _ in seen)
        slots += sum(number for state, number in seen if state != Availability.DEAD)
    return states, slots


def _count_jobs(state: EngineState, shapes: list[Shape], requester: Requester) -> fleet_pb2.Overview:
    view = fleet_pb2.Overview(
        queued=sum(len(shape.jobs) for shape in shapes),
        unmatched=sum(len(shape.jobs) for shape in shapes if not shape.witness),
        running=sum(number for instance, number in state.core.placement.running.items() if requester.sees(instance)),
        shapes_total=len(shapes),
    )
    if requester.instances is None:
        view.blocked = len(state.core.jobs.live) - view.queued - view.running
        view.cache_hits, view.leases = state.resources.cache.hits, state.resources.counters.leases
    return view
