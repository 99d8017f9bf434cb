"""Bazel builds with platforms that were written for other servers, on a server that has no configuration."""

import json
import os
import platform

import pytest

from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

IMAGE = "docker://registry.example/builder@sha256:" + "0" * 64
# For each server: its platform, a shell test that the action's surroundings have to pass, and a note on the job.
STYLES = {
    "BuildBuddy": (
        {
            "OSFamily": "Linux",
            "Arch": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "Pool": "Builders",
            "container-image": IMAGE,
            "container-registry-username": "ci",
            "container-registry-password": "hunter2",
            "dockerNetwork": "off",
            "dockerUser": "nobody",
            "EstimatedComputeUnits": "200",
            "EstimatedMemory": "4GB",
            "EstimatedFreeDiskBytes": "10GB",
            "recycle-runner": "true",
            "termination-grace-period": "5s",
            "workload-isolation-type": "firecracker",
        },
        "test $$(id -un) = nobody",
        "container-registry-password=*** is ignored",
    ),
    "Buildfarm": (
        {"min-cores": "1", "max-cores": "4", "min-mem": "1048576", "linux-sandbox": "true", "block-network": "true"},
        "test $$(readlink /proc/self/ns/net) != '{host_network}'",
        "min-cores=1 is read as resources:cpu=1",
    ),
    "NativeLink": (
        {"OSFamily": "", "container-image": "", "cpu_count": "1", "memory_kb": "1024", "lre-rs": "/nix/store/rust"},
        "test $$(head -c 8000000 /dev/zero | sort | wc -c) -ge 8000000",
        "memory_kb=1024 is read as resources:memory=1MiB, with no cap",
    ),
    "EngFlow": (
        {
            "OSFamily": "Linux",
            "Pool": "default",
            "container-image": IMAGE,
            "cache-silo-key": "2031-05",
            "dockerAddCapabilities": "SYS_PTRACE",
            "dockerNetwork": "standard",
            "dockerReuse": "True",
            "dockerRunAsRoot": "True",
            "InputRootAbsolutePath": "/b/f/w",
        },
        "test $$(id -u) = 0 && test $$PWD = /b/f/w && test $$(readlink /proc/self/ns/net) = '{host_network}'",
        "cache-silo-key=2031-05 is ignored",
    ),
}


@pytest.fixture(scope="module")
def farm(shared_farm):
    program("bwrap")
    shared_farm.start_server()
    shared_farm.start_bot("b", "--sandbox", "bwrap", "-w", "container-image", "*", "-w", "pool", "builders")
    return shared_farm


@pytest.mark.parametrize("style", STYLES)
def test_builds_unchanged(bazel, farm, style):
    properties, check, note = STYLES[style]
    check = check.format(host_network=os.readlink("/proc/self/ns/net"))
    bazel.load(
        {
            "BUILD": f"""
platform(name = "theirs", exec_properties = {json.dumps(properties)})
genrule(name = "checked", outs = ["checked.txt"], cmd = {json.dumps(check + " && echo fine > $@")})
"""
        }
    )
    instance = f"{style}-{bazel.major_version}"
    flags = ["--extra_execution_platforms=//:theirs", f"--remote_instance_name={instance}"]
    assert bazel.run("build", "//:checked", *flags, remote=farm.address).runners == {"remote": 1}
    assert (bazel.bin / "checked.txt").read_text() == "fine\n"
    [job] = farm.json("job", "list", "--instance-name", instance)
    assert job["needs"].keys() == properties.keys() and note in job["notes"]
