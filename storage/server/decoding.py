"""Decodes a compressed upload within the budget.

A zstd window can be as large as 128 MiB, and a few kilobytes can fill it. An upload whose window finds no room is
kept in a file as it was sent, and is decoded once its stream has ended. So a large window never waits for a client.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path

from ...common.budget import Room
from ..compression import FRAME_HEADER_BYTES_MAX, Decoder, largest_window
from .blobs.disk_io import disk_errors
from .blobs.sizes import CHUNK_BYTES

# A decoder's tables, its blocks and its output.
_DECODER_BYTES = 2 * CHUNK_BYTES


class UploadDecoder:
    """`live` is its room while the stream lasts, and `late` is its room afterwards. Use it from one task at a time."""

    def __init__(self, take: Callable[[bytes], None], size: int, folder: Path, live: Room, late: Room) -> None:
        self._decoder, self._size, self._live, self._late = Decoder(take, size), size, live, late
        self._window, self._tail = 0, b""
        self._file, self._is_put_off = folder / uuid.uuid4().hex, False

    async def feed(self, data: bytes) -> None:
        self._decoder.count_input(len(data))
        if self._window < self._size:
            seam = self._tail + data[:FRAME_HEADER_BYTES_MAX]
            self._window = min(max(self._window, largest_window(seam), largest_window(data)), self._size)
            self._tail = (self._tail + data[-FRAME_HEADER_BYTES_MAX:])[-FRAME_HEADER_BYTES_MAX:]
        self._is_put_off = self._is_put_off or not self._live.take(self._window + min(self._size, _DECODER_BYTES))
        await asyncio.to_thread(self._append if self._is_put_off else self._decoder.decode, data)

    async def catch_up(self) -> None:
        """Decodes what was put off. Nothing may be fed afterwards."""
        if self._is_put_off:
            await self._late.wait(self._window + min(self._size, _DECODER_BYTES))
            await asyncio.to_thread(self._decode_file)

    async def close(self) -> None:
        del self._decoder
        self._live.set(0)
        self._late.set(0)
        if self._is_put_off:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._file.unlink)

    def _append(self, data: bytes) -> None:
        with disk_errors():
            self._file.parent.mkdir(exist_ok=True)
            with self._file.open("ab") as file:
                file.write(data)

    def _decode_file(self) -> None:
        with disk_errors(), self._file.open("rb") as file:
            while data := file.read(CHUNK_BYTES):
                self._decoder.decode(data)
