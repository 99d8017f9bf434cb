"""The whole farm at one moment, for the dashboard and the metrics."""

import asyncio
import heapq
from collections import Counter

from ...protos import fleet_pb2
from ..core.model import Availability, Job, Shape
from ..engine.engine import Engine
from .fleet_views import is_visible
from .job_views import explain_job
from .rpc import Call

SHAPES_SHOWN_MAX = 100
# Each explanation looks at every bot, so a large fleet gets fewer of them.
BOTS_LOOKED_AT_MAX = 50_000
EXPLANATIONS_MIN = 3
# From here on, other calls get a pause between explanations. `sleep(0)` would give each only one of its steps.
LARGE_FLEET_BOTS = 500
PAUSE_SECONDS = 0.002


async def overview(engine: Engine, request: fleet_pb2.GetOverviewRequest, call: Call) -> fleet_pb2.Overview:
    shapes = [shape for shape in engine.core.fleet.shapes.values() if shape.jobs and call.sees(shape.demand.instance)]
    view = _totals(engine, shapes, call)
    longest = heapq.nlargest(min(request.shapes_max, SHAPES_SHOWN_MAX), shapes, key=lambda shape: len(shape.jobs))
    for shape in longest:
        front = _front(shape)
        view.shapes.add(
            instance_name=shape.demand.instance,
            needs=front.payload.read_origin().needs,
            queued=len(shape.jobs),
            waiting_since=front.submitted_at,
            example_job_id=front.id,
            unmatched=not shape.witness,
        )
    if not request.without_explanations:
        bots = len(engine.core.fleet.bots)
        explained = longest[: max(BOTS_LOOKED_AT_MAX // (bots + 1), EXPLANATIONS_MIN)]
        for index, shape in enumerate(explained):
            if bots >= LARGE_FLEET_BOTS:
                await asyncio.sleep(PAUSE_SECONDS)
            if shape.jobs:  # It may have emptied during a pause.
                view.shapes[index].explanation.CopyFrom(explain_job(engine, _front(shape)))
    return view


def _front(shape: Shape) -> Job:
    return next(iter(shape.jobs.values()))


def _totals(engine: Engine, shapes: list[Shape], call: Call) -> fleet_pb2.Overview:
    bots = [bot for bot in engine.core.fleet.bots.values() if is_visible(bot, call)]
    states = [bot.availability[0] for bot in bots]
    running = [lease.job for bot in bots for lease in bot.leases.values() if lease.job.lease is lease]
    view = fleet_pb2.Overview(
        queued=sum(len(shape.jobs) for shape in shapes),
        unmatched=sum(len(shape.jobs) for shape in shapes if not shape.witness),
        running=sum(call.sees(job.demand.instance) for job in running),
        slots=sum(bot.offer.slots for bot, state in zip(bots, states, strict=True) if state != Availability.DEAD),
        bots={state.name: number for state, number in Counter(states).items()},
        shapes_total=len(shapes),
    )
    if call.instances is None:
        view.blocked = len(engine.core.jobs.live) - view.queued - view.running
        view.cache_hits, view.leases = engine.parts.tally.cache_hits, engine.parts.tally.leases
    return view
