"""JWTs, from the configuration file to an identity."""

import asyncio
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st

from matchyard.client import Client, Command
from matchyard.client.connection import Remote
from matchyard.common.errors import Denied, SetupError, Unauthenticated, Unavailable
from matchyard.scheduler.access import jwts, keys
from matchyard.scheduler.identity import Identity
from matchyard.scheduler.startup.config import read_config
from tests.access.issuers import ANN, HEAD, ISSUER, KEY, OTHER_KEY, gate_for, jwks, pem, signed, write_config


def test_a_jwt_runs_jobs_under_its_name_and_within_its_instances(farm):
    server = farm.start_server("--auth", "--config", write_config(farm.folder, HEAD + 'key = "issuer.key"'))
    (path := farm.folder / "jwt").write_text(token := signed(matchyard_instances=["a"], padding="x" * 11_700))
    assert 15_900 < len(token) <= 16_000
    with Client(Remote(farm.address, "a", auth_token=path)) as client:
        assert client.jobs.get(client.jobs.submit(Command(["true"]))).user == "ann"
    with Client(Remote(farm.address, "b", auth_token=path)) as client, pytest.raises(Denied, match="instance 'b'"):
        client.jobs.submit(Command(["true"]))
    assert token not in server.log


async def test_each_kind_of_key(tmp_path):
    for key, algorithm in [
        (rsa.generate_private_key(65537, 2048), "RS256"),
        (ed25519.Ed25519PrivateKey.generate(), "EdDSA"),
    ]:
        assert await gate_for(tmp_path, key_file=pem(key)).identify(signed(key, algorithm)) == ANN
    secret = "s" * 32
    assert (
        await gate_for(tmp_path, 'secret = "issuer.key"', f"{secret}\n".encode()).identify(signed(secret, "HS256"))
        == ANN
    )
    gate = gate_for(tmp_path, 'jwks = "issuer.key"', jwks(old=OTHER_KEY, new=KEY))
    assert await gate.identify(signed(kid="new")) == await gate.identify(signed()) == ANN


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"exp": 1000}, "has expired"),
        ({"exp": None}, "lacks the claim 'exp'"),
        ({"exp": "never"}, "well-formed"),
        ({"exp": float("inf")}, "well-formed"),
        ({"nbf": 2**33}, "not valid yet"),
        ({"aud": "other"}, "another audience"),
        ({"aud": None}, "lacks the claim 'aud'"),
        ({"iss": ISSUER[:-1]}, "does not trust"),
        ({"iss": [ISSUER]}, "well-formed"),
        ({"sub": None}, "no name"),
        ({"sub": "a\nb"}, "printable"),
        ({"matchyard_role": "king"}, "grants no role"),
        ({"matchyard_role": {"operator": 1}}, "has to be text"),
        ({"matchyard_instances": []}, "from 1 to"),
        ({"key": OTHER_KEY}, "signature"),
        ({"key": None, "algorithm": "none"}, "signature"),
        ({"key": "s" * 32, "algorithm": "HS256"}, "signature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
async def test_a_faulty_jwt_is_refused_with_its_fault(changes, reason, tmp_path):
    with pytest.raises(Unauthenticated, match=reason):
        await gate_for(tmp_path).identify(signed(**changes))


def test_a_damaged_jwt_is_refused_and_never_quoted(tmp_path):
    gate, token = gate_for(tmp_path), signed()

    @given(st.integers(0, len(token) - 2), st.text(max_size=3))
    def check(place, text):
        if (damaged := token[:place] + text + token[place + 1 :]) != token:
            with pytest.raises(Unauthenticated) as refusal:
                asyncio.run(gate.identify(damaged))
            assert not any(part[:12] in str(refusal.value) for part in token.split("."))

    check()


async def test_a_remembered_jwt_still_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(jwts, "CLOCK_SKEW_SECONDS", 0)
    gate, ends = gate_for(tmp_path), int(time.time()) + 3
    token = signed(exp=ends)
    assert await gate.identify(token) == ANN
    await asyncio.sleep(ends - time.time() + 0.05)
    with pytest.raises(Unauthenticated, match="expired"):
        await gate.identify(token)


async def test_groups_are_mapped_to_the_strongest_role(tmp_path):
    settings = """key = "issuer.key"
        name-claim = "email"
        role-claim = "groups"
        default-role = "viewer"
        roles = { staff = "client", admins = "operator" }"""
    gate = gate_for(tmp_path, settings)
    for groups, role in [(["staff", "admins"], "operator"), ("staff", "client"), (["operator"], "viewer")]:
        assert await gate.identify(signed(email="a@b", groups=groups)) == Identity("a@b", role)


@pytest.fixture
def provider(monkeypatch):
    """Publishes `body` once `ready` is set."""
    monkeypatch.setattr(keys, "FETCH_GAP_SECONDS", 0.05)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.fetches += 1
            server.ready.wait(60)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetches, server.body, server.ready = 0, jwks(one=KEY), threading.Event()
        server.setting = f'jwks = "http://127.0.0.1:{server.server_port}/keys"'
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


async def test_published_keys_are_fetched_off_the_loop_and_follow_a_rotation(provider, tmp_path):
    gate = gate_for(tmp_path, provider.setting)
    waiting = asyncio.gather(*(gate.identify(signed(kid="one")) for _ in range(20)))
    while not provider.fetches:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    provider.ready.set()
    assert set(await waiting) == {ANN}
    assert await gate.identify(signed(kid="one")) == ANN
    assert provider.fetches == 1

    provider.body = jwks(two=OTHER_KEY)
    assert await gate.identify(signed(OTHER_KEY, kid="two")) == ANN
    with pytest.raises(Unauthenticated, match="signature"):
        await gate.identify(signed(kid="one"))


async def test_fetched_keys_outlast_an_outage_but_not_for_ever(provider, tmp_path, monkeypatch):
    provider.ready.set()
    gate = gate_for(tmp_path, provider.setting)
    await gate.identify(signed(kid="one"))
    provider.body = b"<h1>Down for maintenance</h1>"
    monkeypatch.setattr(keys, "FRESH_SECONDS", 0)
    with pytest.raises(Unavailable, match="cannot fetch"):
        await gate.identify(signed(kid="unknown"))
    assert await gate.identify(signed(kid="one")) == ANN
    monkeypatch.setattr(keys, "USABLE_SECONDS", 0)
    with pytest.raises(Unavailable, match="cannot fetch"):
        await gate.identify(signed(kid="one"))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (HEAD, "exactly one of"),
        ('[jwt]\nissuer = "x"\nkey = "issuer.key"', "`audience` is missing"),
        (HEAD + 'key = "config.toml"', r"line 4: jwt\[1\].key: .*public key"),
        (HEAD + 'secret = "issuer.key"', "no PEM key"),
        (HEAD + 'secret = "hunter2"', "cannot read the file named here"),
        (HEAD + 'jwks = "issuer.key"', "not a JSON Web Key Set"),
        (HEAD + 'jwks = "http://login.example.invalid/keys"', "https://"),
        (HEAD + 'jwks = "https://u:hunter2@login.example.invalid/keys"', "no password"),
        (HEAD + 'key = "issuer.key"\ndefault-role = "admin"', "not a role"),
        ((HEAD + 'key = "issuer.key"\n') * 2, "listed twice"),
        ("[certificates.ann]\ninstances = ['a']", "`role` is missing"),
        ("[certificates.ann]\nrole = 'bot'\ninstances = []", "from 1 to"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_in_the_configuration_is_named(text, fault, tmp_path):
    with pytest.raises(SetupError, match=fault) as refusal:
        read_config(write_config(tmp_path, text))
    assert "hunter2" not in str(refusal.value)
