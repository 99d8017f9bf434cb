"""Required and nested claims, the warning about strangers, and the largest JWTs."""

import json
import socket
import uuid
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from selenium.webdriver import Keys

from matchyard.client import Client, Command, Remote
from matchyard.common.errors import SetupError, Unauthenticated
from matchyard.common.limits import TOKEN_CHARS_MAX
from matchyard.scheduler.identity import Identity, Role
from matchyard.scheduler.startup.config import read_config
from tests.access.issuers import ANN, HEAD, ISSUER, gate_for, pem, signed, write_config
from tests.access.secured import new_token
from tests.web.browser import Browser
from tests.web.visits import Site

KEY = 'key = "issuer.key"\n'
GITHUB = "https://token.actions.githubusercontent.com"
DEFAULT = 'default-role = "client"\n'


@pytest.mark.parametrize(
    ("demand", "passing", "failing"),
    [
        ('x = "acme"', ["acme", ["other", "acme"]], ["acme-2", "Acme", "my acme", "", [], {"acme": 1}, [["acme"]]]),
        ('x = ["a", "b"]', ["a", "b"], ["ab", "a b"]),
        ('x = "repo:acme/*"', ["repo:acme/a/b:c"], ["repo:acme-2/a", "x\nrepo:acme/a"]),
        ('x = "ci[bot]?"', ["ci[bot]?"], ["cibx", "ci[bot]x"]),
        ("x = 12", [12, "12"], [123, "012", 12.5]),
        ("x = true", [True, "true"], [False, "false", 1]),
        ('"x.y" = "a"', [{"y": "a"}], [{"y": "b"}, "a", [{"y": "a"}]]),
        ('x.y = "a"', [{"y": ["a"]}], [{"y": None}, {}]),
        ('x = "a", sub = "bob"', [], ["a"]),
    ],
)
async def test_a_required_claim_has_to_match(demand, passing, failing, tmp_path):
    gate = gate_for(tmp_path, f"{KEY}required-claims = {{ {demand} }}")
    for value in passing:
        assert await gate.identify(signed(x=value)) == ANN
    for value in [*failing, None]:
        with pytest.raises(Unauthenticated, match=r"the server requires|required-claims") as refusal:
            await gate.identify(signed(x=value))
        assert "acme" not in str(refusal.value)


@pytest.mark.parametrize(
    ("claim", "claims", "role"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["build"]}}, "client"),
        ("resource_access.ci.example.roles", {"resource_access": {"ci.example": {"roles": ["build"]}}}, "client"),
        ("https://example.com/roles", {"https://example.com/roles": ["build"]}, "client"),
        ("a.b", {"a.b": "build", "a": {"b": "admin"}}, "client"),
        ("a.b", {"a.b": [], "a": {"b": "admin"}}, "viewer"),
        ("a.b", {"a": "admin"}, "viewer"),
        ("scope", {"scope": "openid  build"}, "client"),
        ("scp", {"scp": "build admin"}, "operator"),
        ("scp", {"scp": ["build"]}, "client"),
        ("scope", {"scope": "two words"}, "bot"),
        ("groups", {"groups": "not admin"}, "viewer"),
        ("groups", {"groups": ["two words"]}, "bot"),
    ],
)
async def test_where_a_role_is_found(claim, claims, role, tmp_path):
    roles = 'roles = { build = "client", admin = "operator", "two words" = "bot" }'
    gate = gate_for(tmp_path, f'{KEY}role-claim = "{claim}"\ndefault-role = "viewer"\n{roles}')
    assert (await gate.identify(signed(**claims))).role == role


async def test_names_instances_and_demands_are_found_in_the_same_way(tmp_path):
    settings = 'name-claim = "me.name"\ninstances-claim = "me.teams"\nrequired-claims.scp = "build"'
    gate, me = gate_for(tmp_path, KEY + settings), {"name": "bob", "teams": ["a"]}
    assert await gate.identify(signed(me=me, scp="read build")) == Identity("bob", Role.CLIENT, frozenset("a"))
    with pytest.raises(Unauthenticated, match="'scp'"):
        await gate.identify(signed(me=me, scp="read rebuild"))


async def test_groups_that_entra_left_out_are_named_as_the_cause(tmp_path):
    with pytest.raises(Unauthenticated, match="past 200 groups"):
        await gate_for(tmp_path, KEY + 'role-claim = "groups"').identify(signed(_claim_names={"groups": "src1"}))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('name-claim = ""', "name of a claim"),
        ("required-claims = {}", "names no claim"),
        ('required-claims = ["sub"]', "expected a table"),
        ("required-claims = { a = [] }", "list of values"),
        ('required-claims = { a = "" }', "list of values"),
        ("required-claims = { a = 1.5 }", "list of values"),
        ('required-claims = { "a.b" = "x", a.b = "y" }', "listed twice"),
        ('required_claims = { a = "x" }', "did you mean required-claims"),
        (f'[jwt.required-claims]\na = "x"\n{DEFAULT}', "line 7: .*move it above"),
    ],
)
def test_a_mistake_about_claims_is_named(text, fault, tmp_path):
    with pytest.raises(SetupError, match=fault):
        gate_for(tmp_path, KEY + text)


