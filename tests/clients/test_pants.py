"""Unmodified Pants runs a shell command on the bot that its environment asks for."""

import subprocess

import pytest

from tests.clients import tools
from tests.clients.results import bots_used, executions
from tests.harness import program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

PANTS_TOML = """
[GLOBAL]
pants_version = "2.17.1"
backend_packages = ["pants.backend.shell"]
pantsd = false
watch_filesystem = false
local_cache = false
remote_execution = true
remote_cache_read = true
remote_cache_write = true
remote_store_address = "grpc://{address}"
remote_execution_address = "grpc://{address}"

[anonymous-telemetry]
enabled = false

[environments-preview.names]
yard = "//:yard"
"""
# The command sets its own PATH: the one that this Pants sends has a `{chroot}` that it fills in only locally.
BUILD = """
remote_environment(
    name="yard",
    platform="linux_x86_64",
    extra_platform_properties=["pool=pants"],
    shell_setup_executable_search_paths=["/usr/bin", "/bin"],
)
file(name="words", source="words.txt")
shell_command(
    name="sorted",
    command="PATH=/usr/bin:/bin; sort words.txt >sorted.txt; mkdir -p stats/lines; wc -l <words.txt >stats/lines/n",
    execution_dependencies=[":words"],
    output_files=["sorted.txt"],
    output_directories=["stats"],
    environment="yard",
)
"""


def test_pants_builds_remotely_and_then_hits_the_cache(farm, tmp_path):
    pants = tools.pants()
    program("bwrap")
    farm.start_server()
    farm.start_bot("other")
    farm.start_bot("for-pants", "--sandbox", "bwrap", "-w", "pool", "pants")

    def export(name):
        """From a new checkout by a new user, so that only the server can have a result."""
        project = tmp_path / name / "project"
        project.mkdir(parents=True)
        (project / "pants.toml").write_text(PANTS_TOML.format(address=farm.address))
        (project / "BUILD").write_text(BUILD)
        (project / "words.txt").write_text("pear\napple\nfig\n")
        env = {"PATH": "/usr/bin:/bin", "HOME": str(project.parent), "LANG": "C.UTF-8", "NO_SCIE_WARNING": "1"}
        subprocess.run([pants, "export-codegen", "//:sorted"], cwd=project, env=env, check=True, timeout=280)
        assert (project / "dist/codegen/sorted.txt").read_text() == "apple\nfig\npear\n"
        assert (project / "dist/codegen/stats/lines/n").read_text() == "3\n"
        return {
            action: response.result.execution_metadata.worker_start_timestamp
            for action, response in executions(farm).items()
            if "sorted.txt" in [file.path for file in response.result.output_files]
        }

    first = export("first")
    assert len(first) == 1
    assert bots_used(farm) == {"for-pants"}
    assert export("second") == first
