"""Creates Matchyard's own access tokens, and keeps the server's in-memory copy of the valid ones up to date."""

import asyncio
import contextlib
import hashlib
import math
import secrets
import time
from collections.abc import Mapping

from ...common.errors import MatchyardError, Unauthenticated, Unavailable
from ...storage.resource_names import check_instance_name
from ..database import tokens as stored
from ..database.connections import Database, Session
from ..identity import Identity, check_identity
from .refresh import Refresh

PREFIX = "myd_"  # The prefix tells a token from a JWT, and lets secret scanners find one.
POLL_SECONDS = 0.5
# An older copy is not trusted: the database may be away, or this process may have been frozen.
STALE_SECONDS = 2.0
# However many wrong tokens arrive, they cause one query in this time.
QUERY_GAP_SECONDS = 0.05


def new_token() -> str:
    return PREFIX + secrets.token_hex(32)


def token_hash(token: str) -> bytes:
    """A token is 256 random bits, so it needs no salt or slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


async def create_token(database: Database, identity: Identity) -> str:
    for instance in check_identity(identity).instances or ():
        check_instance_name(instance)
    token = new_token()
    await database.write(lambda session: stored.add(session, stored.Token(identity, token_hash(token), time.time())))
    return token


class KnownTokens:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._stored: dict[bytes, Identity] = {}
        self.configured: Mapping[bytes, Identity] = {}
        self._in_memory: dict[bytes, Identity] = {}
        self._fingerprint: object = None
        self._read_at = -math.inf
        self._refresh = Refresh(self._read, QUERY_GAP_SECONDS)

    def lend(self, identity: Identity) -> str:
        """Returns a new token that is never stored, and so is valid only until this process ends."""
        self._in_memory[token_hash(token := new_token())] = identity
        return token

    async def identify(self, digest: bytes) -> Identity:
        arrived = time.monotonic()
        is_known = digest in self._stored or digest in self._in_memory or digest in self.configured
        # An unknown token may have been created a moment ago, so it always causes a fresh read.
        while self._read_at < arrived - (STALE_SECONDS if is_known else 0):
            try:
                await self._refresh()
            except MatchyardError:
                # The database's error names hosts, and this caller has not been authenticated yet.
                raise Unavailable("the server cannot check tokens while its database is away: try again") from None
        return self.find(digest)

    def find(self, digest: bytes) -> Identity:
        if identity := self._stored.get(digest) or self._in_memory.get(digest) or self.configured.get(digest):
            return identity
        raise Unauthenticated("the token is unknown or has been revoked: ask for one from `matchyard token create`")

    async def keep_fresh(self) -> None:
        while True:
            with contextlib.suppress(MatchyardError):
                await self._refresh()
            await asyncio.sleep(POLL_SECONDS)

    async def _read(self) -> None:
        def if_changed(session: Session) -> tuple[object, dict[bytes, Identity]]:
            if (fingerprint := stored.fingerprint(session)) == self._fingerprint:
                return fingerprint, self._stored
            return fingerprint, {token.hash: token.identity for token in stored.read_all(session)}

        started = time.monotonic()
        self._fingerprint, self._stored = await self._database.read(if_changed)
        self._read_at = started
