"""Every process that the bot starts: launchers for actions, and the operator's own commands."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

_KILL_SECONDS_MAX = 30.0

_spawning = threading.Lock()


def spawn(arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    with _spawning:
        return subprocess.Popen(arguments, start_new_session=True, **options)


def wait_for_spawns() -> None:
    """Until its exec, a new child holds our open files, and a program that is open for writing cannot be run."""
    with _spawning:
        pass


def kill_strays(folders: Sequence[Path]) -> int:
    """Ends what no launcher is left to end: processes that work in `folders`, or were given one as TMPDIR.

    A process with a terminal is somebody looking around, and is spared. Returns how many were killed.
    """
    prefixes = tuple(f"{folder}/" for folder in folders)
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    killed: set[int] = set()
    give_up_at = time.monotonic() + _KILL_SECONDS_MAX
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
