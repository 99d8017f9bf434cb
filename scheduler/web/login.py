"""Who is visiting. Cookies hold the token itself, so every replica honours it and revoking it ends the visit."""

import re
from itertools import zip_longest

from starlette.responses import RedirectResponse, Response

from ...common.errors import Unauthenticated
from ...common.limits import TOKEN_CHARS_MAX
from ..identity import Identity
from .visit import Visit

# Browsers silently drop a cookie of over 4,096 bytes, so a longer token is spread over several.
COOKIE_CHARS_MAX = 3900
_is_local_url = re.compile(r"/(?![/\\])[!-~]*").fullmatch
_is_token = re.compile(r"[!-~]+").fullmatch


def _cookie_names(visit: Visit) -> list[str]:
    """Cookies ignore ports, so two farms on one host need different names."""
    port = visit.request.headers.get("host", "").rpartition(":")[2]
    first = f"matchyard_{port}" if port.isascii() and port.isdigit() else "matchyard"
    return [f"{first}.{start}" if start else first for start in range(0, TOKEN_CHARS_MAX, COOKIE_CHARS_MAX)]


def _keep(visit: Visit, response: Response, token: str) -> None:
    """Replaces all that the browser kept before."""
    secure = bool(visit.site.tls) or visit.request.headers.get("origin", "").startswith("https:")
    pieces = [token[start : start + COOKIE_CHARS_MAX] for start in range(0, len(token), COOKIE_CHARS_MAX)]
    for name, piece in zip_longest(_cookie_names(visit), pieces):
        if piece:
            # Lax, so that a link in a build's log opens its job. The guards deal with other sites' forms.
            response.set_cookie(name, piece, path=visit.url("/"), secure=secure, httponly=True, samesite="lax")
        elif name in visit.request.cookies:
            response.delete_cookie(name, path=visit.url("/"))


async def identify(visit: Visit) -> Identity | None:
    if visit.site.gate is None:
        return None
    scheme, _, token = visit.request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = "".join(visit.request.cookies.get(name, "") for name in _cookie_names(visit))
    if not token.strip():
        raise Unauthenticated("send `Authorization: Bearer TOKEN`, or log in at /login")
    return await visit.site.gate.identify(token.strip())


def _onward(visit: Visit) -> RedirectResponse:
    wanted = visit.query("next")
    return RedirectResponse(wanted, 303) if _is_local_url(wanted) else visit.redirect("/")


async def show(visit: Visit) -> Response:
    return await visit.page("login.html", problem="") if visit.site.gate else _onward(visit)


async def log_in(visit: Visit) -> Response:
    site, response = visit.site, _onward(visit)
    if site.gate is None:
        return response
    token = (await visit.form()).get("token", "").strip()
    try:
        if not _is_token(token):
            raise Unauthenticated("a token is one word: paste all of it, and nothing else")
        await site.gate.identify(token)
    except Unauthenticated as error:
        return await visit.page("login.html", 401, problem=str(error))
    _keep(visit, response, token)
    return response


async def log_out(visit: Visit) -> Response:
    response = visit.redirect("/login")
    _keep(visit, response, "")
    return response
