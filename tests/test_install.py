"""Matchyard as a user gets it: installed from a wheel or a git URL, and run far from the checkout."""

import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
import zipfile

import pytest

from tests.harness import ROOT, Server, clean_environment, free_port, lacking, program, wait_until

pytestmark = [pytest.mark.xdist_group("install"), pytest.mark.timeout(600), pytest.mark.slow]

SOURCE_FOLDERS = ("cli", "client", "common", "protos", "scheduler", "storage", "worker")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, uncommitted changes included, as the one commit of a new repository."""
    git, copy = program("git"), tmp_path_factory.mktemp("repository")
    if not (ROOT / ".git").exists():
        lacking("this is not a git checkout")
    for name in run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run(git, "init", cwd=copy)
    run(git, "add", ".", cwd=copy)
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run(git, *settings, "commit", "--message", "Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_every_source_file_under_one_name(repository, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = run("git", "ls-files", *SOURCE_FOLDERS, cwd=repository).splitlines()
    assert packed == {f"matchyard/{name}" for name in sources}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_a_command_and_serves_the_dashboard(source, repository, wheel, farm, tmp_path):
    venv, work = tmp_path / "venv", tmp_path / "work"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(*PIP, "--python", venv / "bin/python", "install", "--no-compile", requirement, cwd=tmp_path)
    matchyard = venv / "bin/matchyard"
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert version in run(matchyard, "--version", cwd=tmp_path)
    script = "import matchyard.client; print(matchyard.client.__version__)"
    assert run(venv / "bin/python", "-c", script, cwd=tmp_path) == f"{version}\n"

    (work / "in").mkdir(parents=True)
    (work / "in" / "words").write_text("pear\napple\n")
    up = Server([], tmp_path / "up.log", farm.env)
    up.address, http = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    with up.log_path.open("wb") as log:
        command = [matchyard, "up", "--listen", up.address, "--http", http, "--transport", "auto"]
        up.popen = subprocess.Popen(command, cwd=work, env=farm.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    farm.processes.append(up)
    wait_until(up.is_serving, "matchyard up")
    assert "over grpcio" in up.log
    refused = subprocess.run(
        [matchyard, "server", "--transport", "h2corn"], env=farm.env, capture_output=True, text=True
    )
    assert refused.returncode == 1 and ".[fast]" in refused.stderr

    options = ["--remote", up.address, "--output", "sorted", "--output-directory", "out"]
    script = "sort words > sorted; echo done"
    assert run(matchyard, "execute", "command", *options, "in", "--", "sh", "-c", script, cwd=work) == "done\n"
    assert (work / "out" / "sorted").read_text() == "apple\npear\n"

    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = browser.open(f"http://{http}/", timeout=60).read().decode()
    [stylesheet] = re.findall(r'href="(/static/style\.css[^"]*)"', page)
    served = browser.open(f"http://{http}{stylesheet}", timeout=60)
    assert served.headers.get_content_type() == "text/css"
    assert served.read() == (repository / "scheduler/web/static/style.css").read_bytes()
    assert up.stop() == 0
