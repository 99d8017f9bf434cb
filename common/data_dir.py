"""Locks a server's data folder, so that only one process uses it at a time."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import SetupError


@contextmanager
def locked(data_dir: Path) -> Iterator[None]:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data_dir / "lock").open("a")
    except OSError as error:
        raise SetupError(
            f"cannot use the data folder {data_dir}: {error.strerror}; choose another with --data-dir"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"the data folder {data_dir} is in use by a server: stop it, or choose another with --data-dir"
            ) from None
        yield
