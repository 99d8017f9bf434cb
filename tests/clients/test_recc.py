"""Another project's client builds a real project on another project's bot: recc, GoogleTest and buildbox-worker."""

import shutil

import pytest

from matchyard.client import Client
from matchyard.storage.digests import Digest
from tests.clients import tools
from tests.clients.buildbox import buildbox_worker
from tests.clients.checkout import Checkout
from tests.clients.results import executions, runs
from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

MAKEFILE = """
SOURCES = $(filter-out src/gtest-all.cc,$(wildcard src/*.cc)) samples/sample1.cc samples/sample1_unittest.cc
CXXFLAGS = -std=c++17 -Iinclude -I.

sample: $(SOURCES:.cc=.o)
\t$(CXX) $^ -pthread -o $@
"""


def test_recc_builds_googletest_on_buildbox_worker_and_then_hits_the_cache(farm, tmp_path):
    make = [program("make"), "--jobs=4", f"CXX={tools.buildbox('recc')} {program('g++')}"]
    farm.start_server()
    farm.start_bot("ours")
    env = {
        "RECC_SERVER": f"http://{farm.address}",
        "RECC_REMOTE_PLATFORM_pool": "recc",
        "RECC_REMOTE_ENV_PATH": "/usr/bin:/bin",
        "RECC_LINK": "1",
    }

    def build(user):
        project = Checkout(tmp_path / user, {"Makefile": MAKEFILE}, env)
        shutil.copytree(tools.googletest_sources(), project.folder, dirs_exist_ok=True)
        project.run(*make)
        assert "[  PASSED  ] 6 tests." in project.run("./sample").stdout
        return project

    with buildbox_worker(farm, "theirs", "--platform", "pool=recc", "--concurrent-jobs=2"):
        project = build("first")
        # recc runs locally whatever it does not recognise, so each file has to be found among the bot's outputs.
        built = [*project.folder.rglob("*.o"), project / "sample"]
        assert {"gtest.o", "gtest_main.o", "sample1_unittest.o"} < {path.name for path in built}
        outputs = {file.digest.hash for done in executions(farm).values() for file in done.result.output_files}
        assert {Digest.of(path.read_bytes()).hash for path in built} <= outputs
        with Client(farm.address) as client:
            assert [job.bot for job in client.jobs.list()] == ["theirs"] * len(built)

        first = runs(farm)
        project = build("second")
        assert runs(farm) == first

        (project / "samples/sample1.cc").write_text("int Factorial(int) { return undefined_thing; }\n")
        failed = project.run(*make, check=False)
        assert failed.returncode != 0
        assert "sample1.cc:1:29: error" in failed.stdout
