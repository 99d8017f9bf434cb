"""Serves the usage report."""

from starlette.responses import Response

from ....common.errors import BadRequest
from ....protos import usage_pb2
from ..request_context import RequestContext
from .filters import timestamp

GROUPINGS = ("user", "account", "pool", "bot", "device", "mnemonic")
ROWS_SHOWN = 200
SINCE_DEFAULT = "7d"


async def show(context: RequestContext) -> Response:
    report, problem, by = usage_pb2.UsageReport(), "", context.query("by").lower() or GROUPINGS[0]
    try:
        request = usage_pb2.GetUsageReportRequest(
            by=by,
            since=timestamp(context.query("since").strip() or SINCE_DEFAULT),
            until=timestamp(context.query("until")),
            instance_names=[name.strip() for name in context.queries("instance") if name.strip()],
            limit=ROWS_SHOWN,
        )
        report = await context.ask("Usage.GetUsageReport", request)
    except BadRequest as error:
        problem = str(error)
    values = {"report": report, "problem": problem, "by": by, "groupings": GROUPINGS, "since_default": SINCE_DEFAULT}
    return await context.render("usage.html", 400 if problem else 200, **values)
