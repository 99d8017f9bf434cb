"""The front page."""

import time

from starlette.responses import Response

from ...common.errors import BadRequest
from ...common.text import clip
from ...protos import fleet_pb2, jobs_pb2
from .charts import charts, hit_rate, utilisation
from .guards import host_name
from .samples import SPANS_SECONDS
from .visit import Visit

SHAPES_SHOWN = 12
JOBS_SHOWN = 8


async def show(visit: Visit) -> Response:
    span, now = visit.query("span") or "10m", time.time()
    if span not in SPANS_SECONDS:
        raise BadRequest(f"'{clip(span)}' is not a span: choose {', '.join(SPANS_SECONDS)}")
    farm = await visit.ask("Fleet.GetOverview", fleet_pb2.GetOverviewRequest(shapes_max=SHAPES_SHOWN))
    recent = await visit.ask("Jobs.ListJobs", jobs_pb2.ListJobsRequest(page_size=JOBS_SHOWN))
    points = visit.samples.within(span, now) if visit.sees_all else []
    return await visit.page(
        "overview.html",
        farm=farm,
        jobs=recent.jobs,
        span=span,
        spans=SPANS_SECONDS,
        charts=charts(points, span, now) if visit.sees_all else {},
        hit_rate=hit_rate(points),
        hits=sum(point.cache_hits for point in points),
        utilisation=utilisation(farm.running, farm.slots),
        storage=visit.site.resources.storage.usage() if visit.sees_all else None,
        remote=_remote(visit),
    )


def _remote(visit: Visit) -> str:
    """The gRPC address as this visitor would reach it."""
    address = visit.site.address
    if address.port is None:
        return str(address)
    if address.is_wildcard:
        address = address._replace(host=host_name(visit.request))
    return f"{'grpcs' if visit.site.tls else 'grpc'}://{address}"
