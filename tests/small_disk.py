"""A small disk of a test's own, which can really fill up, run out of inodes or turn read-only."""

import contextlib
import errno
import itertools
import shutil
import subprocess
from pathlib import Path

from matchyard.common.limits import MIB
from tests.harness import lacking, program


class SmallDisk:
    """Mounts a tmpfs at `path`. Mount it at `farm.folder / "server"` or `farm.folder / "bot-ID"` before they start."""

    def __init__(self, path, size=64 * MIB, inodes=10_000):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self._ballast = self.path / "ballast"
        mount = [program("mount"), "-t", "tmpfs", "-o", f"size={size},nr_inodes={inodes}", "none", self.path]
        if subprocess.run(mount, capture_output=True).returncode:
            lacking("mounting a tmpfs is not allowed here: run as root")

    def fill(self):
        """Leaves no byte free. Call it again to take what has been freed since."""
        self._ballast.mkdir(exist_ok=True)
        with _until_full(), (self._ballast / "bytes").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(MIB))

    def use_up_inodes(self):
        self._ballast.mkdir(exist_ok=True)
        with _until_full():
            for number in itertools.count():
                (self._ballast / str(number)).touch()

    def free(self):
        """Undoes `fill` and `use_up_inodes`."""
        shutil.rmtree(self._ballast)

    def set_read_only(self, is_read_only):
        """Linux refuses to make it read-only while any file on it is open for writing."""
        subprocess.run(["mount", "-o", "remount,ro" if is_read_only else "remount,rw", self.path], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
