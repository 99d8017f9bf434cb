"""The bot's work folder, which holds its blob cache and the files of running actions."""

import contextlib
import fcntl
import logging
import os
import queue
import threading
from pathlib import Path
from typing import BinaryIO

from ...client.blobs import local_errors
from ...common.errors import SetupError
from .files import remove
from .processes import kill_strays

log = logging.getLogger(__name__)

FORMAT = 1
_MARKER = "matchyard-bot"
_REMOVALS_WAITING_MAX = 4
_CLOSE_SECONDS_MAX = 5.0


def is_in_use(work_dir: Path) -> bool:
    """Says whether a running bot has locked the folder."""
    try:
        with (work_dir / _MARKER).open("rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def kill_commands(work_dir: Path) -> None:
    """Kills the commands that a killed bot has left running in its work folder."""
    kill_strays([Path(os.path.realpath(work_dir), "run")])


class WorkDir:
    """One bot at a time holds the folder. Its `cache` survives a restart, and its `run` is cleared."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.cache, self.run = self.path / "cache", self.path / "run"
        # This counts how often something was found deleted.
        self.repairs = 0
        self._repairing = threading.Lock()
        with local_errors("use the work folder", path):
            self.path.mkdir(parents=True, exist_ok=True)
            if not (self.path / _MARKER).exists() and (self.cache.exists() or self.run.exists()):
                raise SetupError(f"{self.path} has a 'cache' or 'run' that no bot made: name another --work-dir")
            self._lock = self._claim()
            for folder in (self.cache, self.run):
                folder.mkdir(mode=0o700, exist_ok=True)
            leftovers = [entry.path for entry in os.scandir(os.fsencode(self.run))]
        if leftovers and (killed := kill_strays([self.run])):
            log.warning("killed %d of an earlier run's processes", killed)
        self._removals: queue.Queue[list[bytes]] = queue.Queue(_REMOVALS_WAITING_MAX)
        self._removals.put(leftovers)
        threading.Thread(target=self._remove_in_background, name="removals", daemon=True).start()

    def _claim(self) -> BinaryIO:
        """Returns the marker, which locks the folder for as long as it is open."""
        with contextlib.ExitStack() as stack:
            marker = stack.enter_context((self.path / _MARKER).open("a+b", buffering=0))
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                cure = "give this one its own --id or --work-dir"
                raise SetupError(f"another bot is using {self.path}: {cure}") from None
            marker.seek(0)
            if not (found := marker.read(100).strip()):
                marker.write(b"%d\n" % FORMAT)
            elif found != b"%d" % FORMAT:
                raise SetupError(f"a newer Matchyard made {self.path}: upgrade, or name another --work-dir")
            stack.pop_all()
        return marker

    def repair(self) -> None:
        """Makes again whatever has been deleted, and locks the folder again if its marker was among that."""
        with self._repairing:
            if not os.fstat(self._lock.fileno()).st_nlink:
                self.path.mkdir(parents=True, exist_ok=True)
                deleted, self._lock = self._lock, self._claim()
                deleted.close()
            for folder in (self.cache, self.run):
                if not folder.is_dir():
                    folder.mkdir(mode=0o700)
                    self.repairs += 1
                    log.warning("%s was deleted, so it is made again", folder)

    def new_path(self) -> bytes:
        """Returns a path in `run` that has never been used, in this run of the bot or an earlier one."""
        if not (os.access(self.run, os.F_OK) and os.access(self.cache, os.F_OK)):
            self.repair()
        return os.fsencode(f"{self.run}/{os.urandom(6).hex()}")

    def remove_later(self, path: bytes) -> None:
        """Removes a tree in the background, because some disks take minutes to free a large one.

        The call blocks only if several trees are already waiting.
        """
        self._removals.put([path])

    def finish_removing(self) -> None:
        self._removals.join()

    def _remove_in_background(self) -> None:
        while True:
            for path in self._removals.get():
                remove(path)
            self._removals.task_done()

    def close(self) -> None:
        """Clears `run` and unlocks the folder. Whatever is not removed in time is removed at the next start."""

        def clear() -> None:
            self.finish_removing()
            remove(os.fsencode(self.run))

        (clearing := threading.Thread(target=clear, daemon=True)).start()
        clearing.join(_CLOSE_SECONDS_MAX)
        self._lock.close()
