"""Unmodified justbuild builds on the bot that its execution properties ask for."""

import json
import os

import pytest

from tests.clients import tools
from tests.clients.checkout import Checkout
from tests.clients.offline import offline
from tests.clients.results import bots_used, runs

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]


def generic(*commands, **fields):
    return {"type": "generic", "cmds": commands, "env": {"type": "'", "$1": {"PATH": "/usr/bin:/bin"}}, **fields}


TARGETS = {
    "folder": generic(
        "mkdir -p folder/deep",
        "sort words.txt >folder/deep/sorted.txt",
        "ln -s deep/sorted.txt folder/link",
        "cat large.txt large.txt >folder/large.txt",
        deps=["words.txt", "large.txt"],
        out_dirs=["folder"],
    ),
    "first": generic("head -1 folder/link >first.txt", deps=["folder"], outs=["first.txt"]),
    "all": {"type": "install", "dirs": [["folder", "."], ["first", "."]]},
    "fails": generic("echo only $(cat first.txt) here >&2", "false", deps=["first"], outs=["never"]),
}
FILES = {
    "ROOT": "",
    "TARGETS": json.dumps(TARGETS),
    "words.txt": "pear\napple\nfig\n",
    "large.txt": "".join(f"line {number}\n" for number in range(500_000)),
}


@pytest.fixture
def justbuild():
    return tools.justbuild()


@offline
def test_justbuild_builds_remotely_and_then_hits_the_cache(justbuild, farm, tmp_path):
    farm.start_server()
    farm.start_bot("other")
    farm.start_bot("for-just", "--sandbox", "bwrap", "-w", "pool", "just")

    def install(user, target, check=True):
        project = Checkout(tmp_path / user, FILES)
        # Its own cache follows the password file, not HOME.
        flags = ["--local-build-root", project.home / "cache", "--compatible", "-r", farm.address]
        flags += ["--remote-execution-property", "pool:just"]
        return project, project.run(justbuild, "install", "-o", "out", *flags, target, check=check)

    def build(user):
        project, done = install(user, "all")
        assert (project / "out/first.txt").read_text() == "apple\n"
        assert os.readlink(project / "out/folder/link") == "deep/sorted.txt"
        assert (project / "out/folder/large.txt").read_bytes() == FILES["large.txt"].encode() * 2
        return done.stdout

    assert "2 actions, 0 cache hits" in build("first")
    first = runs(farm)
    assert len(first) == 2
    assert "2 actions, 2 cache hits" in build("second")
    assert runs(farm) == first

    _, failed = install("third", "fails", check=False)
    assert failed.returncode != 0
    assert "only apple here" in failed.stdout
    assert bots_used(farm) == {"for-just"}
