"""Keeps other sites that are open in a user's browser from reading the dashboard or pressing its buttons."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.requests import Request

from ...common.errors import Denied
from ...common.text import clip
from .site import Site

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    # With no-referrer, browsers would send `Origin: null` with our own forms.
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def host_name(request: Request) -> str:
    """Returns the Host header without its port, or an empty string if the header is malformed."""
    host = request.headers.get("host", "")
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and "@" not in host:
            return (parts.hostname or "").removesuffix(".")
    return ""


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class CrossSiteCheck:
    """Refuses a request that names an unknown host, or that another site made the browser send."""

    def __init__(self, site: Site) -> None:
        public, machine = urlsplit(site.resources.web_url), socket.gethostname()
        names = ["localhost", machine, machine.partition(".")[0], site.http_host, public.hostname]
        self._names = {name.lower().removesuffix(".") for name in names if name}
        default_port = ":443" if public.scheme == "https" else ":80"
        self._public_origin = f"{public.scheme}://{public.netloc.removesuffix(default_port)}".lower()
        self._scheme = "https" if site.tls else "http"

    def check(self, request: Request) -> None:
        self._check_host(request)
        if request.method not in ("GET", "HEAD"):
            self._check_origin(request)
        elif request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and (
            request.headers.get("sec-fetch-dest") != "document"
        ):
            raise Denied("another site may link to the dashboard, but not load it")

    def _check_host(self, request: Request) -> None:
        """Stops DNS rebinding: a site that points its own name at this address would count as the same origin."""
        name = host_name(request)
        if name not in self._names and not _is_ip(name):
            raise Denied(
                f"this server is not known as '{clip(request.headers.get('host', ''))}': "
                "use its IP address, or start it with --public-url"
            )

    def _check_origin(self, request: Request) -> None:
        origin = request.headers.get("origin", "").lower()
        if origin in (f"{self._scheme}://{request.headers['host'].lower()}", self._public_origin):
            return
        # Browsers always name the origin of a POST, and never add a bearer token by themselves.
        if origin or not request.headers.get("authorization", "").lower().startswith("bearer "):
            raise Denied(
                f"this came from {clip(origin) or 'no origin'}, not from the dashboard's own pages; "
                "behind a proxy, start the server with --public-url"
            )
