"""Keeps the output of running jobs in files. A finished job's output is in the blob store instead.

Files of attempts that ended without a result (their bot was lost, or failed to launch them) stay until room is needed
or their job is pruned.
"""

import asyncio
import contextlib
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ....common.budget import SMALL_PIECE_BYTES
from ....common.limits import GIB, MIB

STREAM_BYTES_MAX = 64 * MIB
TOTAL_BYTES_MAX = GIB
FILES_MAX = 50_000


def _name(lease_id: str, stream: int) -> str:
    return f"{lease_id}.{'err' if stream else 'out'}"


def _scan(folder: Path) -> dict[str, int]:
    folder.mkdir(mode=0o700, exist_ok=True)
    files = sorted((entry.stat().st_mtime, entry.name, entry.stat().st_size) for entry in os.scandir(folder))
    return {name: size for _, name, size in files}


def _write(path: Path, offset: int, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(data)


def _read(path: Path, offset: int, size: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
    return b""


class LiveLogs:
    def __init__(self, folder: Path, sizes: dict[str, int]) -> None:
        self._folder = folder
        self._sizes = sizes  # The least recently written first.
        self._total = sum(sizes.values())
        self._thread = ThreadPoolExecutor(1, "live-logs")  # One, so that work on a file happens in order.

    @classmethod
    async def open(cls, folder: Path) -> "LiveLogs":
        return cls(folder, await asyncio.to_thread(_scan, folder))

    def size(self, lease_id: str, stream: int) -> int:
        return self._sizes.get(_name(lease_id, stream), 0)

    async def append(self, lease_id: str, stream: int, offset: int, data: bytes) -> bool:
        """Keeps the part of `data` that continues the file. Returns whether there is room for more."""
        name = _name(lease_id, stream)
        size = self._sizes.get(name, 0)
        if offset <= size and (data := data[size - offset :][: STREAM_BYTES_MAX - size]):
            self._sizes.pop(name, None)
            self._sizes[name] = size + len(data)
            self._total += len(data)
            while self._total > TOTAL_BYTES_MAX or len(self._sizes) > FILES_MAX:
                self._remove(next(iter(self._sizes)))
            try:
                await asyncio.shield(asyncio.wrap_future(self._thread.submit(_write, self._folder / name, size, data)))
            except OSError as error:
                self._remove(name)
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                return False
        return self._sizes.get(name, 0) < STREAM_BYTES_MAX

    async def read(self, lease_id: str, stream: int, offset: int) -> bytes:
        size = min(self.size(lease_id, stream) - offset, SMALL_PIECE_BYTES)
        if size <= 0:
            return b""
        return await asyncio.wrap_future(
            self._thread.submit(_read, self._folder / _name(lease_id, stream), offset, size)
        )

    def discard(self, lease_id: str) -> None:
        if self._sizes:
            self._remove(_name(lease_id, 0))
            self._remove(_name(lease_id, 1))

    def _remove(self, name: str) -> None:
        if name in self._sizes:
            self._total -= self._sizes.pop(name)
            self._thread.submit((self._folder / name).unlink, missing_ok=True)
