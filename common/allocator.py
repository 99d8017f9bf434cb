"""Tunes the C library's memory allocator for a process that streams blobs."""

import ctypes
import os
import platform

from .limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_buffers() -> None:
    """glibc would give each 1 MiB piece of a stream back to the kernel, and fault the next one in afresh.

    Keeping the pieces makes the server take an upload about 1.35 times as fast, and a bot a download 1.2 times.
    Each arena keeps pieces of its own, and by default each thread gets an arena. So call this before starting threads.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        if "MALLOC_ARENA_MAX" not in os.environ:
            mallopt(_M_ARENA_MAX, 2)
