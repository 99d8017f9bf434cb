"""The settings for glibc's allocator, as `malloc_stats` shows them."""

import platform
import subprocess
import sys

import pytest

ALLOCATING_THREADS = """
import ctypes, threading
from matchyard.common.allocator import keep_freed_buffers

keep_freed_buffers()
all_allocated = threading.Barrier(6)
threads = [threading.Thread(target=lambda: (bytes(10_000), all_allocated.wait())) for _ in range(6)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has arenas")
@pytest.mark.parametrize(("env", "arenas"), [({}, 2), ({"MALLOC_ARENA_MAX": "4"}, 4)])
def test_threads_share_two_arenas_unless_the_operator_names_a_number(env, arenas):
    command = [sys.executable, "-c", ALLOCATING_THREADS]
    statistics = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    assert statistics.count("Arena ") == arenas
