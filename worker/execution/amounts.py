"""Lets a command see the resources that its action stated, in the ways that need no privileges."""

import contextlib
import math
import os
import random
import re
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

import psutil

from ...common.limits import MIB
from ...common.needs.run_settings import RunSettings
from ...common.needs.vocabulary import CPU, RESOURCE_PREFIX

_JAVA_OPTIONS = b"JAVA_TOOL_OPTIONS"
# A JVM needs about this much beside its heap.
_JAVA_OVERHEAD_BYTES = 256 * MIB
# How busy each core is gets measured over at least this long.
LOAD_SECONDS = 1.0


def with_amounts(settings: RunSettings, env: Mapping[bytes, bytes], *, is_whole: bool = True) -> dict[bytes, bytes]:
    """Returns the command's variables, which are `env`, with those that tell it the amounts.

    Unless that `is_whole`, the command gets others from its image, which must not be replaced.
    """
    variables = dict(env)
    for key, amount in settings.amounts:
        name = re.sub(rb"\W", b"_", key.removeprefix(RESOURCE_PREFIX).encode().upper())
        variables[b"MATCHYARD_RESOURCE_" + name] = f"{amount.normalize():f}".encode()
    own = env.get(_JAVA_OPTIONS, None if is_whole else b"")
    if settings.memory_bytes and own != b"":
        # Of two equal options, a JVM takes the later one.
        variables[_JAVA_OPTIONS] = (b"%s %s" % (_heap_options(settings.memory_bytes), own or b"")).strip()
    elif settings.memory_bytes and is_whole:
        # The action has declined the options. A JVM would still print that it has picked up an empty variable.
        del variables[_JAVA_OPTIONS]
    return variables


def _heap_options(memory_bytes: int) -> bytes:
    """Lets a JVM's heap have most of the memory, so that a program which fits under the cap also fits in its heap.

    A JVM takes a quarter of MaxRAM. MaxRAMPercentage would be more direct, but an early Java 8 refuses that option.
    """
    heap = max(memory_bytes // 2, min(memory_bytes * 3 // 4, memory_bytes - _JAVA_OVERHEAD_BYTES))
    return b"-XX:MaxRAM=%d -XX:ErgoHeapSizeLimit=%d" % (4 * heap, heap)


class Cores:
    """Chooses the cores to which a command is confined, so that commands do not crowd onto the same ones.

    It is thread-safe.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: Counter[int] = Counter()
        self._idle_seconds: list[float] = []
        self._busy: set[int] = set()
        self._looked_at = -math.inf

    @contextlib.contextmanager
    def lend(self, settings: RunSettings) -> Iterator[tuple[int, ...]]:
        """Supplies as many cores as the action stated, rounded up, or none if it is not to be confined."""
        number = math.ceil(dict(settings.amounts).get(CPU, 0))
        if not number or sys.platform != "linux" or number >= len(usable := os.sched_getaffinity(0)):
            yield ()
            return
        claims = contextlib.ExitStack()
        with self._lock:
            self._look_at_load()
            # A bot in another container sees no claims. Its commands show as load, and chance parts the rest.
            ranked = sorted(usable, key=lambda core: (self._commands[core], core in self._busy, random.random()))
            free = list(islice((core for core in ranked if not self._commands[core] and _claim(core, claims)), number))
            self._commands.update(cores := tuple(dict.fromkeys(free + ranked))[:number])
        try:
            yield cores
        finally:
            with self._lock:
                self._commands.subtract(cores)
                claims.close()

    def _look_at_load(self) -> None:
        if (seconds := time.monotonic() - self._looked_at) >= LOAD_SECONDS:
            before, self._idle_seconds = self._idle_seconds, [times.idle for times in psutil.cpu_times(percpu=True)]
            pairs = enumerate(zip(before, self._idle_seconds, strict=False))
            self._busy = {core for core, (then, now) in pairs if now - then < seconds / 2}
            self._looked_at = time.monotonic()


def _claim(core: int, claims: contextlib.ExitStack) -> bool:
    """Tells the host's other bots that the core is taken, unless one of them has said so first.

    The claim is the name of a socket that never listens. That needs no shared folder, and ends with its process.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
        attempt.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0matchyard-core-{core}")
        claims.push(attempt.pop_all())
        return True
    return False
