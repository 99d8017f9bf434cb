"""The bot's work folder, and the file operations that everything in it needs."""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import queue
import stat
import threading
import time
import uuid
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from ...client.blobs import local_errors
from ...common.errors import SetupError
from ...common.limits import GIB, MIB
from .processes import kill_strays

log = logging.getLogger(__name__)

FORMAT = 1
_MARKER = "matchyard-bot"
# Far enough under every system's limit on a path that one more name always fits.
_PATH_BYTES_MAX = 700
_BLOCK_BYTES = 4096
_RUBBISH_WAITING_MAX = 4
_CLOSE_SECONDS_MAX = 5.0
_CLOCK_TICK_SECONDS_MAX = 0.02

# Any write, chmod, link or rename moves a file's ctime, and no program can set it back.
Stamp = tuple[int, int, int]


stamp_of: Callable[[os.stat_result], Stamp] = attrgetter("st_ctime_ns", "st_ino", "st_size")


def stamps_show_every_write(path: bytes) -> bool:
    """Tries it on a new file at `path`. Some file systems, such as tmpfs, miss a write through a memory mapping."""
    try:
        write_file(path, b"0")
        before = stamp_of(os.lstat(path))
        time.sleep(_CLOCK_TICK_SECONDS_MAX)
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
            pages[0] += 1
        return stamp_of(os.lstat(path)) != before
    except OSError:
        return False
    finally:
        remove(path)


def footprint(size: int) -> int:
    """What a file of this size takes of a disk."""
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def is_in_use(work_dir: Path) -> bool:
    try:
        with (work_dir / _MARKER).open("rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class WorkDir:
    """Held by one bot at a time. `cache` lasts from run to run; `run` does not."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.cache, self.run = self.path / "cache", self.path / "run"
        with local_errors("use the work folder", path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            for folder in (self.cache, self.run):
                folder.mkdir(mode=0o700, exist_ok=True)
            leftovers = [entry.path for entry in os.scandir(os.fsencode(self.run))]
        if leftovers and (killed := kill_strays([self.run])):
            log.warning("killed %d of an earlier run's processes", killed)
        self._rubbish: queue.Queue[list[bytes]] = queue.Queue(_RUBBISH_WAITING_MAX)
        self._rubbish.put(leftovers)
        threading.Thread(target=self._remove_rubbish, name="rubbish", daemon=True).start()

    def _claim(self) -> None:
        marker = self.path / _MARKER
        if not marker.exists() and (self.cache.exists() or self.run.exists()):
            raise SetupError(f"{self.path} has a 'cache' or 'run' that no bot made: name another --work-dir")
        self._lock = marker.open("a+b", buffering=0)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another bot is using {self.path}: give this one its own --id or --work-dir") from None
        self._lock.seek(0)
        if not (found := self._lock.read(100).strip()):
            self._lock.write(b"%d\n" % FORMAT)
        elif found != b"%d" % FORMAT:
            raise SetupError(f"a newer Matchyard made {self.path}: upgrade, or name another --work-dir")

    def new_path(self) -> bytes:
        """A name in `run` that no other action, of this run or an earlier one, has had."""
        return os.fsencode(self.run / uuid.uuid4().hex[:12])

    def remove_later(self, path: bytes) -> None:
        """Some disks take minutes to free a large tree. This waits only if several are already waiting."""
        self._rubbish.put([path])

    def finish_removing(self) -> None:
        self._rubbish.join()

    def _remove_rubbish(self) -> None:
        while True:
            for path in self._rubbish.get():
                remove(path)
            self._rubbish.task_done()

    def close(self) -> None:
        """What is not removed in time is left for the next start."""

        def clear() -> None:
            self.finish_removing()
            remove(os.fsencode(self.run))

        (clearing := threading.Thread(target=clear, daemon=True)).start()
        clearing.join(_CLOSE_SECONDS_MAX)
        self._lock.close()


def remove(path: bytes) -> bool:
    """Deletes whatever is there, however deep or unreadable, and follows no link. Never raises."""
    try:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            _remove_folder(path, os.lstat(os.path.dirname(path)).st_dev)
        else:
            os.unlink(path)
    except OSError as error:
        if os.path.lexists(path):
            log.warning("cannot remove %s: %s", os.fsdecode(error.filename or path), error.strerror)
            return False
    return True


def _remove_folder(top: bytes, device: int) -> None:
    folders = [top]
    for index, folder in enumerate(folders):
        status = os.lstat(folder)
        if status.st_dev != device and os.path.ismount(folder):
            raise OSError(errno.EBUSY, "something is mounted there", folder)
        if status.st_mode & 0o700 != 0o700:
            os.chmod(folder, 0o700)
        if index and len(folder) > _PATH_BYTES_MAX:
            folders[index] = top + b"/" + uuid.uuid4().hex.encode()
            os.rename(folder, folders[index])
        with os.scandir(folders[index]) as entries:
            for entry in list(entries):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    os.unlink(entry.path)
    for folder in reversed(folders):
        os.rmdir(folder)


def create(path: bytes, mode: int = 0o600) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def write_all(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, data[written:])


def write_file(path: bytes, data: bytes) -> None:
    descriptor = create(path)
    try:
        write_all(descriptor, data)
    finally:
        os.close(descriptor)


def copy(source: int, target: int, size: int) -> None:
    """From the start of `source`. File systems that can share blocks between files do."""
    offset = 0
    if hasattr(os, "copy_file_range"):
        # Whatever is wrong beyond a lack of support, the plain way meets it too.
        with contextlib.suppress(OSError):
            while offset < size and (copied := os.copy_file_range(source, target, min(size - offset, GIB), offset)):
                offset += copied
    while offset < size:
        if not (data := os.pread(source, min(size - offset, MIB), offset)):
            raise OSError(errno.EIO, "a file became shorter while it was being copied")
        write_all(target, data)
        offset += len(data)
