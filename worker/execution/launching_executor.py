"""The base of the executors that start one process for each command, through a launcher.

A subclass says which process to start (`prepare`) and recognises its own failures to start the command (`conclude`).
"""

import errno
import os
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ...common.errors import BadRequest, MatchyardError, NotReady
from ..system.tree_paths import shown
from . import launcher
from .executor import Cause, Ending, Executor, Run, RunControl, Usage
from .launcher_pool import LauncherPool

DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CAUSES = {
    launcher.EXITED: Cause.EXITED,
    launcher.TIMED_OUT: Cause.TIMED_OUT,
    launcher.STOPPED: Cause.STOPPED,
    launcher.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY,
    launcher.TOO_MUCH_OUTPUT: Cause.TOO_MUCH_OUTPUT,
}


class Spawn(NamedTuple):
    """The process that the launcher starts for a run. The fields are those of `launcher.Request`."""

    program: bytes
    arguments: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    bubblewrap_options: bytes = b""


class LaunchingExecutor(Executor):
    caps_memory = False
    # Whether the command is a descendant of the launcher, which can then make sure that it has gone.
    is_supervised = True
    grace_seconds_min = 0.0
    # Whether a command can stay alive while its input tree is changed for the next action.
    keeps_workers = False

    def __init__(self, launchers: LauncherPool) -> None:
        self._launchers = launchers

    @abstractmethod
    def prepare(self, run: Run) -> Spawn:
        """Returns the process to start. It may write files that the process needs into `run.scratch`."""

    @abstractmethod
    def conclude(self, run: Run, report: launcher.Report) -> None:
        """Raises if the report shows that the command never ran."""

    def request_for(self, run: Run) -> launcher.Request:
        return launcher.Request(
            **self.prepare(run)._asdict(),
            stdout=run.stdout,
            stderr=run.stderr,
            timeout=run.limits.timeout_seconds,
            grace=run.limits.grace_seconds,
            grace_min=self.grace_seconds_min,
            memory_max=run.limits.memory_bytes if self.caps_memory else 0,
            output_max=run.limits.output_bytes,
            cores=run.limits.cores,
        )

    def execute(self, run: Run, control: RunControl) -> Ending:
        report = self._launchers.run(self.request_for(run), run, control)
        usage = Usage(wall_seconds=report.seconds)
        # A wrapper may be only the client of a daemon, and then its usage says nothing about the command.
        if (self.is_supervised or report.has_seen_container) and report.cause != launcher.UNSTARTED:
            usage = replace(usage, cpu_seconds=report.cpu_seconds, peak_memory_bytes=report.peak_memory_bytes)
        survivors = not self.is_supervised and report.cause != launcher.EXITED
        try:
            if report.cause == launcher.UNWRITABLE:
                raise OSError(report.number, os.strerror(report.number))
            self.conclude(run, report)
        except (MatchyardError, OSError) as error:
            if report.cause == launcher.UNSTARTED:
                error.__cause__ = OSError(report.number, os.strerror(report.number))
            # A wrapper's own failure looks like its command's.
            started = report.cause == launcher.UNWRITABLE or not (
                self.is_supervised or report.cause == launcher.UNSTARTED
            )
            return Ending(
                cause=Cause.FAILED, usage=usage, error=error, has_started=started, may_have_survivors=survivors
            )
        return Ending(
            cause=_CAUSES[report.cause],
            usage=usage,
            exit_code=report.number,
            unwritten=report.unwritten,
            may_have_survivors=survivors,
        )


def environment(run: Run, tmp: bytes) -> dict[bytes, bytes]:
    return {b"PATH": DEFAULT_PATH, b"HOME": tmp, b"TMPDIR": tmp} | run.env


def is_program(path: bytes) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def path_candidates(run: Run) -> Iterable[bytes]:
    """Yields each place on the command's PATH where its program could be. A place may be a relative path."""
    for folder in run.env.get(b"PATH", DEFAULT_PATH).split(b":"):
        yield os.path.join(folder or b".", run.arguments[0])


def cannot_start(run: Run, number: int) -> MatchyardError:
    """Turns an errno into an error that ends the job if the command is at fault, and retries it otherwise."""
    name = shown(run.arguments[0])
    if number == errno.ENOENT:
        where = "" if "/" in name else f" on the PATH {shown(run.env.get(b'PATH', DEFAULT_PATH))}"
        return NotReady(f"cannot run '{name}': the program, or its interpreter, was not found{where}")
    message = f"cannot run '{name}': {os.strerror(number)}"
    if number in (errno.E2BIG, errno.ENAMETOOLONG):
        return BadRequest(message)
    if number in (errno.EACCES, errno.ENOEXEC, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
        return NotReady(message)
    return MatchyardError(message)
