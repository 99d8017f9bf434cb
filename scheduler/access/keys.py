"""Loads the keys that verify an issuer's JWTs, from a file or from the key set that the issuer publishes."""

import asyncio
import http.client
import json
import logging
import math
import time
import urllib.request
from typing import Any, NamedTuple, Protocol

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from ...common.errors import BadRequest, Unavailable
from ...common.limits import MIB
from ...common.text import clip
from .refresh import Refresh

log = logging.getLogger(__name__)

SECRET_BYTES_MIN = 32
RSA_BITS_MIN = 2048
JWKS_BYTES_MAX = MIB
FETCH_SECONDS = 5.0
FETCH_GAP_SECONDS = 2.0
FRESH_SECONDS = 300.0
# Fetched keys stay in use for this long while their issuer cannot be reached.
USABLE_SECONDS = 3600.0

_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}


class Key(NamedTuple):
    material: Any
    algorithms: tuple[str, ...]  # They follow from the key. A JWT's own header never chooses the kind.
    id: str | None = None


class Keys(Protocol):
    async def find(self, key_id: str | None) -> list[Key]: ...


class FixedKeys(NamedTuple):
    keys: list[Key]

    async def find(self, key_id: str | None) -> list[Key]:
        return [key for key in self.keys if None in (key.id, key_id) or key.id == key_id]


def _public(material: object, key_id: str | None = None) -> Key:
    if isinstance(material, rsa.RSAPublicKey) and material.key_size >= RSA_BITS_MIN:
        return Key(material, ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"), key_id)
    if isinstance(material, ec.EllipticCurvePublicKey) and material.curve.name in _CURVES:
        return Key(material, (_CURVES[material.curve.name],), key_id)
    if isinstance(material, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey):
        return Key(material, ("EdDSA",), key_id)
    raise BadRequest(f"the key has to be RSA of {RSA_BITS_MIN} bits or more, P-256, P-384, P-521, Ed25519 or Ed448")


def parse_public_key(pem: bytes) -> list[Key]:
    try:
        is_certificate = b"BEGIN CERTIFICATE" in pem
        return [
            _public(x509.load_pem_x509_certificate(pem).public_key() if is_certificate else load_pem_public_key(pem))
        ]
    except (ValueError, UnsupportedAlgorithm):
        raise BadRequest("the file has to hold a public key or a certificate, in PEM") from None


def parse_secret(data: bytes) -> list[Key]:
    secret = data.strip()
    if len(secret) < SECRET_BYTES_MIN or b"-----BEGIN" in secret:
        raise BadRequest(f"the file has to hold a shared secret of {SECRET_BYTES_MIN} bytes or more, and no PEM key")
    return [Key(secret, tuple(f"HS{bits}" for bits in (256, 384, 512) if len(secret) * 8 >= bits))]


def parse_jwks(data: bytes) -> list[Key]:
    try:
        listed = list(json.loads(data)["keys"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BadRequest("it is not a JSON Web Key Set") from None
    keys = []
    for entry in listed:
        try:
            if entry.get("use", "sig") == "sig":
                keys.append(_public(jwt.PyJWK(entry).key, entry.get("kid")))
        except (jwt.PyJWTError, BadRequest, ValueError, TypeError, LookupError, AttributeError):
            continue  # A set may hold kinds of key that are meant for others.
    if not keys:
        raise BadRequest("the key set has no public key for signatures")
    return keys


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Follows no redirect, because one could lead from HTTPS to plain HTTP."""


def _fetch(url: str) -> list[Key]:
    request = urllib.request.Request(url, headers={"User-Agent": "matchyard", "Accept": "application/json"})
    proxies = urllib.request.ProxyHandler(None if url.startswith("https:") else {})
    with urllib.request.build_opener(_NoRedirects, proxies).open(request, timeout=FETCH_SECONDS) as response:
        data = response.read(JWKS_BYTES_MAX + 1)
    if len(data) > JWKS_BYTES_MAX:
        raise BadRequest("the key set is over the limit of 1 MiB")
    return parse_jwks(data)


class PublishedKeys:
    """Fetches an issuer's keys when they are first needed, when they are old, and when a JWT names an unknown key."""

    def __init__(self, url: str, issuer: str) -> None:
        self._url, self._issuer = url, issuer
        self._keys = FixedKeys([])
        self._fetched_at = -math.inf
        self._is_failing = False
        self._refresh = Refresh(self._load, FETCH_GAP_SECONDS)

    async def find(self, key_id: str | None) -> list[Key]:
        age = time.monotonic() - self._fetched_at
        if age > FRESH_SECONDS:
            self._refresh.start()
        if age < USABLE_SECONDS and (keys := await self._keys.find(key_id)):
            return keys
        await self._refresh()
        return await self._keys.find(key_id)

    async def _load(self) -> None:
        try:
            keys = await asyncio.wait_for(asyncio.to_thread(_fetch, self._url), 2 * FETCH_SECONDS)
        except (OSError, ValueError, http.client.HTTPException, BadRequest) as error:
            if not self._is_failing:
                log.warning("cannot fetch the keys of %s: %s", self._issuer, clip(str(error) or "timed out", 200))
            self._is_failing = True
            raise Unavailable("the server cannot fetch the keys of the JWT's issuer: its log says why") from None
        self._keys, self._fetched_at, self._is_failing = FixedKeys(keys), time.monotonic(), False
