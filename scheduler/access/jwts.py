"""Verifies a JWT, and reads an identity from its claims. No error message quotes any part of a JWT."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jwt

from ...common.errors import BadRequest, Unauthenticated
from ...common.text import clip
from ..identity import Identity, Role, check_identity
from .claims import ABSENT, check_required_claim, find, texts
from .keys import Keys

ROLE_CLAIM = "matchyard_role"
CLOCK_SKEW_SECONDS = 30
CACHED_JWTS_MAX = 20_000
REMEMBERED_SECONDS = 60.0

# Some versions of PyJWT skip stray characters in a signature.
_is_jwt = re.compile(r"[\w-]+=*\.[\w-]+=*\.[\w-]*=*", re.ASCII).fullmatch
_STRONGEST_FIRST = (Role.OPERATOR, Role.CACHE_WRITER, Role.CLIENT, Role.BOT, Role.VIEWER)
_ERROR_MESSAGES: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "the JWT has expired",
    jwt.ImmatureSignatureError: "the JWT is not valid yet",
    jwt.InvalidAudienceError: "the JWT is meant for another audience",
}


@dataclass(frozen=True)
class Issuer:
    name: str
    audience: str
    keys: Keys
    name_claim: str
    role_claim: str
    instances_claim: str
    roles: Mapping[str, Role]  # The keys are values of the role claim.
    default_role: Role | None
    required_claims: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Each claim has its patterns.

    def identity(self, claims: Mapping[str, Any]) -> Identity:
        for claim, patterns in self.required_claims.items():
            check_required_claim(claims, claim, patterns)
        name = find(claims, self.name_claim)
        if not isinstance(name, str):
            raise Unauthenticated(f"the JWT has no name in its claim '{clip(self.name_claim)}'")
        granted = {self.roles.get(value) for value in texts(claims, self.role_claim) or ()}
        if isinstance(whole := claims.get(self.role_claim), str):  # `roles` may name all of a `scope` at once.
            granted.add(self.roles.get(whole))
        role = next((role for role in _STRONGEST_FIRST if role in granted), self.default_role)
        if role is None and find(claims.get("_claim_names"), self.role_claim) is not ABSENT:
            raise Unauthenticated(
                f"the issuer left the claim '{clip(self.role_claim)}' out of the JWT, as Entra does past 200 groups: "
                "have it list only the groups that are assigned to this application"
            )
        if role is None:
            raise Unauthenticated(f"the JWT's claim '{clip(self.role_claim)}' grants no role")
        instances = texts(claims, self.instances_claim)
        try:
            return check_identity(Identity(name, role, None if instances is None else frozenset(instances)))
        except BadRequest as error:
            raise Unauthenticated(f"the JWT's claims cannot be used: {error}") from None


class JwtChecker:
    def __init__(self, issuers: Mapping[str, Issuer]) -> None:
        self._issuers = issuers
        self._remembered: dict[bytes, tuple[Identity, float]] = {}

    async def identify(self, token: str, digest: bytes) -> Identity:
        if (known := self._remembered.get(digest)) and time.time() < known[1]:
            return known[0]
        try:
            issuer, claims = await self._verify(token)
        except jwt.MissingRequiredClaimError as error:
            raise Unauthenticated(f"the JWT lacks the claim '{error.claim}'") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise Unauthenticated(
                _ERROR_MESSAGES.get(type(error), "the token is not a well-formed token or JWT")
            ) from None
        identity = issuer.identity(claims)
        if len(self._remembered) >= CACHED_JWTS_MAX:
            self._remembered.clear()
        self._remembered[digest] = identity, min(int(claims["exp"]), time.time() + REMEMBERED_SECONDS)
        return identity

    async def _verify(self, token: str) -> tuple[Issuer, dict[str, Any]]:
        if not _is_jwt(token):
            raise jwt.DecodeError
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
        issuer = self._issuers.get(unverified["payload"].get("iss"))
        if issuer is None:
            raise Unauthenticated("the server does not trust the JWT's issuer: see [[jwt]] in its configuration")
        for key in await issuer.keys.find(unverified["header"].get("kid")):
            try:
                return issuer, jwt.decode(
                    token,
                    key.material,
                    key.algorithms,
                    {"require": ["exp"]},
                    issuer=issuer.name,
                    audience=issuer.audience,
                    leeway=CLOCK_SKEW_SECONDS,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                continue
        raise Unauthenticated("the JWT's signature is not by a key of its issuer")
