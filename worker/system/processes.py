"""Every process that the bot starts: launchers for actions, and the operator's own commands."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from ...common.errors import MatchyardError
from ...common.limits import MIB
from ...common.text import clip
from ...common.units import format_duration
from ..execution import launcher
from ..execution.launcher import Ending, Request

HOOK_OUTPUT_BYTES_MAX = 4 * MIB

_spawning = threading.Lock()
_hooks: set[int] = set()


def _spawn(arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    with _spawning:
        return subprocess.Popen(arguments, start_new_session=True, **options)


def wait_for_spawns() -> None:
    """Until its exec, a new child holds our open files, and a program that is open for writing cannot be run."""
    with _spawning:
        pass


class LauncherLost(MatchyardError):
    pass


class Launcher:
    """Our end of one `launcher.py`, which starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._sending = threading.Lock()

    def start(self, request: Request, locks: list[int]) -> None:
        """The launcher holds the open files `locks` until the command's last process has gone."""
        if self._process and self._process.poll() is not None:
            self.close()
        with self._sending:
            if self._channel is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
                    script = [sys.executable, "-I", "-S", launcher.__file__]
                    self._process = _spawn(script, stdin=theirs, stdout=subprocess.DEVNULL, env=env, cwd="/")
                self._channel = ours
            # If it has just died, `wait` says so.
            with contextlib.suppress(ConnectionError):
                launcher.send(self._channel, request, locks)

    def wait(self) -> Ending:
        assert self._channel is not None
        try:
            return Ending(*launcher.receive(self._channel)[0])
        except (EOFError, ConnectionError):
            self.close()
            raise LauncherLost("the process that watched over the command was killed") from None

    def stop(self) -> None:
        """From any thread."""
        with self._sending, contextlib.suppress(OSError):
            if self._channel:
                launcher.send(self._channel, (), [])

    def close(self) -> None:
        with self._sending:
            if self._channel and self._process:
                self._channel.close()
                self._process.wait()
            self._channel = self._process = None


def kill_strays(folders: Sequence[Path]) -> int:
    """Ends what no launcher is left to end: processes that work in `folders`, or were given one as TMPDIR.

    A process with a terminal is somebody looking around, and is spared. Returns how many were killed.
    """
    prefixes = tuple(f"{folder}/" for folder in folders)
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    killed: set[int] = set()
    give_up_at = time.monotonic() + launcher.KILL_PATIENCE_SECONDS
    while time.monotonic() < give_up_at:
        strays = []
        for pid in set(psutil.pids()) - spared:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                places = (process.cwd(), process.environ().get("TMPDIR", ""))
                if any(f"{place}/".startswith(prefixes) for place in places) and not process.terminal():
                    process.kill()
                    strays.append(pid)
        if not strays:
            break
        killed.update(strays)
        time.sleep(0.01)
    return len(killed)


class HookFailed(MatchyardError):
    """The message says how, as in "exited with 1: no such device"."""


def run_hook(command: str | Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> str:
    """Runs a shell line or a program of the operator's, and returns its stdout. Daemons that it starts live on."""
    arguments = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    try:
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            variables = {**os.environ, **(env or {})}
            process = _spawn(arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=variables)
            _hooks.add(process.pid)
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise HookFailed(f"did not end within {format_duration(timeout)}") from None
            finally:
                _hooks.discard(process.pid)
            if code:
                said = last_line(stderr) or last_line(stdout)
                raise HookFailed(f"exited with {code}" + (f": {said}" if said else ""))
            stdout.seek(0)
            return stdout.read(HOOK_OUTPUT_BYTES_MAX).decode(errors="replace")
    except OSError as error:
        raise HookFailed(f"could not be run: {error.strerror}") from None


def kill_hooks() -> None:
    for pid in list(_hooks):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
    return clip(file.read(4096).decode(errors="replace").strip().rpartition("\n")[2], 300)
