"""The base of the executors that run a command in a bubblewrap sandbox.

This file sets up the isolation, account and environment. `bwrap_executor.py` and `rootfs.py` each add a file system.
"""

import contextlib
import errno
import os
import shlex
import shutil
import sys
from abc import abstractmethod
from pathlib import Path

from ...common.errors import BadRequest, MatchyardError, SetupError
from ..system import files
from ..system.hooks import HookFailed, last_line, run_hook
from ..system.tree_paths import SymlinkEscape, TreeView
from . import adb_port
from .accounts import Account, Accounts
from .adb_relay import AdbRelay, server_port
from .executor import Run
from .launcher import EXITED, OPTIONS_FD, STATUS_FD, UNSTARTED, Report
from .launcher_pool import LauncherPool
from .launching_executor import LaunchingExecutor, Spawn, cannot_start, environment, is_program, path_candidates

APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# These are in /dev because that is the only folder that the bot controls in every kind of sandbox.
_ADB_SOCKET, _SCRIPT = b"/dev/matchyard/adb", b"/dev/matchyard/command"
# bubblewrap refuses more than 9,000 arguments, its own included.
_ARGUMENTS_MAX = 8000
_ISOLATION = b"--unshare-user --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try --die-with-parent".split()


class Bubblewrap:
    """A `bwrap` program that is known to work here. If there is none, the constructor raises SetupError."""

    def __init__(self, adb: AdbRelay) -> None:
        if sys.platform != "linux":
            raise SetupError("bubblewrap needs Linux")
        if not (path := shutil.which("bwrap")):
            raise SetupError("bubblewrap (bwrap) is not installed")
        trial = [path, *map(os.fsdecode, _ISOLATION), "--unshare-net", "--ro-bind", "/", "/", "--proc", "/proc"]
        try:
            usage = run_hook([*trial, "--dev", "/dev", path, "--help"], 30)
        except HookFailed as error:
            raise SetupError(f"bubblewrap does not work here (it {error}){_apparmor_advice(path)}") from None
        self.path = os.fsencode(os.path.abspath(path))
        self.keeps_argv0 = "--argv0" in usage
        self.adb = adb


def _apparmor_advice(program: str) -> str:
    with contextlib.suppress(OSError):
        if APPARMOR_RESTRICTION.read_text().strip() == "1":
            profile = f"abi <abi/4.0>, profile bwrap {os.path.realpath(program)} flags=(unconfined) {{ userns, }}"
            return (
                ". AppArmor denies it user namespaces, as on Ubuntu 24.04. To allow them, run"
                f" `echo '{profile}' | sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap`"
            )
    return ""


