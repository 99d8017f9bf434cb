"""Logs users in and out, and finds out who sent a request.

The cookies hold the token itself. Every replica therefore accepts them, and revoking the token logs the user out.
"""

import re
from itertools import zip_longest

from starlette.responses import RedirectResponse, Response

from ...common.errors import Unauthenticated
from ...common.limits import TOKEN_CHARS_MAX
from ..identity import Identity
from .request_context import RequestContext

# Browsers silently drop a cookie of over 4,096 bytes, so a longer token is spread over several.
COOKIE_CHARS_MAX = 3900
_is_local_url = re.compile(r"/(?![/\\])[!-~]*").fullmatch
_is_token = re.compile(r"[!-~]+").fullmatch


def _cookie_names(context: RequestContext) -> list[str]:
    """Cookies ignore ports, so two farms on one host need different names."""
    port = context.request.headers.get("host", "").rpartition(":")[2]
    first = f"matchyard_{port}" if port.isascii() and port.isdigit() else "matchyard"
    return [f"{first}.{start}" if start else first for start in range(0, TOKEN_CHARS_MAX, COOKIE_CHARS_MAX)]


def _set_cookies(context: RequestContext, response: Response, token: str) -> None:
    """Stores the token in place of any earlier one. An empty token logs the user out."""
    secure = bool(context.site.tls) or context.request.headers.get("origin", "").startswith("https:")
    pieces = [token[start : start + COOKIE_CHARS_MAX] for start in range(0, len(token), COOKIE_CHARS_MAX)]
    for name, piece in zip_longest(_cookie_names(context), pieces):
        if piece:
            # Lax lets a link in a build's log open its job. `CrossSiteCheck` refuses other sites' forms.
            response.set_cookie(name, piece, path=context.url("/"), secure=secure, httponly=True, samesite="lax")
        elif name in context.request.cookies:
            response.delete_cookie(name, path=context.url("/"))


async def identify(context: RequestContext) -> Identity | None:
    if context.site.authenticator is None:
        return None
    scheme, _, token = context.request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = "".join(context.request.cookies.get(name, "") for name in _cookie_names(context))
    if not token.strip():
        raise Unauthenticated("send `Authorization: Bearer TOKEN`, or log in at /login")
    return await context.site.authenticator.identify(token.strip())


def _redirect_to_next(context: RequestContext) -> RedirectResponse:
    wanted = context.query("next")
    return RedirectResponse(wanted, 303) if _is_local_url(wanted) else context.redirect("/")


async def show(context: RequestContext) -> Response:
    return await context.render("login.html", problem="") if context.site.authenticator else _redirect_to_next(context)


async def log_in(context: RequestContext) -> Response:
    site, response = context.site, _redirect_to_next(context)
    if site.authenticator is None:
        return response
    token = (await context.form()).get("token", "").strip()
    try:
        if not _is_token(token):
            raise Unauthenticated("a token is one word: paste all of it, and nothing else")
        await site.authenticator.identify(token)
    except Unauthenticated as error:
        return await context.render("login.html", 401, problem=str(error))
    _set_cookies(context, response, token)
    return response


async def log_out(context: RequestContext) -> Response:
    response = context.redirect("/login")
    _set_cookies(context, response, "")
    return response
