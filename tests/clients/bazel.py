"""Runs real Bazel without the internet, for tests and benchmarks.

with Bazel(9, folder) as bazel:
    bazel.load(EXAMPLE)
    build = bazel.run("build", "//:factor", remote=farm.address)
    assert build.runners == {"remote": 4}
"""

import contextlib
import json
import platform
import re
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.clients import tools
from tests.harness import ROOT

EXAMPLE = ROOT / "examples" / "bazel"
COMMAND_SECONDS_MAX = 500
_CPU = {"x86_64": "k8"}.get(platform.machine(), platform.machine())

# What Bazel 9's own module depends on, and would download.
_BUILT_IN_DEPENDENCIES = [
    "apple_support",
    "buildozer",
    "platforms",
    "protobuf",
    "rules_cc",
    "rules_java",
    "rules_license",
    "rules_python",
    "rules_shell",
    "zlib",
]
# The little of them that its test wrapper loads.
_STAND_IN_FILES = {
    "platforms/host/constraints.bzl": "HOST_CONSTRAINTS = []",
    "rules_shell/shell/BUILD": "",
    "rules_shell/shell/sh_binary.bzl": "def sh_binary(name, srcs, **_): native.filegroup(name = name, srcs = srcs)",
}


class Spawn(NamedTuple):
    """One command that Bazel ran. `runner` is "remote", "remote cache hit", "linux-sandbox" and so on."""

    label: str
    mnemonic: str
    runner: str
    action: str  # HASH/SIZE


class Build:
    """One Bazel command, which may still be running."""

    def __init__(self, popen, log_path, spawns_path):
        self.popen, self._log_path, self._spawns_path = popen, log_path, spawns_path

    @property
    def running(self):
        return self.popen.poll() is None

    @property
    def output(self):
        return self._log_path.read_text(errors="replace")

    def wait(self, check=True):
        try:
            self.popen.wait(COMMAND_SECONDS_MAX)
        finally:
            self.popen.kill()
        assert not check or self.popen.returncode == 0, f"Bazel exited with {self.popen.returncode}:\n{self.output}"
        return self

    @property
    def spawns(self):
        # The log is indented JSON objects, one straight after the other.
        records = json.loads("[" + re.sub(r"(?m)^}\s*{", "},{", self._spawns_path.read_text()) + "]")
        return [
            Spawn(
                record["targetLabel"].lstrip("@"),
                record["mnemonic"],
                record["runner"],
                "{hash}/{sizeBytes}".format_map(record["digest"]) if "digest" in record else "",
            )
            for record in records
        ]

    @property
    def runners(self):
        return Counter(spawn.runner for spawn in self.spawns)


