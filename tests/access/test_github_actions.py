"""The manual's recipe for GitHub Actions, against an issuer on loopback that signs claims in GitHub's form."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from matchyard.common.errors import Unauthenticated
from matchyard.scheduler.access.authenticator import Authenticator
from matchyard.scheduler.identity import Identity, Role
from matchyard.scheduler.startup.config import read_config
from tests.access.issuers import KEY, jwks, signed, write_config
from tests.access.secured import new_token
from tests.clients.bazel import Bazel
from tests.harness import ROOT

GITHUB = "https://token.actions.githubusercontent.com"
RECIPE = (ROOT / "docs/security.md").read_text().partition("### GitHub Actions")[2].partition("\n## ")[0]
BLOCKS = dict(re.findall(r"(?s)```(\w+)\n(.*?)```", RECIPE))
OURS = {"repository": "acme/app", "repository_id": "123456789", "event_name": "push", "ref": "refs/heads/main"}


def workflow_jwt(**changes):
    claims = {"iss": GITHUB, "aud": "https://farm.example.com", "matchyard_role": None} | OURS | changes
    return signed(kid="one", sub=f"repo:{claims['repository']}:ref:{claims['ref']}", **claims)


@pytest.fixture
def issuer():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = jwks(one=KEY)
            if self.path != "/keys":
                if self.headers["authorization"] != "Bearer runner-secret":
                    return self.send_error(401)
                [audience] = parse_qs(urlsplit(self.path).query)["audience"]
                body = json.dumps({"value": workflow_jwt(aud=audience)}).encode()
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def config(issuer, tmp_path):
    text, replaced = re.subn(r"(?m)^jwks = .*", f'jwks = "{issuer}/keys"', BLOCKS["toml"])
    assert replaced == 1
    return write_config(tmp_path, text)


async def test_only_our_repository_is_let_in(config):
    gate = Authenticator(None, read_config(config).trust)
    assert gate.warnings == []
    assert await gate.identify(workflow_jwt()) == Identity("acme/app", Role.CLIENT)
    for changes, fault in [
        ({"repository": "stranger/app", "repository_id": "5"}, "repository_id"),
        ({"repository_id": "1234567890"}, "repository_id"),  # Our name, after we gave it up.
        ({"event_name": "pull_request_target"}, "event_name"),
        ({"aud": "https://github.com/acme"}, "audience"),
    ]:
        with pytest.raises(Unauthenticated, match=fault):
            await gate.identify(workflow_jwt(**changes))


@pytest.mark.clients
@pytest.mark.timeout(600)
def test_bazel_builds_with_the_credential_helper(config, issuer, farm, tmp_path):
    bot_token = new_token(farm, "lab", "bot")
    farm.start_server("--auth", "--config", config)
    farm.start_bot("one", "--auth-token", bot_token)
    flags = re.findall(r"--credential_helper\S*", BLOCKS["yaml"].replace("farm.example.com", "127.0.0.1"))
    rule = 'genrule(name = "made", outs = ["out"], cmd = "echo built > $@")'
    with Bazel(7, tmp_path / "bazel") as bazel:
        bazel.env |= {
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{issuer}/token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "runner-secret",
        }
        bazel.load({"BUILD": rule, "tools/farm-login": BLOCKS["python"]})
        (bazel.workspace / "tools/farm-login").chmod(0o755)
        assert bazel.run("build", "//:made", *flags, remote=farm.address).runners == {"remote": 1}
    [job] = farm.json("job", "list", "--auth-token", new_token(farm, "ada", "viewer"))
    assert job["user"] == "acme/app"
