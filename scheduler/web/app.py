"""Lists every HTTP route with the permission that it needs, and takes each request through the checks to its page."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from ...common.errors import Code, MatchyardError, NotFound, Unauthenticated
from ...common.text import clip
from . import assets, autoscaling, login
from .browser_security import SECURITY_HEADERS, CrossSiteCheck
from .metrics import Metrics
from .pages import build, builds, files, fleet, jobs, logs, overview, timeline, usage
from .request_context import READ_BLOBS, RequestContext
from .samples import Samples
from .site import Site

log = logging.getLogger(__name__)

Handler = Callable[[RequestContext], Awaitable[Response]]
PUBLIC = "public"
ANY_ROLE = "any role"
_STATUSES = {
    Code.INVALID_ARGUMENT: (400, "That does not look right"),
    Code.OUT_OF_RANGE: (400, "That does not look right"),
    Code.UNAUTHENTICATED: (401, "Log in first"),
    Code.PERMISSION_DENIED: (403, "Not allowed"),
    Code.NOT_FOUND: (404, "Not found"),
    Code.FAILED_PRECONDITION: (409, "That cannot be done now"),
    Code.ABORTED: (409, "That cannot be done now"),
    Code.RESOURCE_EXHAUSTED: (429, "Over a limit"),
    Code.UNAVAILABLE: (503, "The scheduler is away"),
    Code.DEADLINE_EXCEEDED: (503, "The scheduler is away"),
}


class RouteEntry(NamedTuple):
    method: str
    path: str
    rule: str  # This is PUBLIC, ANY_ROLE, or the RPC that the caller's role has to allow.
    handler: Handler


async def _healthz(context: RequestContext) -> Response:
    trouble = context.site.trouble()
    return PlainTextResponse(f"{trouble or 'ok'}\n", 503 if trouble else 200)


async def _not_found(context: RequestContext) -> Response:
    raise NotFound(f"there is no page {clip(context.path)}")


def entries() -> list[RouteEntry]:
    return [
        RouteEntry("GET", "/healthz", PUBLIC, _healthz),
        RouteEntry("GET", "/static/{name}", PUBLIC, assets.serve),
        RouteEntry("GET", "/login", PUBLIC, login.show),
        RouteEntry("POST", "/login", PUBLIC, login.log_in),
        RouteEntry("POST", "/logout", PUBLIC, login.log_out),
        RouteEntry("GET", "/metrics", "Fleet.GetOverview", Metrics().serve),
        RouteEntry("GET", "/autoscaling/{name:path}", "Fleet.GetOverview", autoscaling.serve),
        RouteEntry("GET", "/", "Fleet.GetOverview", overview.show),
        RouteEntry("GET", "/fleet", "Fleet.ListBots", fleet.list_bots),
        RouteEntry("GET", "/fleet/bot", "Fleet.GetHistory", fleet.show_bot),
        RouteEntry("POST", "/fleet/hold", "Fleet.SetHold", fleet.set_hold),
        RouteEntry("GET", "/jobs", "Jobs.ListJobs", jobs.list_jobs),
        RouteEntry("GET", "/jobs/{id}", "Jobs.GetJobs", jobs.show_job),
        RouteEntry("POST", "/jobs/{id}/cancel", "Jobs.CancelJobs", jobs.cancel),
        RouteEntry("POST", "/jobs/{id}/retry", "Jobs.RetryJobs", jobs.retry),
        RouteEntry("GET", "/jobs/{id}/log/{stream}", "Jobs.ReadLog", logs.download),
        RouteEntry("GET", "/jobs/{id}/inputs", READ_BLOBS, partial(files.browse, side="inputs")),
        RouteEntry("GET", "/jobs/{id}/outputs", READ_BLOBS, partial(files.browse, side="outputs")),
        RouteEntry("GET", "/builds", "Builds.ListBuilds", builds.list_builds),
        RouteEntry("GET", "/builds/{id:path}", "Builds.GetBuild", build.show),
        RouteEntry("GET", "/tests", "Builds.ListFlakyTests", builds.list_flaky_tests),
        RouteEntry("GET", "/timeline", "Jobs.ListJobs", timeline.show),
        RouteEntry("GET", "/usage", "Usage.GetUsageReport", usage.show),
        RouteEntry("GET", "/{rest:path}", ANY_ROLE, _not_found),
    ]


class App:
    def __init__(self, site: Site, samples: Samples) -> None:
        self._site, self._samples, self._cross_site_check = site, samples, CrossSiteCheck(site)
        self._prefix = urlsplit(site.resources.web_url).path
        routes = [Route(entry.path, partial(self._answer, entry), methods=[entry.method]) for entry in entries()]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope["root_path"] = self._prefix
        if scope["path"] == self._prefix:
            scope["path"] += "/"
        await self._router(scope, receive, send_with_security_headers)

    def _is_scraper(self, entry: RouteEntry, request: Request) -> bool:
        """A scraper may use a name from inside its cluster. Its token is checked, and no other site could send that."""
        is_bearer = request.headers.get("authorization", "").lower().startswith("bearer ")
        return bool(self._site.authenticator) and is_bearer and entry.path.startswith(("/metrics", "/autoscaling/"))

    async def _answer(self, entry: RouteEntry, request: Request) -> Response:
        context = RequestContext(self._site, self._samples, request)
        try:
            # A load balancer may probe under any host name. The answer says nothing about the farm.
            if entry.handler is not _healthz and not self._is_scraper(entry, request):
                self._cross_site_check.check(request)
        except MatchyardError as error:
            return PlainTextResponse(f"{error}\n", 403)
        try:
            if entry.rule != PUBLIC:
                context.identity = await login.identify(context)
                if entry.rule != ANY_ROLE:
                    context.check(entry.rule)
            return await entry.handler(context)
        except MatchyardError as error:
            return await _error_response(context, error)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception:
            log.exception("the page %s failed", entry.path)
            return await _error_response(
                context, MatchyardError("this page hit a bug in the server; its log has the details")
            )


async def _error_response(context: RequestContext, error: MatchyardError) -> Response:
    status, title = _STATUSES.get(error.code, (500, "Something went wrong"))
    if "text/html" not in context.request.headers.get("accept", ""):
        return PlainTextResponse(f"{error}\n", status, {"www-authenticate": "Bearer"} if status == 401 else None)
    if isinstance(error, Unauthenticated):
        return context.redirect("/login", next=context.request.method == "GET" and context.here())
    return await context.render("error.html", status, title=title, message=str(error), is_temporary=status == 503)