class Bazel:
    """One workspace and its Bazel server, which stays warm until `close`. Everything lives in `folder`."""

    def __init__(self, major_version, folder, startup_flags=(), short_lived=True):
        self.major_version, self.folder = major_version, Path(folder)
        self.workspace = self.folder / "workspace"
        self.workspace.mkdir(parents=True)
        self._commands_run, self._client = 0, None
        program = tools.bazel(major_version)
        self.env = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(self.folder),
            "USER": "builder",
            "JAVA_HOME": str(program.parent.parent / "lib" / "jvm"),
            "LD_LIBRARY_PATH": str(program.parent.parent / "lib"),
        }
        self._startup = [
            program,
            "--nosystem_rc",
            f"--output_user_root={self.folder / 'root'}",
            f"--output_base={self.folder / 'output'}",
            "--max_idle_secs=900",
            "--local_startup_timeout_secs=300",
            "--connect_timeout_secs=120",
            # Short builds spend more on the optimising compiler than it gives back.
            *(["--host_jvm_args=-XX:TieredStopAtLevel=1"] if short_lived else []),
            *startup_flags,
        ]
        self._offline_flags = None

    @property
    def bin(self):
        """Where outputs land. Bazel makes the `bazel-bin` link to it only when a build ends."""
        name = "__main__" if self.major_version == 7 else "_main"
        return self.folder / "output" / "execroot" / name / "bazel-out" / f"{_CPU}-fastbuild" / "bin"

    def load(self, project):
        """Makes the workspace a copy of a folder, or of a {path: text} mapping, with nothing built."""
        if self._client and self._client.poll() in (None, -signal.SIGKILL):
            self.kill()  # The last test's command never ended, and every later one would wait for it.
        for entry in self.workspace.iterdir():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        if isinstance(project, Path):
            shutil.copytree(project, self.workspace, dirs_exist_ok=True, ignore=shutil.ignore_patterns("bazel-*"))
        else:
            for path, text in project.items():
                _write(self.workspace / path, text)
        (self.workspace / ("WORKSPACE" if self.major_version == 7 else "MODULE.bazel")).touch()
        _write(self.workspace / "offline" / "BUILD", 'platform(name = "host", visibility = ["//visibility:public"])')
        self.clean()

    def clean(self):
        self.start("clean").wait()

    def start(self, command, *arguments, remote=None):
        """`remote` is HOST:PORT, or a URL such as grpcs://HOST:PORT. The workspace's .bazelrc applies too."""
        self._commands_run += 1
        log_path = self.folder / f"command-{self._commands_run}.log"
        spawns_path = log_path.with_suffix(".json")
        flags = ["--color=no", "--curses=no", *self._offline()]
        if remote:
            flags += [f"--remote_executor={remote if '://' in remote else 'grpc://' + remote}"]
            flags += [f"--execution_log_json_file={spawns_path}", "--verbose_failures"]
        return Build(self._launch([command, *flags, *arguments], log_path), log_path, spawns_path)

    def run(self, command, *arguments, remote=None, check=True):
        return self.start(command, *arguments, remote=remote).wait(check)

    def _launch(self, arguments, log_path):
        with log_path.open("wb") as log:
            self._client = subprocess.Popen(
                [*self._startup, *arguments],
                cwd=self.workspace,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self._client

    def _offline(self):
        if self._offline_flags is None:
            flags = ["--noenable_bzlmod"] if self.major_version == 7 else self._stand_in_modules()
            self._offline_flags = [*flags, "--repository_disable_download"]
        return self._offline_flags

    def _stand_in_modules(self):
        """Empty modules in place of downloaded ones, but for `platforms`, which Bazel carries with it."""
        modules, log_path = self.folder / "modules", self.folder / "unpack.log"
        Build(self._launch(["version"], log_path), log_path, None).wait()
        shutil.copytree(next(self.folder.glob("root/install/*/platforms")), modules / "platforms")
        for name in _BUILT_IN_DEPENDENCIES:
            _write(modules / name / "MODULE.bazel", f'module(name = "{name}")')
        for path, text in _STAND_IN_FILES.items():
            _write(modules / path, text)
        return [
            *(f"--override_module={name}={modules / name}" for name in _BUILT_IN_DEPENDENCIES),
            f"--registry={modules.as_uri()}",
            "--host_platform=//offline:host",
            "--platforms=//offline:host",
        ]

    def renew(self):
        """Call this before a build that has to retry its calls. The next command starts a new Bazel server.

        A request for capabilities can outlive its command. If it then fails, Bazel 7 waits for ever to print the error,
        and may do so on the one thread that runs the retries of all later commands.
        """
        self.kill()

    def threads(self):
        """The stack of each thread of the Bazel server, as text."""
        command = [Path(self.env["JAVA_HOME"]) / "bin" / "jstack", str(self._server_pid())]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, check=True, timeout=60)
        return done.stdout.split("\n\n")

    def _server_pid(self):
        return int((self.folder / "output" / "server" / "server.pid.txt").read_text())

    def kill(self):
        """Ends the latest command and the server. The next command starts a new server."""
        if self._client:
            self._client.kill()
            self._client.wait()
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            server = psutil.Process(self._server_pid())
            if f"--output_base={self.folder / 'output'}" in server.cmdline():
                server.kill()

    def close(self):
        self.kill()
        # The unpacked Bazel is some hundreds of megabytes, and pytest keeps its last runs' folders.
        shutil.rmtree(self.folder / "root", ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
