"""What a way of running a command has to provide, and the plainest one: directly on the host."""

import errno
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import BadRequest, MatchyardError, NotReady
from ...common.needs.run_settings import BLOCK_NETWORK, ROOT_PATH, USER, RunSettings
from ...common.text import clip
from ..system.tree_paths import View, shown
from .accounts import Accounts
from .launcher import UNSTARTED, Ending

DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NO_SANDBOX = "this bot has no sandbox: start it with --sandbox bwrap, or remove the property"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One command, ready to start. Paths are the host's."""

    arguments: list[bytes]
    # Without the defaults, which depend on the sandbox.
    env: dict[bytes, bytes]
    view: View
    cwd: bytes
    # This attempt's own folder, which holds `tmp`, `stdout` and `stderr`.
    scratch: bytes
    settings: RunSettings
    device_nodes: Sequence[str]
    needs_adb: bool


class Spawn(NamedTuple):
    """The launcher's part of a `Launch`."""

    program: bytes
    arguments: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    files: Sequence[tuple[int, bytes, int]] = ()
    in_bubblewrap: bool = False


def environment(launch: Launch, tmp: bytes) -> dict[bytes, bytes]:
    return {b"PATH": DEFAULT_PATH, b"HOME": tmp, b"TMPDIR": tmp} | launch.env


def is_program(path: bytes) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def candidates(launch: Launch) -> Iterable[bytes]:
    """Where on its PATH the action would find a bare name. A relative entry is from its working directory."""
    for folder in launch.env.get(b"PATH", DEFAULT_PATH).split(b":"):
        yield os.path.join(folder or b".", launch.arguments[0])


def cannot_start(launch: Launch, number: int) -> MatchyardError:
    """Final if the command is at fault; otherwise another bot may do better."""
    name = shown(launch.arguments[0])
    if number == errno.ENOENT:
        where = "" if "/" in name else f" on the PATH {shown(launch.env.get(b'PATH', DEFAULT_PATH))}"
        return NotReady(f"cannot run '{name}': the program, or its interpreter, was not found{where}")
    message = f"cannot run '{name}': {os.strerror(number)}"
    if number in (errno.E2BIG, errno.ENAMETOOLONG):
        return BadRequest(message)
    if number in (errno.EACCES, errno.ENOEXEC, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
        return NotReady(message)
    return MatchyardError(message)


def refusal(settings: RunSettings, key: str, why: str) -> NotReady:
    """For a property that would give a wrong result if it were ignored."""
    asked = {
        ROOT_PATH: f"{ROOT_PATH}={clip(settings.root_path)}",
        USER: f"the user {settings.user} ({USER} or dockerRunAsRoot)",
    }
    return NotReady(f"the action asks for {asked.get(key, key)}, but {why}")


class Sandbox:
    """No isolation. The others override what differs."""

    name = "none"
    caps_memory = False
    # Whether the command runs below the launcher, which can then be sure that it has gone.
    is_supervised = True
    grace_seconds_min = 0.0

    def admit(self, settings: RunSettings) -> None:
        """Raises if the action asks for what this sandbox cannot give."""
        if settings.root_path:
            raise refusal(settings, ROOT_PATH, _NO_SANDBOX)
        if settings.must_block_network:
            raise refusal(settings, BLOCK_NETWORK, _NO_SANDBOX)
        if settings.user:
            account = Accounts(b"").choose(settings.user)
            if account.uid != os.geteuid() or (":" in settings.user and account.gid != os.getegid()):
                raise refusal(settings, USER, _NO_SANDBOX)

    def view(self, root: bytes, root_path: bytes) -> View:
        """`root_path` is where the action has to see `root`, or empty if that is ours to choose."""
        return View(root, root_path or root)

    def prepare(self, launch: Launch) -> Spawn:
        program = launch.arguments[0]
        if b"/" not in program:
            found = (path for path in candidates(launch) if is_program(os.path.join(launch.cwd, path)))
            program = next(found, b"./" + program)
        return Spawn(program, launch.arguments, environment(launch, launch.scratch + b"/tmp"), launch.cwd)

    def conclude(self, launch: Launch, ending: Ending) -> None:
        """Raises if the command never ran."""
        if ending.cause == UNSTARTED:
            raise cannot_start(launch, ending.number)
