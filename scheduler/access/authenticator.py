"""Turns a caller's token, JWT or client certificate into an identity."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

from ...common.errors import BadRequest, Unauthenticated
from ...common.limits import TOKEN_CHARS_MAX
from ...common.text import clip
from ..database.connections import Database
from ..identity import Identity, check_identity
from .jwts import JwtChecker
from .tokens import PREFIX, KnownTokens, token_hash
from .trust import Trust

log = logging.getLogger(__name__)


class Authenticator:
    """Its methods raise `Unauthenticated` for bad credentials, and `Unavailable` while they cannot be checked."""

    def __init__(self, database: Database, trust: Trust | None) -> None:
        self.tokens = KnownTokens(database)
        self.adopt(trust)

    def adopt(self, trust: Trust | None) -> None:
        trust = trust or Trust()
        for warning in trust.warnings:
            log.warning("OPEN TO STRANGERS: %s", warning)
        self.tokens.configured = trust.tokens
        self.warnings = trust.warnings
        self._jwts = JwtChecker(trust.issuers)
        self._certificates = trust.certificates

    async def identify(self, token: str) -> Identity:
        """Accepts one of our tokens or a JWT. A token that was seen before costs one hash and no query."""
        if len(token) > TOKEN_CHARS_MAX:
            raise Unauthenticated(f"the token is over the limit of {TOKEN_CHARS_MAX:,} characters")
        if token.startswith(PREFIX):
            return await self.tokens.identify(token_hash(token))
        return await self._jwts.identify(token, token_hash(token))

    def check_not_revoked(self, token: str) -> None:
        """Checks the token of a call that has been open for a while. A JWT need only be valid when its call begins."""
        if token.startswith(PREFIX):
            self.tokens.find(token_hash(token))

    def identify_certificate(self, name: str) -> Identity:
        """Returns the identity for a name from a certificate, which TLS must have verified already."""
        for grant in self._certificates:
            if fnmatchcase(name, grant.name):
                try:
                    return check_identity(grant._replace(name=name))
                except BadRequest as error:
                    raise Unauthenticated(f"the client certificate cannot be used: {error}") from None
        raise Unauthenticated(
            f"the certificate of '{clip(name)}' has no role: add it to [certificates] in the server's configuration"
        )


@asynccontextmanager
async def open_authenticator(database: Database, trust: Trust | None) -> AsyncIterator[Authenticator]:
    authenticator = Authenticator(database, trust)
    polling = asyncio.create_task(authenticator.tokens.keep_fresh())
    try:
        yield authenticator
    finally:
        polling.cancel()
