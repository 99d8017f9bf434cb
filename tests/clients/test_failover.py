"""A Bazel build goes on, with its default retries, while the replica that schedules is killed."""

import pytest

from tests.access.secured import new_token, wait_for_log
from tests.clients.disturbed_build import DisturbedBuild

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

STEPS = 6
SCHEDULES = "this replica now schedules"


def project(folder):
    """Three chains. Each step notes in `folder` that it ran, and the third steps wait there for a file."""
    rules = []
    for chain in "abc":
        for step in range(STEPS):
            name, inputs = f"{chain}{step}", [f"{chain}{step - 1}.out"] if step else []
            wait = f"until test -e {folder}/go; do sleep 0.05; done;" if step == 2 else ""
            command = f"echo {name} >> {folder}/ran; {wait} (cat /dev/null $(SRCS); echo {name}) > $@"
            rules.append(f'genrule(name="{name}", srcs={inputs}, outs=["{name}.out"], cmd="{command}")')
    return {"BUILD": "\n".join(rules)}


def test_a_build_outlives_the_replica_that_schedules(bazel, farm, postgres, s3, tmp_path):
    store = postgres.new_database()
    flags = ["--store", store, "--blobs", s3.new_bucket(), "--auth"]
    first = farm.start_server(*flags, name="first", env=s3.env)
    wait_for_log(first, SCHEDULES)
    second = farm.start_server(*flags, name="second", env=s3.env)
    # Two steps will be running at the kill, and one queued.
    bot_token = new_token(farm, "lab", "bot", store=store)
    farm.start_bot("one", "--remote", f"{first.address},{second.address}", "--auth-token", bot_token)
    token = new_token(farm, "ann", "client", store=store)

    (ran := tmp_path / "ran").touch()
    bazel.load(project(tmp_path))
    header = f"--remote_header=authorization=Bearer {token.read_text()}"
    build = DisturbedBuild(bazel, "//...", "--jobs=8", header, remote=second.address)
    build.run_until(lambda: ran.read_text().count("2") == 2)
    assert SCHEDULES not in second.log
    first.kill()
    (tmp_path / "go").touch()

    assert set(build.finish().runners) <= {"remote", "remote cache hit"}
    assert SCHEDULES in second.log
    names = {chain: [f"{chain}{step}" for step in range(STEPS)] for chain in "abc"}
    assert {chain: (bazel.bin / f"{chain}{STEPS - 1}.out").read_text().split() for chain in names} == names
    assert sorted(ran.read_text().split()) == [name for chain in names.values() for name in chain]
    jobs = farm.json("--remote", second.address, "--auth-token", token, "job", "list")
    assert {job["user"] for job in jobs} == {"ann"}
