"""The bot's side of its launcher processes, of which there is at most one for each slot and persistent worker."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
from pathlib import Path

from ...common.errors import MatchyardError
from ..system.processes import LAUNCHER_VARIABLE, kill_strays, spawn
from . import launcher
from .executor import Run, RunControl
from .launcher import Report, Request


class LauncherLost(MatchyardError):
    pass


class Launcher:
    """The bot's connection to one `launcher.py` process, which is started when it is first needed."""

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._sending = threading.Lock()

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def start(self, request: Request, descriptors: list[int]) -> None:
        """The launcher holds the open files `descriptors` until the command's last process has gone."""
        if self._process and self._process.poll() is not None:
            self.close()
        with self._sending:
            if self._channel is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
                    env[LAUNCHER_VARIABLE] = str(self._run_folder)
                    script = [sys.executable, "-I", "-S", launcher.__file__]
                    self._process = spawn(script, stdin=theirs, stdout=subprocess.DEVNULL, env=env, cwd="/")
                self._channel = ours
            # If the launcher has just died, `wait` reports that.
            with contextlib.suppress(ConnectionError):
                launcher.send(self._channel, request, descriptors)

    def wait(self) -> Report:
        assert self._channel is not None
        try:
            return Report(*launcher.receive(self._channel)[0])
        except (EOFError, ConnectionError):
            self.close()
            raise LauncherLost("the process that watched over the command was killed") from None

    def stop(self, grace_max: float) -> None:
        """Stops the running command. Any thread may call it."""
        with self._sending, contextlib.suppress(OSError):
            if self._channel:
                launcher.send(self._channel, launcher.Stop(grace_max), [])

    def close(self) -> None:
        with self._sending:
            if self._channel and self._process:
                self._channel.close()
                self._process.wait()
            self._channel = self._process = None


class LauncherPool:
    """Lends a launcher to each command. It is thread-safe."""

    def __init__(self, size: int, run_folder: Path) -> None:
        # The launcher that was used last is used next, so a bot that is seldom busy starts few processes.
        self._idle: queue.LifoQueue[Launcher] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(Launcher(run_folder))

    def run(self, request: Request, run: Run, control: RunControl) -> Report:
        """Returns once all of the request's processes have gone, and raises if one may be left."""
        locks, grace = list(run.devices.locks), max(request.grace, request.grace_min)
        process = self._idle.get()
        try:
            control.start_command(lambda: process.start(request, locks), process.stop, grace)
            report = process.wait()
            if report.survivors:
                process.close()
                raise MatchyardError("a process that the command started cannot be killed")
        except LauncherLost:
            kill_strays_of(run)
            raise
        finally:
            control.end_command()
            self._idle.put(process)
        if not launcher.ADOPTS_ORPHANS:
            # Only on Linux can the launcher adopt a process that has left its process group.
            kill_strays_of(run)
        return report

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()


def kill_strays_of(run: Run) -> None:
    kill_strays([Path(os.fsdecode(folder)) for folder in (run.view.root, run.scratch)])
