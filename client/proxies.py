"""Recognising failures that come from a proxy, and not from the server behind it.

grpc turns an HTTP error into a status code that a server could also have sent: a 404 becomes UNIMPLEMENTED, and a 413
or a reset stream becomes UNKNOWN or INTERNAL. Only the text that grpc gives them tells them apart.
"""

import re
from http import HTTPStatus

from ..common.errors import Code, MatchyardError, ProxyError, ProxyTooLarge, Unavailable, error_for
from ..common.text import clip

_HTTP_STATUS = re.compile(r"(?:Stream removed \()?Received http2 header with status: ([0-9]{3})")
# When an error page arrives right behind its headers, grpc reports the page's end and drops the HTTP status.
_PAGE_WITHOUT_STATUS = "Stream removed (Data frame with END_STREAM"
_RESETS = ("Stream removed", "Received RST_STREAM")
_PASSING_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def proxy_failure(address: str, code: int, details: str) -> MatchyardError | None:
    """The error for a call that got an HTTP error or was reset. None if the status is a gRPC server's own."""
    address = clip(address)
    cure = "check --remote, and that the proxy passes gRPC to a running server (docs/proxies.md)"
    if match := _HTTP_STATUS.match(details):
        status = int(match[1])
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return ProxyTooLarge(
                f"a proxy at {address} refused a request as too large (HTTP 413): "
                "lift its limit, in nginx with `client_max_body_size 0` (docs/proxies.md)"
            )
        message = f"a proxy or web server at {address} answered with HTTP {status}: {cure}"
        is_passing = status in _PASSING_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        return ProxyError(message) if is_passing else error_for(code, message)
    if code in (Code.CANCELLED, Code.UNKNOWN, Code.INTERNAL):
        if details.startswith(_PAGE_WITHOUT_STATUS):
            return ProxyError(f"a proxy or web server at {address} answered with a web page: {cure}")
        if details.startswith(_RESETS):
            return Unavailable(f"{address}, or a proxy in front of it, reset the call ({clip(details, 200)})")
    return None
