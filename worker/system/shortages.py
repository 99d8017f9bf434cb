"""Recognises the failures that come from a lack of something on the bot's host, and that time may cure."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...common.limits import MIB

# A disk that has less than either of these counts as full.
FREE_BYTES_MIN = MIB
FREE_INODES_MIN = 32

# Each of these reads on from "the bot's".
DISK_FULL = "disk is full"
_NO_FILES = "limit on open files is reached"
_NO_PROCESSES = "limit on processes is reached"
_NO_MEMORY = "memory is used up"
_BY_ERRNO = {
    errno.ENOSPC: DISK_FULL,
    errno.EDQUOT: DISK_FULL,
    errno.EROFS: "work folder is read-only",
    errno.EMFILE: _NO_FILES,
    errno.ENFILE: _NO_FILES,
    errno.EAGAIN: _NO_PROCESSES,
    errno.ENOMEM: _NO_MEMORY,
}


def shortage_behind(error: BaseException | None) -> str:
    """Names the shortage that caused the error, directly or not. It is empty if the cause is another."""
    while error is not None:
        if isinstance(error, OSError):
            return _BY_ERRNO.get(error.errno or 0, "")
        if isinstance(error, MemoryError):
            return _NO_MEMORY
        if isinstance(error, RuntimeError) and "start new thread" in str(error):
            return _NO_PROCESSES
        error = error.__cause__
    return ""


def check_room(folder: Path) -> None:
    """Raises the error that a command would meet if it wrote to the folder, if its disk is full or read-only."""
    disk = os.statvfs(folder)
    if disk.f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    # A file system that makes inodes as it needs them reports that it has none at all.
    if disk.f_bavail * disk.f_frsize < FREE_BYTES_MIN or (disk.f_files and disk.f_favail < FREE_INODES_MIN):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def started_threads(number: int, name: str) -> ThreadPoolExecutor:
    """Returns a pool whose threads all run already, so that it goes on working when no more can be started."""
    pool, barrier = ThreadPoolExecutor(number, name), threading.Barrier(number)
    try:
        for _ in range(number):
            pool.submit(barrier.wait)
    except RuntimeError:
        barrier.abort()
        raise
    return pool
