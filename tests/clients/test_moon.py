"""Unmodified moon, which runs its tasks locally, shares their results through the server's cache."""

import pytest

from tests.clients import tools
from tests.clients.checkout import Checkout
from tests.clients.offline import offline
from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

WORKSPACE = """
projects: [app]
telemetry: false
vcs:
  defaultBranch: main
remote:
  host: grpc://{address}
  cache:
    compression: {compression}
    verifyIntegrity: true
"""
TASKS = """
tasks:
  build:
    command: sh build.sh
    inputs: [build.sh, words.txt]
    outputs: [out]
"""
# The user's name is in an output, to show whose run it came from.
BUILD_SH = "mkdir -p out/deep; sort words.txt >out/deep/sorted.txt; seq 900000 >out/large; basename $HOME >out/builder"
ENV = {
    "MOON_TELEMETRY": "false",
    "MOON_TOOLCHAIN_FORCE_GLOBALS": "true",
    "PROTO_OFFLINE": "1",
    "PROTO_TELEMETRY": "false",
    "PROTO_VERSION_CHECK": "false",
}


@pytest.fixture
def moon():
    program("git")
    return tools.moon()


@pytest.mark.parametrize("compression", ["none", "zstd"])
@offline
def test_moon_takes_another_users_result_from_the_cache(moon, compression, farm, tmp_path):
    farm.start_server()
    files = {
        ".moon/workspace.yml": WORKSPACE.format(address=farm.address, compression=compression),
        ".gitignore": ".moon/cache\nout\n",
        "app/moon.yml": TASKS,
        "app/build.sh": BUILD_SH,
    }

    def build(user, words):
        project = Checkout(tmp_path / user, files | {"app/words.txt": words}, ENV)
        project.run("git", "init", "--quiet", "--initial-branch=main")
        project.run("git", "add", ".")
        project.run("git", "-c", "user.name=builder", "-c", "user.email=builder@example.com", "commit", "-qm", "Start")
        project.run(moon, "run", "app:build")
        assert (project / "app/out/large").read_text().endswith("\n900000\n")
        return (project / "app/out/builder").read_text(), (project / "app/out/deep/sorted.txt").read_text()

    assert build("first", "pear\napple\n") == ("first\n", "apple\npear\n")
    assert build("second", "pear\napple\n") == ("first\n", "apple\npear\n")
    assert build("third", "pear\nfig\n") == ("third\n", "fig\npear\n")
