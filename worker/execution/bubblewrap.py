"""Sandboxes made with bubblewrap: on the host's tools, on an unpacked image, or on the input root alone."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...common.errors import BadRequest, MatchyardError, SetupError
from ...common.needs.run_settings import ROOT_PATH, RunSettings
from ..system import work_folder as disk
from ..system.processes import HookFailed, last_line, run_hook
from ..system.tree_paths import Escape, View
from .accounts import Account, Accounts
from .adb_relay import AdbRelay
from .executor import Launch, Sandbox, Spawn, candidates, cannot_start, environment, is_program, refusal
from .launcher import EXITED, UNSTARTED, Ending
from .mounts import KERNEL_FOLDERS, Mounts, NoRoom, is_within

# One path for every action on every bot, so that paths in outputs are reproducible.
MOUNT_POINT = b"/matchyard"
HOST_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "etc", "opt", "nix/store", "gnu/store", "snap")
_NOT_FROM_IMAGES = {b"dev", b"proc", b"sys", b"tmp", MOUNT_POINT[1:]}
_NAME_SERVICE_FILES = (b"/etc/resolv.conf", b"/etc/hosts")
# What runtimes and allocators read to size themselves.
_SYS_FOLDERS = (
    b"/sys/devices/system/cpu",
    b"/sys/devices/system/node",
    b"/sys/kernel/mm/hugepages",
    b"/sys/kernel/mm/transparent_hugepage",
)
APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# /dev is the one folder that is ours in every kind of sandbox.
_ADB_SOCKET, _SCRIPT = b"/dev/matchyard/adb", b"/dev/matchyard/command"
# bubblewrap refuses more than 9,000, its own included.
_ARGUMENTS_MAX = 8000
_OPTIONS_FD, _STATUS_FD = 3, 4
_ISOLATION = b"--unshare-user --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try --die-with-parent".split()


class Tool:
    """A `bwrap` that is known to work here. Raises SetupError with the reason if there is none."""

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


class _Bubblewrap(Sandbox):
    caps_memory = True

    def __init__(self, tool: Tool) -> None:
        self._tool = tool

    def _accounts(self, launch: Launch) -> Accounts:
        raise NotImplementedError

    def _mounts(self, launch: Launch, accounts: Accounts, account: Account) -> list[bytes]:
        raise NotImplementedError

    def _has(self, launch: Launch, path: bytes) -> bool:
        """Whether the action will find something at an absolute path."""
        raise NotImplementedError

    def prepare(self, launch: Launch) -> Spawn:
        env = environment(launch, b"/tmp")
        options = [*_ISOLATION, b"--new-session", b"--cap-drop", b"ALL", b"--hostname", b"localhost"]
        options += [b"--json-status-fd", b"%d" % _STATUS_FD, b"--chdir", launch.view.inside(launch.cwd)]
        options += [] if launch.settings.network else [b"--unshare-net"]
        accounts = self._accounts(launch)
        account = accounts.choose(launch.settings.user, launch.settings.uid, launch.settings.gid)
        options += [b"--uid", b"%d" % account.uid, b"--gid", b"%d" % account.gid]
        options += self._mounts(launch, accounts, account)
        for node in map(os.fsencode, launch.device_nodes):
            options += [b"--dev-bind-try", node, node]
        if launch.needs_adb:
            options += [b"--bind", self._tool.adb.socket_path(), _ADB_SOCKET]
            env[b"ADB_SERVER_SOCKET"] = b"localfilesystem:" + _ADB_SOCKET
        # Never bubblewrap's own environment: there an LD_PRELOAD would act outside the sandbox.
        for name, value in env.items():
            options += [b"--setenv", name, value]
        arguments = launch.arguments
        if self._only_in_working_directory(launch):
            options += [b"--argv0", arguments[0]] if self._tool.keeps_argv0 else []
            arguments = [b"./" + arguments[0], *arguments[1:]]
        if len(options) > _ARGUMENTS_MAX:
            raise BadRequest(f"the command has {len(env):,} environment variables, more than bubblewrap can pass on")
        if len(options) + len(arguments) > _ARGUMENTS_MAX:
            script = "exec " + shlex.join(map(os.fsdecode, arguments))
            disk.write_file(launch.scratch + b"/command", os.fsencode(script))
            options += [b"--ro-bind", launch.scratch + b"/command", _SCRIPT]
            arguments = [b"/bin/sh", _SCRIPT]
        # In a file, because any user can read a command line, and these may hold secrets.
        disk.write_file(launch.scratch + b"/options", b"\0".join(options) + b"\0")
        files = [
            (_OPTIONS_FD, launch.scratch + b"/options", os.O_RDONLY),
            (_STATUS_FD, launch.scratch + b"/status", os.O_WRONLY | os.O_CREAT),
        ]
        arguments = [b"bwrap", b"--args", b"%d" % _OPTIONS_FD, b"--", *arguments]
        return Spawn(self._tool.path, arguments, {}, b"/", files, in_bubblewrap=True)

    def _only_in_working_directory(self, launch: Launch) -> bool:
        name, cwd = launch.arguments[0], launch.view.inside(launch.cwd)
        if b"/" in name or not is_program(launch.cwd + b"/" + name):
            return False
        return not any(self._has(launch, os.path.normpath(os.path.join(cwd, path))) for path in candidates(launch))

    def conclude(self, launch: Launch, ending: Ending) -> None:
        if ending.cause == UNSTARTED:
            if ending.number == errno.E2BIG:
                raise cannot_start(launch, ending.number)
            raise MatchyardError(f"cannot start bubblewrap: {os.strerror(ending.number)}")
        if ending.cause != EXITED or ending.number != 1:
            return
        # It exits with 1 for failures of its own too, but reports an exit code only for a command that ran.
        with open(launch.scratch + b"/status", "rb") as status, open(launch.scratch + b"/stderr", "rb") as stderr:
            if b'"exit-code"' in status.read():
                return
            complaint = last_line(stderr)
            stderr.seek(0)
            if stderr.read(13) == b"bwrap: execvp":
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - 100, 0))
                reason = stderr.read().decode(errors="replace").rpartition(": ")[2].strip()
                numbers = (number for number in errno.errorcode if os.strerror(number) == reason)
                raise cannot_start(launch, next(numbers, errno.ENOENT))
        raise MatchyardError(f"the sandbox could not be set up: {complaint}")


def _in_tree(view: View, path: bytes) -> bool:
    with contextlib.suppress(Escape, OSError):
        return is_program(view.resolve(tuple(path[len(view.seen_as) :].split(b"/"))))
    return False


class Rootfs(_Bubblewrap):
    """The input root is `/`."""

    name = "rootfs"

    def admit(self, settings: RunSettings) -> None:
        if settings.root_path not in ("", "/"):
            raise refusal(settings, ROOT_PATH, "this bot's sandbox always has the input root at /: use --sandbox bwrap")

    def view(self, root: bytes, root_path: bytes) -> View:
        return View(root, b"")

    def _accounts(self, launch: Launch) -> Accounts:
        return Accounts(launch.view.root)

    def _has(self, launch: Launch, path: bytes) -> bool:
        return _in_tree(launch.view, path)

    def _mounts(self, launch: Launch, accounts: Accounts, account: Account) -> list[bytes]:
        root = launch.view.root
        mounts = [b"--bind", root, b"/", b"--proc", b"/proc", b"--dev", b"/dev"]
        if not os.path.lexists(root + b"/tmp"):
            mounts += [b"--bind", launch.scratch + b"/tmp", b"/tmp"]
        made = []
        for name in (b"/proc", b"/dev", b"/tmp"):
            if not os.path.lexists(root + name):
                made.append(name)
            elif name != b"/tmp" and (os.path.islink(root + name) or not os.path.isdir(root + name)):
                raise BadRequest(f"the input root's {name.decode()} has to be a directory, or absent")
        disk.write_file(launch.scratch + b"/mount-points", b" ".join(made))
        return mounts

    def conclude(self, launch: Launch, ending: Ending) -> None:
        # The mount points that bubblewrap made are no output of the command's.
        with open(launch.scratch + b"/mount-points", "rb") as made:
            for name in made.read().split():
                with contextlib.suppress(OSError):
                    os.rmdir(launch.view.root + name)
        super().conclude(launch, ending)


class Hosted(_Bubblewrap):
    """Read-only tools, the host's or an image's, with the input root at MOUNT_POINT unless the action says."""

    name = "bwrap"

    def __init__(self, tool: Tool, image: Path | None, extra: Sequence[Path], private: Sequence[Path]) -> None:
        super().__init__(tool)
        self._base = os.fsencode(os.path.realpath(image)) if image else b""
        names = set(os.listdir(self._base)) - _NOT_FROM_IMAGES if image else set(map(os.fsencode, HOST_FOLDERS))
        self._links: dict[bytes, bytes] = {}
        # From where the action sees a folder to where it really is.
        self._shown: dict[bytes, bytes] = {}
        for name in sorted(names):
            if os.path.islink(source := self._base + b"/" + name):
                self._links[b"/" + name] = os.readlink(source)
            elif os.path.exists(source):
                self._shown[b"/" + name] = os.path.realpath(source)
        self._has_var_tmp = b"var" not in names and all(path.absolute().parts[1:2] != ("var",) for path in extra)
        self._shown |= {os.fsencode(os.path.abspath(path)): os.fsencode(os.path.realpath(path)) for path in extra}
        if taken := self._shown.keys() & {b"/", b"/dev", b"/proc", b"/tmp", MOUNT_POINT}:
            raise SetupError(f"a sandbox has its own {min(taken).decode()}: give --sandbox-mount a folder within it")
        self._private = [os.fsencode(os.path.abspath(path)) for path in private]
        self._closed = [] if image or os.geteuid() else list(_closed_to_others(b"/etc", 2))

    def admit(self, settings: RunSettings) -> None:
        path = settings.root_path.encode()
        if path in (b"/", b"/tmp") or any(is_within(path, folder) for folder in KERNEL_FOLDERS):
            raise refusal(settings, ROOT_PATH, "a sandbox has its own: name another folder")

    def view(self, root: bytes, root_path: bytes) -> View:
        return View(root, root_path or MOUNT_POINT)

    def _accounts(self, launch: Launch) -> Accounts:
        return Accounts(self._base)

    def _has(self, launch: Launch, path: bytes) -> bool:
        if is_within(path, launch.view.seen_as):
            return _in_tree(launch.view, path)
        return _in_tree(View(self._base, b""), path) if self._base else is_program(path)

    def _mounts(self, launch: Launch, accounts: Accounts, account: Account) -> list[bytes]:
        root_path, tmp = launch.view.seen_as, launch.scratch + b"/tmp"
        read_only = Mounts(self._shown, self._links)
        for path, source in self._files_for_etc(launch, accounts, account).items():
            # An image whose /etc is a symlink keeps its own files.
            with contextlib.suppress(NoRoom):
                read_only.show_file(source, path)
        try:
            read_only.make_room(root_path)
        except NoRoom as error:
            raise refusal(launch.settings, ROOT_PATH, f"{error}: name another folder") from None
        mounts = [b"--proc", b"/proc", b"--dev", b"/dev", b"--bind", tmp, b"/tmp"]
        if self._has_var_tmp:
            mounts += [b"--bind", tmp, b"/var/tmp"]
        for folder in (b"/sys",) if launch.device_nodes else _SYS_FOLDERS:
            mounts += [b"--ro-bind-try", folder, folder]
        mounts += read_only.options()
        # Looked up each time, since a rotated secret may be a link to a new place.
        hidden = {*map(os.path.realpath, self._private), *self._closed}
        for path in sorted(hidden, reverse=True):
            for seen in self._places_of(path):
                if os.path.isdir(path):
                    mounts += [b"--tmpfs", seen]
                elif os.path.exists(path):
                    mounts += [b"--ro-bind", b"/dev/null", seen]
        return [*mounts, b"--bind", launch.view.root, root_path, b"--remount-ro", b"/"]

    def _places_of(self, path: bytes) -> list[bytes]:
        return [seen + path[len(real) :] for seen, real in self._shown.items() if is_within(path, real)]

    def _files_for_etc(self, launch: Launch, accounts: Accounts, account: Account) -> dict[bytes, bytes]:
        """From where the action finds a file to where it is. The password file's home is the action's HOME."""
        home = launch.env.get(b"HOME", b"")
        home = home if re.fullmatch(rb"/[^:\n]*", home) else b"/tmp"
        files = {b"/etc/passwd": launch.scratch + b"/passwd", b"/etc/group": launch.scratch + b"/group"}
        disk.write_file(files[b"/etc/passwd"], accounts.password_file(account, home))
        disk.write_file(files[b"/etc/group"], accounts.group_file(account))
        if launch.settings.network:
            files |= {path: os.path.realpath(path) for path in _NAME_SERVICE_FILES if os.path.isfile(path)}
        return files


def _closed_to_others(folder: bytes, depth: int) -> Iterator[bytes]:
    """What an action of a bot that runs as root could read only because it is root's: /etc/shadow, host keys."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            status = entry.stat(follow_symlinks=False)
            if not status.st_mode & 0o004 and status.st_size:
                yield entry.path
            elif depth > 1 and entry.is_dir(follow_symlinks=False):
                yield from _closed_to_others(entry.path, depth - 1)
