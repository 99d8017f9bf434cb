"""Compresses and decompresses zstd. Decompression uses bounded memory, whatever the sender claims."""

from collections.abc import Callable

import zstandard

from ..common.errors import BadRequest
from ..common.limits import MIB

WINDOW_BYTES_MAX = 128 * MIB


def compressor() -> zstandard.ZstdCompressor:
    """Returns a compressor, which only one thread at a time may use."""
    return zstandard.ZstdCompressor(level=1)


class _Sink:
    def __init__(self, take: Callable[[bytes], object], size: int) -> None:
        self._take, self._room = take, size

    def write(self, data: bytes) -> int:
        self._room -= len(data)
        if self._room < 0:
            raise BadRequest("the data decompresses to more than the size in its digest")
        self._take(data)
        return len(data)


class Decoder:
    """Decompresses one or more frames, and calls `take` with each piece. It refuses to produce more than `size`."""

    def __init__(self, take: Callable[[bytes], object], size: int) -> None:
        # Frames that decode to nothing must not go on for ever.
        self._input_room = 2 * size + MIB
        decompressor = zstandard.ZstdDecompressor(max_window_size=WINDOW_BYTES_MAX)
        self._writer = decompressor.stream_writer(_Sink(take, size), write_size=min(size + 1, MIB))

    def feed(self, data: bytes) -> None:
        self._input_room -= len(data)
        if self._input_room < 0:
            raise BadRequest("the compressed data is over twice the size in its digest")
        try:
            self._writer.write(data)
        except zstandard.ZstdError as error:
            raise BadRequest(f"the data is not valid zstd with a window of at most 128 MiB: {error}") from None


def decompress(data: bytes, size: int) -> bytes:
    pieces: list[bytes] = []
    Decoder(pieces.append, size).feed(data)
    return b"".join(pieces)
