"""Unmodified Please builds and tests on the bot that its platform asks for."""

import os

import pytest

from tests.clients import tools
from tests.clients.checkout import Checkout
from tests.clients.offline import offline
from tests.clients.results import bots_used, runs

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

PLZCONFIG = """
[please]
selfupdate = false
[build]
path = /usr/bin:/bin
[remote]
url = {address}
secure = false
instance = main
numexecutors = 4
platform = pool=please
"""
BUILD = """
genrule(
    name = "folder",
    srcs = ["words.txt"],
    outs = ["folder"],
    cmd = "mkdir -p $OUT/empty; sort $SRC >$OUT/sorted.txt; ln -s sorted.txt $OUT/link; seq 900000 >$OUT/large",
)
genrule(name = "first", srcs = [":folder"], outs = ["first.txt"], cmd = "head -1 $SRC/link >$OUT")
gentest(name = "passes", data = [":first"], test_cmd = "grep apple first.txt", no_test_output = True)
gentest(name = "fails", data = [":first"], test_cmd = "echo only $(cat first.txt) here; false", no_test_output = True)
"""


@pytest.fixture
def plz():
    return tools.please(), "--noupdate", "--plain_output"


@offline
def test_please_builds_and_tests_remotely_and_then_hits_the_cache(plz, farm, tmp_path):
    farm.start_server()
    farm.start_bot("other")
    farm.start_bot("for-please", "--sandbox", "bwrap", "-w", "pool", "please")
    files = {".plzconfig": PLZCONFIG.format(address=farm.address), "BUILD": BUILD, "words.txt": "pear\napple\nfig\n"}

    def build(user):
        project = Checkout(tmp_path / user, files)
        project.run(*plz, "build", "//:folder", "//:first")
        assert (project / "plz-out/gen/first.txt").read_text() == "apple\n"
        assert os.readlink(project / "plz-out/gen/folder/link") == "sorted.txt"
        assert (project / "plz-out/gen/folder/large").read_text().endswith("\n900000\n")
        return project

    build("first")
    first = runs(farm, "main")
    assert len(first) == 2
    project = build("second")
    assert runs(farm, "main") == first

    assert "1 passed" in project.run(*plz, "test", "//:passes").stdout
    failed = project.run(*plz, "test", "//:fails", check=False)
    assert failed.returncode != 0
    assert "only apple here" in failed.stdout
    assert len(runs(farm, "main")) >= 4
    assert bots_used(farm, "main") == {"for-please"}
