"""Defines what every page is given: the request, its caller, and the means to call services and render a reply."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlencode

from google.protobuf.message import Message
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse

from ...common.errors import BadRequest, Denied
from ...common.limits import KIB
from ...common.text import clip
from ...protos import jobs_pb2
from ..access import rules
from ..identity import Identity
from ..transport.call import Call
from . import service_calls
from .rendering import render
from .samples import Samples
from .site import Site

FORM_BYTES_MAX = 32 * KIB
READ_BLOBS = "ByteStream.Read"


def whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise BadRequest(f"'{clip(text)}' is not {what}")
    return int(text)


@dataclass
class RequestContext:
    site: Site
    samples: Samples
    request: Request
    identity: Identity | None = None  # It is None while authentication is off, and before logging in.

    @property
    def call(self) -> Call:
        client = self.request.client
        return Call(user=client.host if client else "local", identity=self.identity)

    @property
    def sees_all(self) -> bool:
        """Says whether the caller may see figures that cover every instance."""
        return self.call.instances is None

    def check(self, rpc: str) -> None:
        """Raises `Denied` unless the caller's role allows this RPC, which is written as "Jobs.ListJobs"."""
        if self.site.authenticator:
            assert self.identity, "a public route makes no calls"
            service, method = rpc.split(".")
            rules.check(self.identity, self.site.services[service].DESCRIPTOR.full_name, method)

    def may(self, rpc: str) -> bool:
        try:
            self.check(rpc)
        except Denied:
            return False
        return True

    async def ask(self, rpc: str, request: Message) -> Any:
        self.check(rpc)
        return await service_calls.ask(self.site, rpc, request, self.call)

    def stream(self, rpc: str, request: Message) -> AsyncGenerator[Any]:
        self.check(rpc)
        return service_calls.stream(self.site, rpc, request, self.call)

    @property
    def job_id(self) -> int:
        return whole_number(self.request.path_params["id"], "a job id")

    async def job(self) -> jobs_pb2.Job:
        """Returns the job whose id is in the path."""
        found: jobs_pb2.JobList = await self.ask("Jobs.GetJobs", jobs_pb2.JobIds(ids=[self.job_id]))
        return found.jobs[0]

    def query(self, name: str) -> str:
        return self.request.query_params.get(name, "")

    def queries(self, name: str) -> list[str]:
        return [value for value in self.request.query_params.getlist(name) if value]

    def number(self, name: str) -> int:
        return whole_number(self.query(name) or "0", f"a number for '{name}'")

    async def form(self) -> dict[str, str]:
        body = b""
        async for chunk in self.request.stream():
            if len(body := body + chunk) > FORM_BYTES_MAX:
                raise BadRequest(f"the form is over the limit of {FORM_BYTES_MAX:,} bytes")
        return dict(parse_qsl(body.decode(errors="replace")))

    @property
    def path(self) -> str:
        """Returns the request's path, without the prefix that a proxy serves the dashboard under."""
        path: str = self.request.scope["path"]
        prefix: str = self.request.scope["root_path"]
        return path.removeprefix(prefix) if path.startswith(prefix + "/") else path

    def url(self, route: str, /, **query: object) -> str:
        """Returns the URL of a route with this query. Empty values are left out."""
        text = urlencode({name: value for name, value in query.items() if value}, doseq=True)
        return f"{self.request.scope['root_path']}{route}{'?' if text else ''}{text}"

    def here(self, **changes: object) -> str:
        """Returns this page's URL, with `changes` applied to its query."""
        return self.url(self.path, **{name: self.queries(name) for name in self.request.query_params} | changes)

    def redirect(self, route: str, /, **query: object) -> RedirectResponse:
        return RedirectResponse(self.url(route, **query), 303)

    async def render(self, template: str, status: int = 200, **values: object) -> HTMLResponse:
        return HTMLResponse(await render(template, context=self, url=self.url, here=self.here, **values), status)
