"""Unmodified Bazel builds examples/bazel on sandboxed bots."""

import os
import subprocess

import pytest

from tests.clients.bazel import EXAMPLE, Bazel
from tests.clients.results import executions
from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

# Its outputs are a folder with an executable and a nested file, and a file over any batch limit.
MIXED_OUTPUTS = {
    "rules.bzl": """
def _folder(ctx):
    out = ctx.actions.declare_directory(ctx.label.name)
    script = "cd $1 && mkdir -p deep/er && echo 'echo nested' > tool && chmod +x tool && seq 3 > 'deep/er/a b'"
    ctx.actions.run_shell(outputs = [out], arguments = [out.path], command = script, use_default_shell_env = True)
    return DefaultInfo(files = depset([out]))

folder = rule(_folder)
""",
    "BUILD": """
load(":rules.bzl", "folder")
folder(name = "folder")
genrule(name = "large", srcs = ["source.txt"], outs = ["large.txt"], cmd = "cat $< $< > $@")
genrule(
    name = "summary",
    srcs = [":folder", ":large"],
    outs = ["summary.txt"],
    cmd = "(sh $(location :folder)/tool; cat $(location :folder)/deep/er/*; wc -l < $(location :large)) > $@",
)
""",
    "source.txt": "".join(f"line {number}\n" for number in range(500_000)),
}
SUMMARY = "nested\n1\n2\n3\n1000000\n"


@pytest.fixture
def one_bot(farm):
    program("gcc"), program("bwrap")
    farm.start_server()
    farm.start_bot("plain", "--sandbox", "bwrap")
    return farm


def test_builds_remotely_and_then_hits_the_cache(bazel, one_bot):
    bazel.load(EXAMPLE)
    for runner in ("remote", "remote cache hit"):
        build = bazel.run("build", "//:factor", remote=one_bot.address)
        assert sorted((s.mnemonic, s.runner) for s in build.spawns) == [("CCompile", runner)] * 3 + [("CLink", runner)]
        assert subprocess.check_output([bazel.bin / "factor", "2024"], text=True) == "2024: 2 2 2 11 23\n"
        bazel.clean()
    assert len(executions(one_bot)) == 4


def test_runs_tests_remotely(bazel, one_bot):
    bazel.load(EXAMPLE)
    passed = bazel.run("test", "//:primes_test", "--test_output=all", remote=one_bot.address)
    assert set(passed.runners) == {"remote"}
    assert "TestRunner" in {spawn.mnemonic for spawn in passed.spawns}
    assert "3 checks passed" in passed.output

    source = bazel.workspace / "primes.c"
    source.write_text(source.read_text().replace("factor <= n", "factor < n"))
    failed = bazel.run("test", "//:primes_test", "--test_output=all", remote=one_bot.address, check=False)
    assert failed.popen.returncode == 3
    assert "smallest_factor(49) == 7" in failed.output


def test_shows_the_compilers_error(bazel, one_bot):
    bazel.load(EXAMPLE)
    (bazel.workspace / "main.c").write_text("int main(void) { return undefined_thing; }\n")
    build = bazel.run("build", "//:factor", remote=one_bot.address, check=False)
    assert build.popen.returncode == 1
    assert "main.c:1:25: error" in build.output


def test_exec_properties_choose_the_bot(bazel, farm):
    farm.start_server("--unmatched-timeout", "2s")
    few_cores = ["-w", "resources:cpu", "4"]
    farm.start_bot(
        "decoy", *few_cores, "-w", "gpu", "t4", "-w", "xcode", "15.0", "--device", "A", "model=pixel-8,api=33"
    )
    farm.start_bot("gpu", *few_cores, "-w", "gpu", "a100")
    farm.start_bot("mac", *few_cores, "-w", "xcode", "15.10")
    farm.start_bot("large", "-w", "resources:cpu", "16")
    farm.start_bot("lab", *few_cores, "--device", "B", "model=pixel-7,api=35", "--device", "C", "model=pixel-8,api=35")
    expected = {"//:on_gpu": "gpu", "//:on_recent_xcode": "mac", "//:on_16_cores": "large", "//:on_phone": "lab"}

    bazel.load(EXAMPLE)
    build = bazel.run("build", *expected, remote=farm.address)
    ran = executions(farm)
    assert {spawn.label: ran[spawn.action].result.execution_metadata.worker for spawn in build.spawns} == expected
    assert (bazel.bin / "phone.txt").read_text() == "leased C\n"

    unmatched = bazel.run("build", "//:misspelt", remote=farm.address, check=False)
    assert unmatched.popen.returncode != 0
    assert "0 of 5 bots can start it" in unmatched.output
    assert "gpus=a100" in unmatched.output


def build_mixed_outputs_twice(bazel, farm, *flags):
    bazel.load(MIXED_OUTPUTS)
    for runner in ("remote", "remote cache hit"):
        bazel.clean()
        assert bazel.run("build", "//...", *flags, remote=farm.address).runners == {runner: 3}
        assert (bazel.bin / "summary.txt").read_text() == SUMMARY
        assert (bazel.bin / "large.txt").read_bytes() == MIXED_OUTPUTS["source.txt"].encode() * 2
        assert (bazel.bin / "folder" / "deep" / "er" / "a b").read_text() == "1\n2\n3\n"
        assert os.access(bazel.bin / "folder" / "tool", os.X_OK)


def test_compression_and_an_instance_name(bazel, one_bot):
    build_mixed_outputs_twice(bazel, one_bot, "--remote_cache_compression", "--remote_instance_name=team/main")


@pytest.mark.parametrize("version", [7, 9])
def test_blake3(version, one_bot, tmp_path):
    with Bazel(version, tmp_path / "bazel", ["--digest_function=blake3"]) as bazel:
        build_mixed_outputs_twice(bazel, one_bot)


def test_minimal_downloads(bazel, one_bot):
    bazel.load(MIXED_OUTPUTS)
    build = bazel.run("build", "//:summary", "--remote_download_minimal", remote=one_bot.address)
    assert build.runners == {"remote": 3}
    assert not (bazel.bin / "large.txt").exists()
    assert not (bazel.bin / "summary.txt").exists()

    assert "remote" not in bazel.run("build", "//:summary", remote=one_bot.address).runners
    assert (bazel.bin / "summary.txt").read_text() == SUMMARY
    assert not (bazel.bin / "large.txt").exists()
