"""Bazel against a server with TLS and authentication."""

import subprocess

import pytest

from tests.access.certificates import Authority
from tests.access.secured import new_token, start_tls_server
from tests.clients.bazel import EXAMPLE
from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]


@pytest.fixture
def authority(bazel, tmp_path):
    program("gcc")
    bazel.load(EXAMPLE)
    return Authority(tmp_path / "authority")


def build(bazel, farm, authority, *flags, check=True):
    flags = [f"--tls_certificate={authority.cert}", *flags]
    return bazel.run("build", "//:factor", *flags, remote=f"grpcs://{farm.address}", check=check)


def test_builds_over_tls_with_a_token(bazel, farm, authority):
    server = start_tls_server(farm, authority, "--auth")
    trusting = ["--server-cert", authority.cert]
    farm.start_bot("one", *trusting, "--auth-token", new_token(farm, "lab", "bot"))
    token = new_token(farm, "ann", "client")

    refused = build(bazel, farm, authority, "--remote_retries=0", check=False)
    assert refused.popen.returncode != 0
    assert "this server needs a token" in refused.output

    header = f"--remote_header=authorization=Bearer {token.read_text()}"
    assert build(bazel, farm, authority, header).runners == {"remote": 4}
    assert subprocess.check_output([bazel.bin / "factor", "91"], text=True) == "91: 7 13\n"
    assert [job["user"] for job in farm.json(*trusting, "--auth-token", token, "job", "list")] == ["ann"] * 4
    assert token.read_text() not in server.log


def test_builds_with_a_client_certificate(bazel, farm, authority):
    start_tls_server(farm, authority, "--auth", "--tls-client-ca", authority.cert)
    machine = authority.client_flags("lab-1")
    farm.start_bot("one", *machine, "--auth-token", new_token(farm, "lab", "bot"))
    cert, key = authority.issue("bob")
    flags = [f"--tls_client_certificate={cert}", f"--tls_client_key={key}"]
    assert build(bazel, farm, authority, *flags).runners == {"remote": 4}
    assert [job["user"] for job in farm.json(*machine, "job", "list")] == ["bob"] * 4
