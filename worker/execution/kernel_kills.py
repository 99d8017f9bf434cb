"""Recognises a command that failed because the kernel ran out of memory and killed one of its processes.

Without privileges, the kernel tells only how many processes it has killed, and not which. So a command is taken for the
victim if that count rose while it ran, and it either died of SIGKILL or says that one of its children did.
"""

import contextlib
import os
import re
import signal

from ...common.limits import KIB
from ..system import cgroups
from .executor import Cause, Ending, Run

_TAIL_BYTES = 16 * KIB
# This is how shells, make, and the drivers of GCC, Clang, Rust and Go report such a child.
_KILLED_CHILD = re.compile(rb"\bKilled\b|signal: killed|SIGKILL|signal:? 9\b|(?i:error|code|status|exit):? 137\b")


class KernelKills:
    """It is thread-safe."""

    def __init__(self) -> None:
        # Every command reads the count, so the file stays open.
        path = cgroups.oom_kill_counter()
        self._descriptor = os.open(path, os.O_RDONLY) if path else None

    def count(self) -> int:
        with contextlib.suppress(OSError):
            if self._descriptor is not None:
                return cgroups.oom_kills(os.pread(self._descriptor, 16 * KIB, 0)) or 0
        return 0

    def has_hit(self, run: Run, ending: Ending, count_before: int) -> bool:
        if ending.cause != Cause.EXITED or not ending.exit_code or self.count() <= count_before:
            return False
        return ending.exit_code == 128 + signal.SIGKILL or any(map(_tells_of_a_kill, (run.stderr, run.stdout)))


def _tells_of_a_kill(path: bytes) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return bool(_KILLED_CHILD.search(file.read()))
    return False
