"""Turns gRPC's errors into ours. This is the only place in the client that reads the text of an error.

It has to, because gRPC gives its own failures status codes that a server could also have sent, with no type or detail
to tell them apart. A failed name lookup, connection or TLS handshake is UNAVAILABLE. A proxy's HTTP 404 is
UNIMPLEMENTED, and its HTTP 413 or a reset stream is UNKNOWN or INTERNAL. A message that is too large is
RESOURCE_EXHAUSTED, like a full disk.
"""

import re
from http import HTTPStatus

import grpc

from ..common.errors import Code, MatchyardError, MessageTooLarge, ProxyError, ProxyTooLarge, Unavailable, error_for
from ..common.text import clip

_HTTP_STATUS = re.compile(r"(?:Stream removed \()?Received http2 header with status: ([0-9]{3})")
# When an error page arrives right behind its headers, grpc reports the page's end and drops the HTTP status.
_PAGE_WITHOUT_STATUS = "Stream removed (Data frame with END_STREAM"
_RESETS = ("Stream removed", "Received RST_STREAM")
_TEMPORARY_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Unreachable(Unavailable):
    """No connection could be made. A connection that was made and then broke raises plain `Unavailable`."""


def translate(address: str, error: grpc.RpcError) -> MatchyardError:
    """Returns the error to raise for a failed call to the server at `address`."""
    code, details = error.code().value[0], error.details() or error.code().name
    if code == Code.UNAVAILABLE and ("failed to connect" in details or "resol" in details):
        return _connection_failure(clip(address), details)
    if code == Code.RESOURCE_EXHAUSTED and "larger than max" in details:
        return MessageTooLarge(details)
    return _proxy_failure(clip(address), code, details) or error_for(code, details)


def _connection_failure(address: str, details: str) -> Unreachable:
    if "http1.x server" in details:
        return Unreachable(
            f"{address} speaks HTTP/1, not gRPC: name the server's gRPC port and not the "
            "dashboard's, or turn on HTTP/2 in the proxy (docs/proxies.md)"
        )
    if "ssl" in details.lower() or "tls handshake" in details.lower():
        return Unreachable(
            f"TLS with {address} failed: check that it serves TLS, and --server-cert "
            f"({clip(details.rpartition('last error: ')[2], 200)})"
        )
    # The last is what grpc makes of the alert with which h2corn refuses a client's certificate.
    if any(sign in details for sign in ("Socket closed", "reset by peer", "Broken pipe", "Unwrap failed")):
        return Unreachable(
            f"{address} hung up: if it serves TLS, use grpcs:// and --server-cert, "
            "and for mutual TLS a --client-cert that it trusts"
        )
    return Unreachable(
        f"cannot reach a server at {address}: start one with `matchyard up`, or name yours with --remote"
    )


def _proxy_failure(address: str, code: int, details: str) -> MatchyardError | None:
    """Returns the error for a call that got an HTTP error or was reset, or None if a gRPC server sent the status."""
    cure = "check --remote, and that the proxy passes gRPC to a running server (docs/proxies.md)"
    if match := _HTTP_STATUS.match(details):
        status = int(match[1])
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return ProxyTooLarge(
                f"a proxy at {address} refused a request as too large (HTTP 413): "
                "lift its limit, in nginx with `client_max_body_size 0` (docs/proxies.md)"
            )
        message = f"a proxy or web server at {address} answered with HTTP {status}: {cure}"
        is_temporary = status in _TEMPORARY_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        return ProxyError(message) if is_temporary else error_for(code, message)
    if code in (Code.CANCELLED, Code.UNKNOWN, Code.INTERNAL):
        if details.startswith(_PAGE_WITHOUT_STATUS):
            return ProxyError(f"a proxy or web server at {address} answered with a web page: {cure}")
        if details.startswith(_RESETS):
            return Unavailable(f"{address}, or a proxy in front of it, reset the call ({clip(details, 200)})")
    return None
