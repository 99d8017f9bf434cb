"""The released Matchyard, taken from this repository's history."""

import io
import subprocess
import sys
import tarfile

from tests.harness import ROOT, lacking, program

RELEASE = "ba4cfd7"
PACKAGES = ["cli", "client", "common", "protos", "scheduler", "storage", "worker"]


def unpack(folder):
    """Returns the environment in which `matchyard` is the release."""
    archive = subprocess.run(
        [program("git"), "archive", "--prefix=matchyard/", RELEASE, *PACKAGES], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        lacking(f"this checkout lacks the released commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    # As a regular package it hides the installed one altogether.
    (folder / "matchyard" / "__init__.py").touch()
    env = {"PYTHONPATH": str(folder)}
    where = [sys.executable, "-P", "-c", "import matchyard.worker; print(matchyard.worker.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(folder))
    return env
