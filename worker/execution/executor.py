"""The interface between the runner and every way of running a command.

An executor takes a `Run`, in which everything has been decided, and returns an `Ending`. To add a way of running
commands, implement `Executor` and have `selection.py` choose it. If it starts one process for each command, extend
`LaunchingExecutor` in `launching_executor.py`, which already enforces the limits and stops the process.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ...common.errors import MatchyardError, NotReady
from ...common.needs.run_settings import ROOT_PATH, USER, RunSettings
from ...common.text import clip
from ..system.tree_paths import TreeView


@dataclass(frozen=True, kw_only=True)
class Limits:
    timeout_seconds: float
    # A stopped command has this long between SIGTERM and SIGKILL.
    grace_seconds: float
    # Zero means no limit. An executor that does not isolate the command ignores this limit.
    memory_bytes: int
    # This limits stdout and stderr together.
    output_bytes: int
    # The command is confined to these cores, if there are any.
    cores: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DeviceAccess:
    """What a command needs in order to reach the devices that it has leased."""

    nodes: Sequence[str]
    needs_adb: bool
    # These open files lock the devices. They must stay open until the command's last process has gone.
    locks: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Run:
    """One command that is ready to start. All paths are paths on the host."""

    arguments: list[bytes]
    # The executor adds its own defaults, such as PATH and HOME.
    env: dict[bytes, bytes]
    view: TreeView
    cwd: bytes
    # This folder belongs to the run alone. It holds the folder `tmp` and the empty files `stdout` and `stderr`.
    scratch: bytes
    # These include the image, the network and the user that the action asks for.
    settings: RunSettings
    limits: Limits
    devices: DeviceAccess

    @property
    def stdout(self) -> bytes:
        return self.scratch + b"/stdout"

    @property
    def stderr(self) -> bytes:
        return self.scratch + b"/stderr"


class Cause(enum.Enum):
    """Why a run ended."""

    EXITED = enum.auto()
    TIMED_OUT = enum.auto()
    STOPPED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    TOO_MUCH_OUTPUT = enum.auto()
    # The command never started, or what it printed could not be saved. `Ending.error` says why.
    FAILED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What the command used, not counting the executor's own preparations."""

    wall_seconds: float
    # These two cover all of the command's processes. They are None if the executor cannot see those.
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Ending:
    cause: Cause
    usage: Usage
    exit_code: int = 0
    error: MatchyardError | OSError | None = None
    # This is false if the command is known not to have started.
    has_started: bool = True
    # These are the ends of stdout and stderr for which the disk had no room.
    unwritten: tuple[bytes, bytes] = (b"", b"")
    # This is true if a process of the command may still be alive, and so may still write to the input tree.
    may_have_survivors: bool = False


class RunControl(Protocol):
    """How an executor lets another thread stop its command. The lease that the run belongs to implements it."""

    def start_command(self, start: Callable[[], None], stop: Callable[[float], None], grace: float) -> None:
        """Calls `start`, or raises if the run has already been stopped.

        From then on, stopping the run calls `stop` with the most seconds of grace that the command may still have. A
        later call may shorten that.
        """

    def end_command(self) -> None:
        """Records that the command has ended, so that `stop` is no longer called."""


@dataclass(frozen=True, kw_only=True)
class PulledImage:
    # This is REGISTRY/PATH@DIGEST, and `tag` is what the action named in place of the digest, if anything.
    name: str
    tag: str
    # The action's own variables overrule these.
    env: dict[bytes, bytes]


class Executor(ABC):
    """One way of running commands. All slots share an executor, so it must be thread-safe."""

    # The bot reports this name to the server.
    name: str
    # This is set if commands run in an image that the bot has pulled.
    image: PulledImage | None = None
    # Whether a command also gets variables from an image that the bot cannot read.
    adds_image_env = False

    @abstractmethod
    def admit(self, settings: RunSettings) -> None:
        """Raises if the action asks for something that this executor cannot give. No input has been staged yet."""

    def view(self, root: bytes, root_path: bytes) -> TreeView:
        """Says where the command will see the tree at `root`. `root_path` is the action's own choice, or empty."""
        return TreeView(root, root_path or root)

    @abstractmethod
    def execute(self, run: Run, control: RunControl) -> Ending:
        """Runs the command, appends what it prints to `run.stdout` and `run.stderr`, and returns when it has ended.

        If this raises, nothing is known about the command's processes, so the input tree is not used again.
        """


def refusal(settings: RunSettings, key: str, why: str) -> NotReady:
    """Returns the error for a platform property that the executor cannot honour and must not ignore."""
    asked = {
        ROOT_PATH: f"{ROOT_PATH}={clip(settings.root_path)}",
        USER: f"the user {settings.user} ({USER} or dockerRunAsRoot)",
    }
    return NotReady(f"the action asks for {asked.get(key, key)}, but {why}")
