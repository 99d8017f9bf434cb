"""Every route with the right that it takes, and what each request goes through."""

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
from . import assets, files, fleet, jobs, login, logs, overview, timeline
from .guards import HEADERS, Guards
from .metrics import Metrics
from .samples import Samples
from .site import Site
from .visit import READ_BLOBS, Visit

log = logging.getLogger(__name__)

Handler = Callable[[Visit], Awaitable[Response]]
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


class Entry(NamedTuple):
    method: str
    path: str
    rule: str  # PUBLIC, ANY_ROLE, or the RPC that the visitor's role has to allow.
    handler: Handler


async def _healthz(visit: Visit) -> Response:
    trouble = visit.site.trouble()
    return PlainTextResponse(f"{trouble or 'ok'}\n", 503 if trouble else 200)


async def _nowhere(visit: Visit) -> Response:
    raise NotFound(f"there is no page {clip(visit.path)}")


def entries() -> list[Entry]:
    return [
        Entry("GET", "/healthz", PUBLIC, _healthz),
        Entry("GET", "/static/{name}", PUBLIC, assets.serve),
        Entry("GET", "/login", PUBLIC, login.show),
        Entry("POST", "/login", PUBLIC, login.log_in),
        Entry("POST", "/logout", PUBLIC, login.log_out),
        Entry("GET", "/metrics", "Fleet.GetOverview", Metrics().serve),
        Entry("GET", "/", "Fleet.GetOverview", overview.show),
        Entry("GET", "/fleet", "Fleet.ListBots", fleet.list_bots),
        Entry("GET", "/fleet/bot", "Fleet.GetHistory", fleet.show_bot),
        Entry("POST", "/fleet/hold", "Fleet.SetHold", fleet.set_hold),
        Entry("GET", "/jobs", "Jobs.ListJobs", jobs.list_jobs),
        Entry("GET", "/jobs/{id}", "Jobs.GetJobs", jobs.show_job),
        Entry("POST", "/jobs/{id}/cancel", "Jobs.CancelJobs", jobs.cancel),
        Entry("POST", "/jobs/{id}/retry", "Jobs.RetryJobs", jobs.retry),
        Entry("GET", "/jobs/{id}/log/{stream}", "Jobs.ReadLog", logs.whole),
        Entry("GET", "/jobs/{id}/inputs", READ_BLOBS, partial(files.browse, side="inputs")),
        Entry("GET", "/jobs/{id}/outputs", READ_BLOBS, partial(files.browse, side="outputs")),
        Entry("GET", "/timeline", "Jobs.ListJobs", timeline.show),
        Entry("GET", "/{rest:path}", ANY_ROLE, _nowhere),
    ]


class App:
    def __init__(self, site: Site, samples: Samples) -> None:
        self._site, self._samples, self._guards = site, samples, Guards(site)
        self._prefix = urlsplit(site.resources.web_url).path
        routes = [Route(entry.path, partial(self._answer, entry), methods=[entry.method]) for entry in entries()]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope["root_path"] = self._prefix
        if scope["path"] == self._prefix:
            scope["path"] += "/"
        await self._router(scope, receive, send_guarded)

    async def _answer(self, entry: Entry, request: Request) -> Response:
        visit = Visit(self._site, self._samples, request)
        try:
            # A load balancer probes under any name, and learns nothing of the farm.
            if entry.handler is not _healthz:
                self._guards.check(request)
        except MatchyardError as error:
            return PlainTextResponse(f"{error}\n", 403)
        try:
            if entry.rule != PUBLIC:
                visit.identity = await login.identify(visit)
                if entry.rule != ANY_ROLE:
                    visit.check(entry.rule)
            return await entry.handler(visit)
        except MatchyardError as error:
            return await _refusal(visit, error)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception:
            log.exception("the page %s failed", entry.path)
            return await _refusal(visit, MatchyardError("this page hit a bug in the server; its log has the details"))


async def _refusal(visit: Visit, error: MatchyardError) -> Response:
    status, title = _STATUSES.get(error.code, (500, "Something went wrong"))
    if "text/html" not in visit.request.headers.get("accept", ""):
        return PlainTextResponse(f"{error}\n", status, {"www-authenticate": "Bearer"} if status == 401 else None)
    if isinstance(error, Unauthenticated):
        return visit.redirect("/login", next=visit.request.method == "GET" and visit.here())
    return await visit.page("error.html", status, title=title, message=str(error), passing=status == 503)
