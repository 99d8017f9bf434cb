"""Compresses and decompresses zstd. Decompression uses bounded memory, whatever the sender claims."""

import contextlib
from collections.abc import Callable

import zstandard

from ..common.errors import BadRequest
from ..common.limits import MIB

WINDOW_BYTES_MAX = 128 * MIB
FRAME_HEADER_BYTES_MAX = 18
_HEADERS_READ_MAX = 1000


def compressor() -> zstandard.ZstdCompressor:
    """Returns a compressor, which only one thread at a time may use."""
    return zstandard.ZstdCompressor(level=1)


def small_compressor() -> zstandard.ZstdCompressor:
    """Returns one that compresses less well, and that takes a fifth of the memory for a stream."""
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=15, hash_log=13, write_content_size=1)
    return zstandard.ZstdCompressor(compression_params=parameters)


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
        self.count_input(len(data))
        self.decode(data)

    def count_input(self, size: int) -> None:
        self._input_room -= size
        if self._input_room < 0:
            raise BadRequest("the compressed data is over twice the size in its digest")

    def decode(self, data: bytes) -> None:
        """Decodes data that has been counted already."""
        try:
            self._writer.write(data)
        except zstandard.ZstdError as error:
            raise BadRequest(f"the data is not valid zstd with a window of at most 128 MiB: {error}") from None


def largest_window(data: bytes) -> int:
    """Returns the largest window that a frame header in `data` asks for. Bytes that only look like one count too."""
    window, at = 0, -1
    for _ in range(_HEADERS_READ_MAX):
        if (at := data.find(zstandard.FRAME_HEADER, at + 1)) < 0:
            return min(window, WINDOW_BYTES_MAX)
        with contextlib.suppress(zstandard.ZstdError):
            window = max(window, zstandard.get_frame_parameters(data[at : at + FRAME_HEADER_BYTES_MAX]).window_size)
    return WINDOW_BYTES_MAX


def decompress(data: bytes, size: int) -> bytes:
    pieces: list[bytes] = []
    Decoder(pieces.append, size).feed(data)
    return b"".join(pieces)
