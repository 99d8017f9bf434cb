"""Keeps the passes of Python's garbage collector short, however many jobs a server holds.

A full pass looks at every object that is not frozen, and holds up all threads meanwhile. So the survivors of a slow
pass are frozen. They are still freed when nothing refers to them, but not if they die in a cycle. Once a day they are
thawed, and one long pass finds those.
"""

import gc
import time
from collections.abc import Callable

NEW_OBJECTS_PER_PASS = 20_000
SLOW_PASS_SECONDS = 0.01
THAWED_EVERY_SECONDS = 86400.0
_FULL = 2


class Freezer:
    """A callback for `gc.callbacks`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._started_at = self._thawed_at = clock()

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        now = self._clock()
        if phase == "start":
            self._started_at = now
            if info["generation"] == _FULL and now - self._thawed_at > THAWED_EVERY_SECONDS:
                self._thawed_at = now
                gc.unfreeze()
        elif info["generation"] == _FULL and now - self._started_at > SLOW_PASS_SECONDS:
            gc.freeze()


def keep_passes_short() -> None:
    gc.freeze()
    # Full passes come early, while there is little to look at.
    gc.set_threshold(NEW_OBJECTS_PER_PASS, 0, 0)
    gc.callbacks.append(Freezer())
