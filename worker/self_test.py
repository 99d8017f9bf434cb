"""Finds out whether the bot can launch a command at all, after mending what it can.

It runs after a lease has failed for a cause that may be the bot's own. While it fails, the bot is unhealthy.
"""

import contextlib
import os
import threading
from collections.abc import Callable

from ..common.errors import MatchyardError, NotReady
from ..common.needs.run_settings import RunSettings
from .execution.executor import DeviceAccess, Executor, Limits, Run
from .session.health import Health
from .system import files
from .system.shortages import DISK_FULL, check_room, shortage_behind
from .system.work_folder import WorkDir

REPEAT_SECONDS = 1.0
# Only a launch that has got as far as the program finds that it is absent. That needs no tool in any sandbox.
_ABSENT_PROGRAM = b"/matchyard-self-test"
_LIMITS = Limits(timeout_seconds=30, grace_seconds=0, memory_bytes=0, output_bytes=1 << 20)


class _Unstoppable:
    """A `RunControl` for a run that nobody stops."""

    def start_command(self, start: Callable[[], None], stop: Callable[[float], None], grace: float) -> None:
        start()

    def end_command(self) -> None:
        """There is nothing to record."""


class SelfTest:
    """It is thread-safe. `free_disk` drops files that the bot only keeps for speed."""

    def __init__(self, work_dir: WorkDir, executor: Executor, free_disk: Callable[[], None], health: Health) -> None:
        self._work_dir = work_dir
        self._executor = executor
        self._free_disk = free_disk
        self._health = health
        self._lock = threading.Lock()

    def run(self, shortage: str) -> str:
        """Returns what is still wrong with the bot, or nothing. `shortage` is the one that was just met, if any."""
        with self._lock:
            fault = ""
            try:
                self._work_dir.repair()
                if shortage == DISK_FULL:
                    self._free_disk()
                    self._work_dir.finish_removing()
                check_room(self._work_dir.run)
                self._launch()
            except (MatchyardError, OSError, MemoryError, RuntimeError) as error:
                fault = shortage_behind(error) or f"self-test failed: {error}"
            self._health.set_fault(fault)
        return fault

    def repeat_if_failed(self) -> None:
        if self._health.fault:
            self.run(self._health.fault)

    def _launch(self) -> None:
        scratch = self._work_dir.new_path()
        try:
            for folder in (scratch, scratch + b"/tmp", scratch + b"/root"):
                os.mkdir(folder, 0o700)
            files.write_file(scratch + b"/root/input", b"0")  # A quota shows only in a write.
            run = Run(
                arguments=[_ABSENT_PROGRAM],
                env={},
                view=self._executor.view(scratch + b"/root", b""),
                cwd=scratch + b"/root",
                scratch=scratch,
                settings=RunSettings(),
                limits=_LIMITS,
                devices=DeviceAccess(nodes=(), needs_adb=False, locks=()),
            )
            for path in (run.stdout, run.stderr):
                os.close(files.create(path))
            ending = self._executor.execute(run, _Unstoppable())
            with contextlib.suppress(NotReady):
                raise ending.error or MatchyardError(f"a trial launch ended with the exit code {ending.exit_code}")
        finally:
            files.remove(scratch)
