"""Unmodified Siso compiles C on the bot that its platform asks for."""

import subprocess

import pytest

from tests.clients import tools
from tests.clients.checkout import Checkout
from tests.clients.offline import offline
from tests.clients.results import bots_used, runs
from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

MAIN_STAR = """
load("@builtin//encoding.star", "json")
load("@builtin//struct.star", "module")

def init(ctx):
    steps = {
        "platforms": {"default": {"pool": "siso"}},
        "rules": [{"name": name, "action": name, "remote": True} for name in ("cc", "link", "count")],
    }
    return module("config", step_config = json.encode(steps), filegroups = {}, handlers = {})
"""
BUILD_NINJA = """
rule cc
  command = gcc -c $in -o $out
rule link
  command = gcc $in -o $out
rule count
  command = wc -l <$in >$out
build main.o: cc ../../main.c
build answer.o: cc ../../answer.c
build answer: link main.o answer.o
build lines.txt: count ../../large.txt
build build.ninja: phony
"""
FILES = {
    "build/config/siso/main.star": MAIN_STAR,
    "out/a/build.ninja": BUILD_NINJA,
    "main.c": '#include <stdio.h>\nint answer(void);\nint main(void) { printf("%d\\n", answer()); }\n',
    "answer.c": "int answer(void) { return 42; }\n",
    # Too large for a batch, so it goes as a compressed stream.
    "large.txt": "".join(f"line {number}\n" for number in range(500_000)),
}
# Siso would otherwise ask Google Cloud's metadata address where it is running.
ENV = {"GCE_METADATA_HOST": "127.0.0.1:1"}


@pytest.fixture
def siso():
    program("gcc")
    return tools.siso()


@offline
def test_siso_builds_remotely_and_then_hits_the_cache(siso, farm, tmp_path):
    farm.start_server()
    farm.start_bot("other")
    farm.start_bot("for-siso", "--sandbox", "bwrap", "-w", "pool", "siso")
    command = [siso, "ninja", "-C", "out/a", "-reapi_address", farm.address, "-reapi_insecure"]
    command += ["-reapi_instance", "main", "-strict_remote", "answer", "lines.txt"]

    def build(user):
        project = Checkout(tmp_path / user, FILES, ENV)
        project.run(*command)
        assert subprocess.check_output([project / "out/a/answer"], text=True) == "42\n"
        assert (project / "out/a/lines.txt").read_text() == "500000\n"
        return project

    build("first")
    first = runs(farm, "main")
    assert len(first) == 4
    project = build("second")
    assert runs(farm, "main") == first

    (project / "answer.c").write_text("int answer(void) { return undefined_thing; }\n")
    failed = project.run(*command, check=False)
    assert failed.returncode != 0
    assert "answer.c:1:27: error" in failed.stdout
    assert bots_used(farm, "main") == {"for-siso"}
