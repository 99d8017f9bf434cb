"""Serves the front page, which shows the charts, the longest queues and the latest jobs."""

import time

from starlette.responses import Response

from ....common.errors import BadRequest
from ....common.text import clip
from ....protos import fleet_pb2, jobs_pb2
from ..request_context import RequestContext
from ..samples import SPANS_SECONDS
from .charts import charts, hit_rate, utilisation
from .sample_commands import SampleCommands

SHAPES_SHOWN = 12
JOBS_SHOWN = 8
HELD_BOTS_SHOWN = 5


async def show(context: RequestContext) -> Response:
    span, now = context.query("span") or "10m", time.time()
    if span not in SPANS_SECONDS:
        raise BadRequest(f"'{clip(span)}' is not a span: choose {', '.join(SPANS_SECONDS)}")
    farm = await context.ask("Fleet.GetOverview", fleet_pb2.GetOverviewRequest(shapes_max=SHAPES_SHOWN))
    recent = await context.ask("Jobs.ListJobs", jobs_pb2.ListJobsRequest(page_size=JOBS_SHOWN))
    request = fleet_pb2.ListBotsRequest(
        all_instances=True,
        states=[fleet_pb2.QUARANTINED],
        by_holds=True,
        missing_devices=True,
        page_size=HELD_BOTS_SHOWN,
    )
    held = await context.ask("Fleet.ListBots", request)
    points = context.samples.within(span, now) if context.sees_all else []
    return await context.render(
        "overview.html",
        farm=farm,
        jobs=recent.jobs,
        span=span,
        spans=SPANS_SECONDS,
        charts=charts(points, span, now) if context.sees_all else {},
        hit_rate=hit_rate(points),
        hits=sum(point.cache_hits for point in points),
        utilisation=utilisation(farm.running, farm.slots),
        storage=context.site.resources.storage.usage() if context.sees_all else None,
        held=held,
        commands=SampleCommands(context),
    )
