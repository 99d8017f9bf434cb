"""TLS and mutual TLS between the server, bots and the command line, and where a server agrees to listen."""

import urllib.request

import pytest
from cryptography import x509

from matchyard.common.errors import SetupError
from matchyard.scheduler.access.tls import server_credentials
from tests.access.certificates import Authority, client_context
from tests.access.secured import new_token, start_tls_server, wait_for_log
from tests.harness import Process, free_port

ECHO = ["execute", "command", "in", "--", "echo", "hello"]
ROLES = """
[certificates."bot-*"]
role = "bot"
[certificates."*@example.invalid"]
role = "client"
instances = [""]
"""


@pytest.fixture
def authority(tmp_path):
    (tmp_path / "in").mkdir()
    return Authority(tmp_path / "authority")


def refusal(farm, *arguments):
    done = farm.cli(*arguments, check=False)
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_tls_with_tokens(farm, authority):
    server = start_tls_server(farm, authority, "--auth", http=True)
    trusting = ["--server-cert", authority.cert]
    farm.start_bot("one", *trusting, "--auth-token", new_token(farm, "lab", "bot"))
    token = ["--auth-token", new_token(farm, "ann", "client")]
    assert farm.cli(*trusting, *token, *ECHO).stdout == "hello\n"

    assert "needs a token" in refusal(farm, *trusting, *ECHO)
    assert "if it serves TLS, use grpcs://" in refusal(farm, *token, *ECHO)
    assert "check that it serves TLS, and --server-cert" in refusal(farm, "--remote", f"grpcs://{farm.address}", *ECHO)
    assert "certificates in PEM" in refusal(farm, "--server-cert", token[1], *ECHO)
    misplaced = refusal(farm, *trusting, "--auth-token", token[1].read_text(), *ECHO)
    assert "not what it holds" in misplaced and "myd_" not in misplaced

    https = urllib.request.HTTPSHandler(context=client_context(authority.cert))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    assert opener.open(server.http.replace("http:", "https:") + "/healthz", timeout=60).status == 200


def test_a_client_certificate_is_an_identity(farm, authority):
    (config := farm.folder / "config.toml").write_text(ROLES)
    start_tls_server(farm, authority, "--auth", "--tls-client-ca", authority.cert, "--config", config)
    farm.start_bot("one", *authority.client_flags("bot-1"))
    ann = authority.client_flags("ann@example.invalid")
    unnamed = authority.client_flags("", [x509.RFC822Name("bob@example.invalid")])
    for flags in (ann, unnamed, [*ann, "--auth-token", new_token(farm, "ci", "client")]):
        assert farm.cli(*flags, *ECHO).stdout == "hello\n"
    users = [job["user"] for job in farm.json(*ann, "job", "list")]
    assert sorted(users) == ["ann@example.invalid", "bob@example.invalid", "ci"]

    assert "no access to the instance 'b'" in refusal(farm, *ann, "--instance-name", "b", *ECHO)
    assert "has the role bot" in refusal(farm, *authority.client_flags("bot-1"), *ECHO)
    assert "'printer' has no role" in refusal(farm, *authority.client_flags("printer"), *ECHO)
    foreign = Authority(farm.folder / "foreign").client_flags("ann@example.invalid")[2:]
    for flags in ([], foreign, authority.client_flags("ann@example.invalid", days=-1)):
        assert "--client-cert" in refusal(farm, "--server-cert", authority.cert, *flags, *ECHO)
    assert "its private key" in refusal(farm, *ann, "--client-key", unnamed[-1], *ECHO)


def test_a_bots_blob_store_has_credentials_of_its_own(farm, authority):
    start_tls_server(farm, authority, "--auth")
    trusting = ["--server-cert", authority.cert]
    ann = [*trusting, "--auth-token", new_token(farm, "ann", "client")]
    flags = [*trusting, "--auth-token", new_token(farm, "lab", "bot", ["a"]), "--parent", "a"]
    # This role can read inputs but cannot write outputs, so the refusal shows whose token was used.
    flags += ["--remote-cas", farm.address, "--cas-server-cert", authority.cert]
    farm.start_bot("one", *flags, "--cas-auth-token", new_token(farm, "mirror", "viewer"))
    producing = ["execute", "command", "--output", "out", "in", "--", "sh", "-c", "date > out"]
    assert "mirror has the role viewer" in refusal(farm, *ann, "--instance-name", "a", *producing)


def test_up_with_mutual_tls_and_tokens(farm, authority):
    address = f"127.0.0.1:{free_port()}"
    flags = ["--auth", *authority.server_flags(), "--tls-client-ca", authority.cert, "--sandbox", "none"]
    arguments = ["up", "--listen", address, "--http", "off", "--data-dir", farm.folder / "server", *flags]
    farm.processes.append(up := Process(arguments, farm.folder / "up.log", farm.env).start())
    wait_for_log(up, "registered")
    assert f"--remote grpcs://{address} --auth-token token" in up.log
    assert "--server-cert" in up.log and "--client-cert" in up.log
    assert farm.cli("--remote", address, *authority.client_flags("ann"), *ECHO).stdout == "hello\n"
    assert farm.json("token", "list", "--data-dir", farm.folder / "server") == []
    assert up.stop() == 0
    assert "myd_" not in up.log


def test_a_public_address_needs_both_protections(farm, authority):
    server = ["server", "--listen", "127.0.0.1:0", "--http", "off"]
    grpc, http = ["--listen", "0.0.0.0:0"], ["--http", "0.0.0.0:0"]
    assert "add --auth, --tls-cert and --tls-key, or pass --insecure" in refusal(farm, *server, *grpc)
    assert "add --tls-cert and --tls-key," in refusal(farm, *server, *http, "--auth")
    assert "add --auth," in refusal(farm, *server, *grpc, *authority.server_flags())
    assert start_tls_server(farm, authority, "--auth", *grpc, *http).stop() == 0


def test_roles_without_auth_are_refused(farm):
    (config := farm.folder / "config.toml").write_text(ROLES)
    assert "pass --auth" in refusal(farm, "server", "--listen", "127.0.0.1:0", "--http", "off", "--config", config)


def test_a_mistake_in_the_servers_files_is_named(authority, tmp_path):
    (cert, key), (expired_cert, expired_key) = authority.issue("server"), authority.issue("server", days=-1)
    for files, fault in [
        ((cert, None, None), "needs both"),
        ((None, None, authority.cert), "needs both"),
        ((tmp_path / "absent", key, None), "--tls-cert: cannot read"),
        ((key, cert, None), "--tls-cert: .* certificates in PEM"),
        ((cert, cert, None), "--tls-key: .* private key in PEM"),
        ((cert, expired_key, None), "is not the key of"),
        ((expired_cert, expired_key, None), "expired on"),
        ((cert, key, key), "--tls-client-ca: .* certificates in PEM"),
    ]:
        with pytest.raises(SetupError, match=fault):
            server_credentials(*files)
