"""Starts the bot's child processes, and kills the commands that nothing supervises any more."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

# A launcher has this variable, which names its bot's `run` folder, so that the bot's next run can find it.
LAUNCHER_VARIABLE = "MATCHYARD_LAUNCHER_OF"
_KILL_SECONDS_MAX = 30.0

_spawning = threading.Lock()


def spawn(arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    with _spawning:
        return subprocess.Popen(arguments, start_new_session=True, **options)


def wait_for_spawns() -> None:
    """Waits until no child is between its fork and its exec.

    Such a child holds copies of the bot's open files, and a program that is open for writing cannot be run.
    """
    with _spawning:
        pass


def kill_strays(folders: Sequence[Path]) -> int:
    """Kills the commands that were running in `folders`, and returns how many processes that took.

    It finds a process by its working directory or its TMPDIR. A sandbox hides both, so it also kills the descendants of
    any launcher that belongs to one of the folders. A process with a terminal is somebody's shell, and is spared.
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
                for stray in _strays_at(process, prefixes):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        stray.kill()
                        strays.append(stray.pid)
        if not strays:
            break
        killed.update(strays)
        time.sleep(0.01)
    return len(killed)


def _strays_at(process: psutil.Process, prefixes: tuple[str, ...]) -> list[psutil.Process]:
    env = process.environ()
    if f"{env.get(LAUNCHER_VARIABLE)}/".startswith(prefixes):
        # The launcher is left alive to adopt orphans. It exits by itself once its command has gone.
        return process.children(recursive=True)
    is_inside = any(f"{place}/".startswith(prefixes) for place in (process.cwd(), env.get("TMPDIR", "")))
    return [process] if is_inside and not process.terminal() else []