class BubblewrapExecutor(LaunchingExecutor):
    caps_memory = True

    def __init__(self, launchers: LauncherPool, bubblewrap: Bubblewrap) -> None:
        super().__init__(launchers)
        self._bubblewrap = bubblewrap

    @abstractmethod
    def _accounts(self, run: Run) -> Accounts:
        """Returns the users and groups that exist inside the sandbox."""

    @abstractmethod
    def _mounts(self, run: Run, accounts: Accounts, account: Account) -> list[bytes]:
        """Returns the bubblewrap options that build the sandbox's file system."""

    @abstractmethod
    def _has_program(self, run: Run, path: bytes) -> bool:
        """Says whether the command will find a program at this absolute path."""

    def prepare(self, run: Run) -> Spawn:
        env = environment(run, b"/tmp")
        options = [*_ISOLATION, b"--new-session", b"--cap-drop", b"ALL", b"--hostname", b"localhost"]
        options += [b"--json-status-fd", b"%d" % STATUS_FD, b"--chdir", run.view.inside(run.cwd)]
        options += [] if run.settings.network else [b"--unshare-net"]
        accounts = self._accounts(run)
        account = accounts.choose(run.settings.user, run.settings.uid, run.settings.gid)
        options += [b"--uid", b"%d" % account.uid, b"--gid", b"%d" % account.gid]
        options += self._mounts(run, accounts, account)
        for node in map(os.fsencode, run.devices.nodes):
            options += [b"--dev-bind-try", node, node]
        if run.devices.needs_adb:
            options += [b"--bind", self._bubblewrap.adb.socket_path(), _ADB_SOCKET]
            env[b"ADB_SERVER_SOCKET"] = b"localfilesystem:" + _ADB_SOCKET
        # The variables must not go into bubblewrap's own environment, where an LD_PRELOAD would act outside the
        # sandbox.
        for name, value in env.items():
            options += [b"--setenv", name, value]
        arguments = run.arguments
        if self._only_in_working_directory(run):
            options += [b"--argv0", arguments[0]] if self._bubblewrap.keeps_argv0 else []
            arguments = [b"./" + arguments[0], *arguments[1:]]
        if len(options) > _ARGUMENTS_MAX:
            raise BadRequest(f"the command has {len(env):,} environment variables, more than bubblewrap can pass on")
        if len(options) + len(arguments) > _ARGUMENTS_MAX:
            script = "exec " + shlex.join(map(os.fsdecode, arguments))
            files.write_file(run.scratch + b"/command", os.fsencode(script))
            options += [b"--ro-bind", run.scratch + b"/command", _SCRIPT]
            arguments = [b"/bin/sh", _SCRIPT]
        # The options go through a pipe because they may hold secrets, and any user can read a command line.
        arguments = [b"bwrap", b"--args", b"%d" % OPTIONS_FD, b"--", *arguments]
        spawn = Spawn(self._bubblewrap.path, arguments, {}, b"/", b"\0".join(options) + b"\0")
        return self._with_adb_port(spawn) if run.devices.needs_adb and not run.settings.network else spawn

    def _with_adb_port(self, spawn: Spawn) -> Spawn:
        folder, name = os.path.split(self._bubblewrap.adb.listeners_path())
        script = [os.fsencode(word) for word in (sys.executable, "-I", "-S", adb_port.__file__)]
        arguments = [*script, name, server_port().encode(), spawn.program, *spawn.arguments]
        env = {key: os.environb[key] for key in (b"LD_LIBRARY_PATH",) if key in os.environb}
        return spawn._replace(program=script[0], arguments=arguments, env=env, cwd=folder)

    def _only_in_working_directory(self, run: Run) -> bool:
        name, cwd = run.arguments[0], run.view.inside(run.cwd)
        if b"/" in name or not is_program(run.cwd + b"/" + name):
            return False
        return not any(
            self._has_program(run, os.path.normpath(os.path.join(cwd, path))) for path in path_candidates(run)
        )

    def conclude(self, run: Run, report: Report) -> None:
        if report.cause == UNSTARTED:
            if report.number == errno.E2BIG:
                raise cannot_start(run, report.number)
            raise MatchyardError(f"cannot start bubblewrap: {os.strerror(report.number)}")
        if report.cause != EXITED or report.number != 1:
            return
        # bubblewrap also exits with 1 when it fails itself, but its status has an exit code only if the command ran.
        if b'"exit-code"' in report.bubblewrap_status:
            return
        with open(run.stderr, "rb") as stderr:
            complaint = last_line(stderr)
            stderr.seek(0)
            # Only this text tells a program that cannot be run from a sandbox that cannot be set up.
            if stderr.read(13) == b"bwrap: execvp":
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - 100, 0))
                reason = stderr.read().decode(errors="replace").rpartition(": ")[2].strip()
                numbers = (number for number in errno.errorcode if os.strerror(number) == reason)
                raise cannot_start(run, next(numbers, errno.ENOENT))
        raise MatchyardError(f"the sandbox could not be set up: {complaint}")


def has_program_in(view: TreeView, path: bytes) -> bool:
    with contextlib.suppress(SymlinkEscape, OSError):
        return is_program(view.resolve(tuple(path[len(view.seen_as) :].split(b"/"))))
    return False
