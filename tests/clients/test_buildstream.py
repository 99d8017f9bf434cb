"""Unmodified BuildStream builds an element with its input root as `/`."""

import os
import shutil
import subprocess

import pytest

from tests.clients import tools
from tests.clients.results import bots_used
from tests.harness import lacking, program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

USER_CONFIGURATION = """
remote-execution:
  execution-service:
    url: http://{address}
  storage-service:
    url: http://{address}
  action-cache-service:
    url: http://{address}
"""
PROJECT = {
    "project.conf": "name: example\nmin-version: 2.0\n",
    "base.bst": "kind: import\nsources:\n- kind: local\n  path: base\n",
    "source/words.txt": "pear\napple\nfig\n",
    "sorted.bst": """
kind: manual
build-depends: [base.bst]
sources:
- kind: local
  path: source
sandbox:
  build-uid: 1234
  build-gid: 567
config:
  build-commands:
  - sort words.txt > sorted.txt
  install-commands:
  - mkdir -p %{install-root}/share/empty
  - cp sorted.txt %{install-root}/share
  - ln -s share/sorted.txt %{install-root}/link
  - echo "$(id -u):$(id -g)" > %{install-root}/user
  - ls / > %{install-root}/root
  - cp /bin/busybox %{install-root}/tool
""",
}


def write_project(project):
    busybox = program("busybox")
    if subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        lacking("busybox is not statically linked: install busybox-static")
    for path, text in PROJECT.items():
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        (project / path).write_text(text)
    (project / "base/bin").mkdir(parents=True)
    shutil.copy(busybox, project / "base/bin/busybox")
    for applet in ("cp", "id", "ln", "ls", "mkdir", "sh", "sort"):
        (project / "base/bin" / applet).symlink_to("busybox")


def test_buildstream_builds_in_its_own_root(farm, tmp_path):
    bst, project, built = tools.bst(), tmp_path / "project", tmp_path / "built"
    program("bwrap")
    write_project(project)
    farm.start_server()
    farm.start_bot("chroot", "--sandbox", "rootfs")
    (tmp_path / "user.conf").write_text(USER_CONFIGURATION.format(address=farm.address))

    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "LANG": "C.UTF-8"}
    command = [bst, "--config", tmp_path / "user.conf", "--no-interactive", "--directory", project]
    for arguments in (["build", "sorted.bst"], ["artifact", "checkout", "sorted.bst", "--directory", built]):
        subprocess.run([*command, *arguments], env=env, check=True, timeout=280)

    assert bots_used(farm) == {"chroot"}
    assert (built / "link").readlink().as_posix() == "share/sorted.txt"
    assert (built / "link").read_text() == "apple\nfig\npear\n"
    assert (built / "share/empty").is_dir()
    assert os.access(built / "tool", os.X_OK)
    assert (built / "user").read_text() == "1234:567\n"
    root = set((built / "root").read_text().split())
    assert "buildstream" in root
    assert not root & {"usr", "home", "var"}
