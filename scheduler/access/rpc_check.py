"""Authenticates the caller of each RPC, and checks that the caller's role allows the RPC."""

from functools import partial

from ...common.errors import Unauthenticated
from ...protos.methods import Method
from ..transport.call import Call
from . import rules
from .authenticator import Authenticator


async def check_caller(authenticator: Authenticator, method: Method, call: Call) -> None:
    """Sets the call's identity, or raises. If the caller has both a token and a certificate, the token decides."""
    if method.service == rules.HEALTH:
        return
    if (header := call.header("authorization")) is not None:
        scheme, _, token = header.strip().partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise Unauthenticated("the authorization header has to be `Bearer TOKEN`")
        call.identity = await authenticator.identify(token)
        call.before_reply = partial(authenticator.check_not_revoked, token)
    else:
        call.identity = authenticator.identify_certificate(_certificate_name(method, call))
    rules.check(call.identity, method.service, method.name)


def _certificate_name(method: Method, call: Call) -> str:
    if call.wire and (name := call.wire.certificate_name()):
        return name
    if method.service == rules.BUILD_EVENTS:
        raise Unauthenticated(
            "this server needs a token, and Bazel does not send --remote_header with its events: "
            "also pass --bes_header='authorization=Bearer TOKEN'"
        )
    raise Unauthenticated(
        "this server needs a token: pass --auth-token FILE, or to Bazel --remote_header='authorization=Bearer TOKEN'"
    )
