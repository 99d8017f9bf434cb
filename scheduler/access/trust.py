"""Reads the `[[jwt]]`, `[certificates]` and `[tokens]` sections of the configuration, which say whom to trust."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ...common.errors import BadRequest
from ...common.limits import MIB
from ...common.toml_file import Node
from ..identity import Identity, Role, check_identity
from .claims import as_text
from .issuer_warnings import warning_for
from .jwts import ROLE_CLAIM, Issuer
from .keys import FixedKeys, Keys, PublishedKeys, parse_jwks, parse_public_key, parse_secret
from .tokens import PREFIX, token_hash

_KEY_FILES = {"key": parse_public_key, "secret": parse_secret, "jwks": parse_jwks}
_CLAIMS = {"name-claim": "sub", "role-claim": ROLE_CLAIM, "instances-claim": "matchyard_instances"}
_SETTINGS = ("issuer", "audience", *_KEY_FILES, *_CLAIMS, "required-claims", "roles", "default-role")


@dataclass(frozen=True)
class Trust:
    issuers: Mapping[str, Issuer] = field(default_factory=dict)
    # These are granted to client certificates. Each name is a pattern, and the first one that matches applies.
    certificates: tuple[Identity, ...] = (Identity("*", Role.CLIENT),)
    tokens: Mapping[bytes, Identity] = field(default_factory=dict)  # By their hashes.

    @property
    def warnings(self) -> list[str]:
        return [warning for issuer in self.issuers.values() if (warning := warning_for(issuer))]


def read_trust(jwt: Node | None, certificates: Node | None, tokens: Node | None = None) -> Trust:
    issuers: dict[str, Issuer] = {}
    for node in [] if jwt is None else jwt.items() if isinstance(jwt.value, list) else [jwt]:
        issuer = _issuer(node)
        if issuers.setdefault(issuer.name, issuer) is not issuer:
            raise node.error("this issuer is listed twice")
    by_hash: dict[bytes, Identity] = {}
    for name, node in tokens.table().items() if tokens else ():
        identity = _grant(name, node, "file")
        if by_hash.setdefault(token_hash(_token(_required(node, "file"))), identity) is not identity:
            raise node.error("its file holds the same token as another's")
    if certificates is None:
        return Trust(issuers, tokens=by_hash)
    return Trust(issuers, tuple(_grant(pattern, node) for pattern, node in certificates.table().items()), by_hash)


def _token(node: Node) -> str:
    token = _read(node).decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(PREFIX + "[0-9a-f]{64}", token):
        raise node.error(f"the file has to hold {PREFIX} and 64 random hex digits, as from `openssl rand -hex 32`")
    return token


def _read(node: Node) -> bytes:
    try:
        with (node.file.parent / node.text()).open("rb") as file:
            return file.read(MIB)
    except (OSError, ValueError) as error:
        # The value is left out: it may be the secret itself, where its file's name belongs.
        raise node.error(f"cannot read the file named here: {getattr(error, 'strerror', 'not a path')}") from None


def _role(node: Node) -> Role:
    try:
        return Role(node.text())
    except ValueError:
        raise node.error(f"this is not a role: use {', '.join(Role)}") from None


def _required(table: Node, key: str) -> Node:
    if (node := table.table().get(key)) is None or not node.text():
        raise table.error(f"`{key}` is missing")
    return node


def _grant(pattern: str, table: Node, *other_keys: str) -> Identity:
    given = table.table(("role", "instances", *other_keys))
    instances = frozenset(node.text() for node in given["instances"].items()) if "instances" in given else None
    try:
        return check_identity(Identity(pattern, _role(_required(table, "role")), instances))
    except BadRequest as error:
        raise table.error(str(error)) from None


def _issuer(table: Node) -> Issuer:
    given = table.table(_SETTINGS)
    name, audience = _required(table, "issuer").text(), _required(table, "audience").text()
    sources = [key for key in _KEY_FILES if key in given]
    if len(sources) != 1:
        raise table.error("give exactly one of `jwks`, `key` and `secret`")
    claims = [given[key].text() if key in given else default for key, default in _CLAIMS.items()]
    if not claims[0]:
        raise given["name-claim"].error("write the name of a claim, such as `sub` or `email`")
    roles = {str(role): role for role in Role}
    if "roles" in given:
        roles = {value: _role(node) for value, node in given["roles"].table().items()}
    default_role = _role(given["default-role"]) if "default-role" in given else None
    keys = _keys(sources[0], given[sources[0]], name)
    required: dict[str, tuple[str, ...]] = {}
    for claim, node in _required_claims(given["required-claims"]) if "required-claims" in given else ():
        if claim in required:
            raise node.error("this claim is listed twice")
        required[claim] = _patterns(node)
    return Issuer(name, audience, keys, claims[0], claims[1], claims[2], roles, default_role, required)


def _required_claims(table: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """TOML reads `a.b = 1` as a table within a table, which here is the path to a nested claim."""
    if not table.table():
        raise table.error('this names no claim: write CLAIM = "VALUE" in it')
    for name, node in table.table().items():
        if name in (*_CLAIMS, "default-role"):
            raise node.error("this is a setting of the issuer, not a claim: move it above `required-claims`")
        if isinstance(node.value, dict):
            yield from _required_claims(node, f"{path}{name}.")
        else:
            yield path + name, node


def _patterns(node: Node) -> tuple[str, ...]:
    choices = node.items() if isinstance(node.value, list) else [node]
    if not choices or not all(isinstance(one.value, str | int) and one.value != "" for one in choices):
        raise node.error("write the claim's value, or a list of values: each is text, a whole number, true or false")
    return tuple(as_text(one.value) for one in choices)


def _keys(source: str, node: Node, issuer: str) -> Keys:
    if source == "jwks" and "://" in node.text():
        if not _is_safe_url(node.text()):
            raise node.error("write an https:// URL with no password in it, or a file; http:// is only for localhost")
        return PublishedKeys(node.text(), issuer)
    try:
        return FixedKeys(_KEY_FILES[source](_read(node)))
    except BadRequest as error:
        raise node.error(str(error)) from None


def _is_safe_url(text: str) -> bool:
    try:
        url = urlsplit(text)
    except ValueError:
        return False
    is_local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(url.hostname) and "@" not in url.netloc and (url.scheme == "https" or is_local)
