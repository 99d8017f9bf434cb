"""An issuer of JWTs, and a gate that trusts it."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from matchyard.scheduler.access.authenticator import Authenticator
from matchyard.scheduler.identity import Identity, Role
from matchyard.scheduler.startup.config import read_config

ISSUER = "https://login.example.invalid"
HEAD = f'[[jwt]]\nissuer = "{ISSUER}"\naudience = "yard"\n'
KEY, OTHER_KEY = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
ANN = Identity("ann", Role.CLIENT)


def pem(key):
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def jwks(**by_id):
    listed = [jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), True) | {"kid": kid} for kid, key in by_id.items()]
    return json.dumps({"keys": [{"kty": "novel"}, *listed]}).encode()


def signed(key=KEY, algorithm="ES256", kid=None, **changes):
    claims = {"iss": ISSUER, "aud": "yard", "sub": "ann", "exp": time.time() + 600, "matchyard_role": "client"}
    payload = json.dumps({name: value for name, value in (claims | changes).items() if value is not None})
    return jwt.api_jws.encode(payload.encode(), key, algorithm, kid and {"kid": kid})


def write_config(folder, text, key_file=None):
    (folder / "issuer.key").write_bytes(key_file or pem(KEY))
    (folder / "config.toml").write_text(text)
    return folder / "config.toml"


def gate_for(folder, settings='key = "issuer.key"', key_file=None):
    return Authenticator(None, read_config(write_config(folder, HEAD + settings, key_file)).trust)
