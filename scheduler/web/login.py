"""Who is visiting. The cookie holds the token itself, so every replica honours it and revoking it ends the visit."""

import re

from starlette.responses import RedirectResponse, Response

from ...common.errors import Unauthenticated
from ..access.identity import Identity
from .visit import Visit

# Browsers silently drop a cookie of over 4,096 bytes.
TOKEN_CHARS_MAX = 3900
_is_local_url = re.compile(r"/(?![/\\])[!-~]*").fullmatch
_is_token = re.compile(r"[!-~]+").fullmatch


def _cookie(visit: Visit) -> str:
    """Cookies ignore ports, so two farms on one host need different names."""
    port = visit.request.headers.get("host", "").rpartition(":")[2]
    return f"matchyard_{port}" if port.isascii() and port.isdigit() else "matchyard"


async def identify(visit: Visit) -> Identity | None:
    if visit.site.gate is None:
        return None
    scheme, _, token = visit.request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = visit.request.cookies.get(_cookie(visit), "")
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
        if len(token) > TOKEN_CHARS_MAX:
            raise Unauthenticated(f"the token is over {TOKEN_CHARS_MAX:,} characters, which a browser cannot keep")
        await site.gate.identify(token)
    except Unauthenticated as error:
        return await visit.page("login.html", 401, problem=str(error))
    secure = bool(site.tls) or visit.request.headers.get("origin", "").startswith("https:")
    # Lax, so that a link in a build's log opens its job. The guards deal with other sites' forms.
    response.set_cookie(_cookie(visit), token, path=visit.url("/"), secure=secure, httponly=True, samesite="lax")
    return response


async def log_out(visit: Visit) -> Response:
    response = visit.redirect("/login")
    response.delete_cookie(_cookie(visit), path=visit.url("/"))
    return response