@pytest.mark.parametrize(
    ("issuer", "settings", "is_open"),
    [
        (ISSUER, "", False),
        (ISSUER, DEFAULT, True),
        (ISSUER, DEFAULT + 'required-claims.sub = "*"', False),
        (GITHUB, DEFAULT, True),
        (GITHUB, DEFAULT + 'required-claims.ref = "refs/heads/main"', True),
        (GITHUB, DEFAULT + 'required-claims.sub = "repo:*:ref:refs/heads/main"', True),
        (GITHUB, DEFAULT + 'required-claims.repository = ["acme/app", "acme*"]', True),
        (GITHUB, DEFAULT + 'required-claims.sub = "repo:acme/*"', False),
        (GITHUB, DEFAULT + "required-claims.repository_owner_id = 12", False),
        (GITHUB, 'role-claim = "environment"\nroles.production = "operator"', True),
        (GITHUB, 'role-claim = "repository"\nroles."acme/app" = "client"', False),
        ("https://gitlab.com", DEFAULT + "required-claims.ref_protected = true", True),
        ("https://accounts.google.com", DEFAULT + 'required-claims.email = "*@example.com"', False),
        ("https://accounts.google.com", DEFAULT + 'required-claims.email = "*@*"', True),
        ("https://accounts.google.com", DEFAULT + 'required-claims.email = "*@acme*"', True),
        ("https://accounts.google.com", DEFAULT + 'required-claims.email = "ann@acme*"', True),
        ("https://accounts.google.com", DEFAULT + 'required-claims.email = "*example.com"', True),
        ("https://gitlab.com", DEFAULT + 'required-claims.user_email = "ci-*@example.com"', False),
        (GITHUB, DEFAULT + 'required-claims.workflow_ref = "*@refs/heads/main"', True),
        (GITHUB, DEFAULT + 'required-claims.workflow_ref = "acme/app/*@refs/heads/main"', False),
    ],
)
def test_which_entries_are_open_to_strangers(issuer, settings, is_open, tmp_path):
    config = write_config(tmp_path, HEAD.replace(ISSUER, issuer) + KEY + settings)
    assert len(read_config(config).trust.warnings) == is_open


def test_an_open_entry_is_warned_of_at_start_and_on_the_dashboard(farm):
    server = farm.start_server("--auth", "--config", write_config(farm.folder, HEAD + KEY + DEFAULT), http=True)
    warning = f"who can get a JWT from {ISSUER} has the role client"
    assert "OPEN TO STRANGERS" in server.log and warning in server.log
    for path in ("/", "/jobs", "/fleet"):
        assert warning in Site(server.http, {"authorization": f"Bearer {signed()}"}).get(path).text
    assert ISSUER not in Site(server.http).get("/login").text


@pytest.fixture
def entra(farm):
    """The flags of a server that trusts it, and a file with a JWT of 200 groups that is as long as any may be."""
    key, groups = rsa.generate_private_key(65537, 2048), [str(uuid.UUID(int=number)) for number in range(200)]
    settings = f'role-claim = "groups"\nroles.{groups[-1]} = "operator"'
    # Entra's other claims take about 1,500 bytes.
    (path := farm.folder / "jwt").write_text(token := signed(key, "RS256", groups=groups, others="x" * 3550))
    assert TOKEN_CHARS_MAX - 100 < len(token) <= TOKEN_CHARS_MAX and len(json.dumps(groups)) == 8000
    return ["--auth", "--config", write_config(farm.folder, HEAD + KEY + settings, pem(key))], path


@pytest.mark.xdist_group("server-replicas")  # Shares that group's PostgreSQL and S3.
def test_200_groups_pass_through_a_replica_from_a_bot_and_a_client(farm, entra, postgres, s3):
    flags, token = entra
    flags += ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    farm.start_server(*flags, env=s3.env)
    farm.server = farm.start_server(*flags, name="follower", env=s3.env)
    farm.start_bot("one", "--auth-token", token)
    with Client(Remote(farm.address, auth_token=token)) as client:
        client.jobs.wait(job_id := client.jobs.submit(Command(["true"])))
        # Over gRPC's soft limit on headers, calls fail only at random.
        assert {(job.user, job.exit_code) for job in map(client.jobs.get, [job_id] * 50)} == {("ann", 0)}


def test_200_groups_log_in_to_the_dashboard(farm, entra):
    flags, token = entra
    short = new_token(farm, "bob", "viewer")
    server = farm.start_server(*flags, http=True)
    assert Site(server.http).holding(token).get("/metrics").status == 200

    url = urlsplit(server.http)
    with socket.create_connection((url.hostname, url.port), 60) as link:
        # The HTTP server's limit applies only to headers that it has read without their end.
        head = f"GET / HTTP/1.1\r\nhost: {url.netloc}\r\ncookie: a={'b' * 4000}\r\n"
        link.sendall(f"{head}authorization: Bearer {token.read_text()}\r\n".encode())
        assert Site(server.http).get("/healthz").status == 200
        link.sendall(b"\r\n")
        assert link.recv(12) == b"HTTP/1.1 200"

    with Browser() as browser:
        for path, name in [(token, "ann"), (short, "bob"), (token, "ann")]:
            browser.get(f"{server.http}/login")
            browser.execute_script("document.querySelector('[name=token]').value = arguments[0]", path.read_text())
            with browser.leaving():
                browser.one("[name=token]").send_keys(Keys.ENTER)
            assert browser.text(".who") == name and not browser.texts(".exposure")
        browser.follow("Log out", "header")
        assert not browser.get_cookies()
