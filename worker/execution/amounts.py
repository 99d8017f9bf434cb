"""Lets a command see the resources that its action stated, in the ways that need no privileges."""

import contextlib
import math
import os
import random
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import psutil

from ...common.needs.run_settings import RunSettings
from ...common.needs.vocabulary import CPU, RESOURCE_PREFIX

_JAVA_OPTIONS = b"JAVA_TOOL_OPTIONS"
# How busy each core is gets measured over at least this long.
LOAD_SECONDS = 1.0


def amount_variables(settings: RunSettings, env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Returns the variables to add to the command's own, which are `env`."""
    variables = {}
    for key, amount in settings.amounts:
        name = re.sub(rb"\W", b"_", key.removeprefix(RESOURCE_PREFIX).encode().upper())
        variables[b"MATCHYARD_RESOURCE_" + name] = f"{amount.normalize():f}".encode()
    if settings.memory_bytes and env.get(_JAVA_OPTIONS) != b"":
        # A JVM sizes its heap by the host's memory, or by a cgroup's. Of two equal options, it takes the later one.
        variables[_JAVA_OPTIONS] = (b"-XX:MaxRAM=%d %s" % (settings.memory_bytes, env.get(_JAVA_OPTIONS, b""))).strip()
    return variables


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
        with self._lock:
            self._look_at_load()
            # Other bots on the host choose too. Their commands show as load, and chance parts those that start at once.
            ranked = sorted(usable, key=lambda core: (self._commands[core], core in self._busy, random.random()))
            self._commands.update(cores := tuple(ranked[:number]))
        try:
            yield cores
        finally:
            with self._lock:
                self._commands.subtract(cores)

    def _look_at_load(self) -> None:
        if (seconds := time.monotonic() - self._looked_at) >= LOAD_SECONDS:
            before, self._idle_seconds = self._idle_seconds, [times.idle for times in psutil.cpu_times(percpu=True)]
            pairs = enumerate(zip(before, self._idle_seconds, strict=False))
            self._busy = {core for core, (then, now) in pairs if now - then < seconds / 2}
            self._looked_at = time.monotonic()
