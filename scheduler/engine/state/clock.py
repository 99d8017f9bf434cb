"""Provides the time that the core is told."""

import time


class Clock:
    """Seconds since the epoch, but never running backwards, so that setting the system's clock stops no timer."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def catch_up(self) -> None:
        """Follows the system's clock forwards, as after a laptop's sleep."""
        self._offset = max(self._offset, time.time() - time.monotonic())

    def __call__(self) -> float:
        return time.monotonic() + self._offset
