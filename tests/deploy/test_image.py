"""podman builds the image from local wheels on a Debian base that is made here, and runs the Compose services."""

import json
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.common.units import parse_duration
from tests.clients import tools
from tests.harness import ROOT, free_port, lacking, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SOURCES = ("cli", "client", "common", "protos", "scheduler", "storage", "worker")


def run(*command, check=True, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    return done


@pytest.fixture
def podman(tmp_path_factory):
    """It has a store of its own, and never pulls."""
    if os.geteuid():
        lacking("making a Debian base with several users takes root")
    programs, home = tools.podman_programs(), tmp_path_factory.mktemp("podman")
    (config := home / ".config/containers").mkdir(parents=True)
    (config / "policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    # podman would ask for higher limits than this process may have.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    ulimits = json.dumps([f"nofile={files}:{files}", "nproc=4096:4096"])
    (config / "containers.conf").write_text(
        f'[containers]\ndefault_ulimits = {ulimits}\n[engine]\npull_policy = "never"\n'
    )
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(home), "PODMAN_IGNORE_CGROUPSV1_WARNING": "1"}
    env["CONTAINERS_CONF"] = str(config / "containers.conf")
    flags = (
        f"--runtime {programs}/runc --cgroup-manager cgroupfs --events-backend none --storage-driver overlay "
        f"--root {home}/root --runroot {home}/run --tmpdir {home}/tmp --network-config-dir {home}/networks"
    )

    def podman(*arguments, **options):
        return run(programs / "podman", *flags.split(), *arguments, env=env, **options)

    yield podman
    podman("rm", "--all", "--force", "--time", "0")
    podman("rmi", "--all", "--force")


def make_base(path):
    source = ["--no-release-info", "--format", "$(REPO_URI)", "Release: bookworm", "Component: main"]
    mirror = run("apt-get", "indextargets", *source).stdout.split()[0]
    flags = ["--variant=apt", "--dpkgopt=force-unsafe-io"]
    run("perl", tools.mmdebstrap(), *flags, "bookworm", path, f"deb {mirror} bookworm main")


def make_wheels(source, wheels):
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", wheels, f"{source}[fast,postgres,s3]")


def test_the_image_is_built_and_runs_a_job_as_the_compose_file_says(podman, farm, tmp_path):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the wheels have to suit Debian 12's Python 3.11")
    compose = run(
        tools.kubernetes("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "config", "--format", "json", env={}
    )
    services = json.loads(compose.stdout)["services"]
    assert {port["host_ip"] for port in services["server"]["ports"]} == {"127.0.0.1"}
    flags = dict(word.split("=") for word in services["bot"]["command"][1:])
    seconds = parse_duration(flags["--stop-timeout"]) + parse_duration(flags["--grace"])
    assert parse_duration(services["bot"]["stop_grace_period"]) > seconds

    with ThreadPoolExecutor() as threads:
        base = threads.submit(make_base, tmp_path / "base.tar")
        make_wheels(tmp_path / "source", tmp_path / "wheels")
        base.result()
    podman("import", tmp_path / "base.tar", "localhost/base")
    build = ["--pull=never", "--layers=false", "--network=host", "--build-arg=BASE=localhost/base"]
    build += ["--build-arg=PIP_NO_INDEX=1", "--file", ROOT / "deploy/Containerfile", "--tag", services["bot"]["image"]]
    podman("build", *build, tmp_path / "wheels")

    address, http = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    places = {"0.0.0.0:50051": address, "server:50051": address, "0.0.0.0:8980": http, "127.0.0.1:8980": http}

    def on_loopback(words):
        for theirs, ours in places.items():
            words = [word.replace(theirs, ours) for word in words]
        return words

    def start(name):
        service = services[name]
        # The chart's pods have these restrictions too.
        options = ["--read-only", "--security-opt=no-new-privileges", "--volume", f"{name}:/var/lib/matchyard"]
        options += [f"--cap-drop={capability}" for capability in service["cap_drop"]]
        options += [f"--security-opt={option}" for option in service.get("security_opt", ())]
        command = on_loopback(service["command"])
        podman(
            "run", "--pull=never", "--detach", "--network=host", "--name", name, *options, service["image"], *command
        )

    def has_logged(name, text):
        log = podman("logs", name).stderr
        assert "Error" not in log, log
        return text in log

    start("server")
    start("bot")
    wait_until(lambda: has_logged("server", "over h2corn") and has_logged("bot", "registered"), "the bot to register")
    podman("exec", "server", *on_loopback(services["server"]["healthcheck"]["test"][1:]))
    script = "import os, obstore, psycopg; print(os.getuid())"
    assert podman("exec", "server", "/opt/matchyard/bin/python", "-c", script).stdout == "10001\n"
    job = ["execute", "command", "--", "sh", "-c", "id -u; command -v tini"]
    assert farm.cli("--remote", address, *job).stdout == "1000\n/usr/bin/tini\n"
    podman("kill", "--signal=HUP", "server")
    wait_until(lambda: has_logged("server", "reloaded"), "the reload")
    for name in ("bot", "server"):
        podman("stop", name)
        assert podman("inspect", "--format={{.State.ExitCode}}", name).stdout == "0\n"
