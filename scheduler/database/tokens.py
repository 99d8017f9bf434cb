"""Reads and writes the table of access tokens. It holds the hash of each token, never the token itself."""

import json
from typing import NamedTuple

from ...common.errors import BadRequest, Exhausted, NotFound
from ...common.text import clip
from ..identity import Identity, Role
from .connections import Session

TOKENS_MAX = 50_000


class Token(NamedTuple):
    identity: Identity
    hash: bytes
    created_at: float


def add(session: Session, token: Token) -> None:
    name, role, instances = token.identity
    if session.execute("SELECT count(*) FROM tokens")[0][0] >= TOKENS_MAX:
        raise Exhausted(f"there are {TOKENS_MAX:,} tokens, which is the limit: revoke some, or use JWTs")
    grant = json.dumps({"role": role, "instances": None if instances is None else sorted(instances)})
    row = [name, token.hash, grant, token.created_at]
    session.execute("INSERT INTO tokens VALUES (?, ?, ?, ?) ON CONFLICT (name) DO NOTHING", row)
    if not session.execute("SELECT 1 FROM tokens WHERE hash = ?", [token.hash]):
        raise BadRequest(f"there is already a token named '{clip(name)}': revoke it first, or choose another name")


def remove(session: Session, name: str) -> None:
    if not session.execute("SELECT 1 FROM tokens WHERE name = ?", [name]):
        raise NotFound(f"there is no token named '{clip(name)}': see `matchyard token list`")
    session.execute("DELETE FROM tokens WHERE name = ?", [name])


def read_all(session: Session) -> list[Token]:
    tokens = []
    for name, digest, text, created_at in session.execute("SELECT name, hash, grant_json, created_at FROM tokens"):
        grant = json.loads(text)
        instances = None if grant["instances"] is None else frozenset(grant["instances"])
        tokens.append(Token(Identity(name, Role(grant["role"]), instances), bytes(digest), created_at))
    return tokens


def fingerprint(session: Session) -> object:
    """Returns a value that changes when a token is added or removed. This is much cheaper than reading them all."""
    return session.execute("SELECT count(*), max(created_at), sum(created_at) FROM tokens")
