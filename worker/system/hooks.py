"""Runs hooks, which are short commands that the bot runs for itself.

Device probes, lease commands and the health command are hooks. Actions are not: an executor runs those.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO

from ...common.errors import MatchyardError
from ...common.limits import MIB
from ...common.text import clip
from ...common.units import format_duration
from .processes import spawn

HOOK_OUTPUT_BYTES_MAX = 4 * MIB

_running_pids: set[int] = set()


class HookFailed(MatchyardError):
    """The message says how the hook failed, as in "exited with 1: no such device"."""


class HookExited(HookFailed):
    def __init__(self, message: str, exit_code: int, output: str) -> None:
        super().__init__(message)
        self.exit_code, self.output = exit_code, output  # The output is its stdout, and then its stderr.


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(HOOK_OUTPUT_BYTES_MAX).decode(errors="replace")


def run_hook(command: str | Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Runs a shell line or a program, and returns its stdout. Any daemon that it starts is left running."""
    arguments = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    try:
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            variables = {**os.environ, **(env or {})}
            process = spawn(arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=variables)
            _running_pids.add(process.pid)
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise HookFailed(f"did not end within {format_duration(timeout)}") from None
            finally:
                _running_pids.discard(process.pid)
            if code:
                said = last_line(stderr) or last_line(stdout)
                message = f"exited with {code}" + (f": {said}" if said else "")
                raise HookExited(message, code, f"{_text(stdout)}\n{_text(stderr)}")
            return _text(stdout)
    except OSError as error:
        raise HookFailed(f"could not be run: {error.strerror}") from None


def kill_hooks() -> None:
    """Kills the hooks that are still running, for when the bot stops."""
    for pid in list(_running_pids):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
    return clip(file.read(4096).decode(errors="replace").strip().rpartition("\n")[2], 300)
