"""Pauses, resumes and measures all the processes of one worker."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

_PAUSE_SECONDS_MAX = 2.0
_AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


class Sample(NamedTuple):
    # This counts from the worker's start, and includes the processes that have ended.
    cpu_seconds: float
    # Mapped files do not count.
    memory_bytes: int


class ProcessFamily:
    """The descendants of a worker's launcher, which adopts their orphans. One thread at a time may use it."""

    def __init__(self, launcher_pid: int) -> None:
        self._launcher = psutil.Process(launcher_pid)
        self._members: list[psutil.Process] = []
        self._born_at = self._list_at = time.monotonic()

    def sample(self) -> Sample:
        if time.monotonic() >= self._list_at:
            self._list()
        cpu_seconds, memory_bytes = 0.0, 0
        with contextlib.suppress(psutil.Error):
            cpu_seconds += sum(self._launcher.cpu_times()[2:4])
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(member.cpu_times()[:4])
                memory = member.memory_info()
                memory_bytes += memory.rss - getattr(memory, "shared", 0)
        return Sample(cpu_seconds, memory_bytes)

    def pause(self) -> bool:
        """Returns whether every process has come to rest."""
        give_up_at = time.monotonic() + _PAUSE_SECONDS_MAX
        while time.monotonic() < give_up_at:
            at_rest = [_pause(member) for member in self._members]
            if not all(at_rest):
                time.sleep(0.001)
            elif set(self._members) >= set(self._list()):
                return True
        return False

    def resume(self, cores: Sequence[int]) -> None:
        """If there are `cores`, every thread is confined to them first."""
        for member in self._members:
            with contextlib.suppress(psutil.Error, OSError):
                if cores and sys.platform == "linux":
                    for thread in member.threads():
                        os.sched_setaffinity(thread.id, cores)
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                member.resume()

    def _list(self) -> list[psutil.Process]:
        cpu_before = time.thread_time()
        with contextlib.suppress(psutil.Error):
            self._members = self._launcher.children(recursive=True)
        # This reads every process of the host, so it may take only a small share of a core. It is done more often
        # at first, while the worker's processes are still appearing.
        now = time.monotonic()
        self._list_at = now + min(50 * (time.thread_time() - cpu_before), (now - self._born_at) / 4)
        return self._members


def _pause(process: psutil.Process) -> bool:
    try:
        if process.status() in _AT_REST:
            return True
        process.suspend()
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        pass
    return False
