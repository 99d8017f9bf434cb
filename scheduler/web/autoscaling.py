"""Serves `/autoscaling/NAME`, from which an outside scaler such as KEDA reads how many bots an entry wants."""

from starlette.responses import JSONResponse, Response

from ...common.errors import NotFound
from ...common.text import clip
from ...protos import fleet_pb2
from . import service_calls
from .request_context import RequestContext

TIMEOUT_SECONDS = 2.5  # KEDA gives up after 3 s.


async def serve(context: RequestContext) -> Response:
    """It fails if no scheduler answers. An answer of 0 would have the scaler remove busy bots."""
    name, request = context.request.path_params["name"], fleet_pb2.GetOverviewRequest(without_explanations=True)
    farm = await service_calls.ask(context.site, "Fleet.GetOverview", request, context.call, TIMEOUT_SECONDS)
    for entry in farm.on_demand:
        if entry.name == name:
            fields = ("name", "wanted", "min", "max", "starting", "running", "draining", "stopping")
            return JSONResponse(
                {field: getattr(entry, field) for field in fields}, headers={"cache-control": "no-store"}
            )
    raise NotFound(f"the server's configuration has no on-demand entry '{clip(name)}'")
