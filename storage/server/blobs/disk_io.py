"""Runs disk work off the event loop, and turns the disk's failures into errors that clients understand and retry."""

import asyncio
import contextlib
import errno
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ....common.errors import Exhausted, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")

_FULL = frozenset((errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
_LOGGED_EVERY_SECONDS = 10
_logged_at = float("-inf")


def is_disk_full(error: Exception) -> bool:
    # SQLite reports a quota, and a full disk under its shared memory, as plain write errors.
    sqlite_full = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
    return getattr(error, "errno", None) in _FULL or getattr(error, "sqlite_errorname", "") in sqlite_full


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Raises `Exhausted` for a full disk, and `Unavailable` for any other failure of the disk or of SQLite."""
    global _logged_at
    try:
        yield
    except (sqlite3.ProgrammingError, sqlite3.IntegrityError):
        raise
    except (OSError, sqlite3.DatabaseError) as error:
        if is_disk_full(error):
            raise Exhausted("the server's disk is full: free some space, or lower --max-storage") from error
        if time.monotonic() - _logged_at > _LOGGED_EVERY_SECONDS:
            _logged_at = time.monotonic()
            log.warning("cannot use the blob store: %s", error)
        raise Unavailable(f"the server cannot use its blob store: {error}") from error


class DiskThreads(ThreadPoolExecutor):
    def run(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Calls `work` on one of the threads, under `disk_errors`."""
        return asyncio.get_running_loop().run_in_executor(self, _guarded, work, *arguments)


def _guarded(work: Callable[..., T], *arguments: Any) -> T:
    with disk_errors():
        return work(*arguments)
