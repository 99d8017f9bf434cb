"""The lock files that give a device to one command at a time.

They keep out the same user's other bots. They also make a restarted bot wait for a command that its earlier run left.
"""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ...common.paths import user_data_dir
from ..session.held_lease import HeldLease


class DeviceLocks:
    def __init__(self, work_dir: Path) -> None:
        self._work_dir = work_dir

    @contextlib.contextmanager
    def hold(self, handle: str, waiter: HeldLease | None) -> Iterator[int]:
        """Yields the open, locked file.

        If the device is taken, this waits until it is free or `waiter` is stopped. Without a waiter it raises
        BlockingIOError at once.
        """
        lock = os.open(self._folder() / hashlib.sha256(handle.encode()).hexdigest(), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if waiter is None:
                        raise
                    waiter.stopping.wait(0.05)
                    waiter.check()
            yield lock
        finally:
            os.close(lock)

    def _folder(self) -> Path:
        try:
            (folder := user_data_dir() / "device-locks").mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):
            # A service's account may have no home folder.
            (folder := self._work_dir / "device-locks").mkdir(exist_ok=True)
        return folder
