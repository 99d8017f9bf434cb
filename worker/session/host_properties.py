"""Detects the host's properties, such as its system, processor and memory. The operator's `-w` replaces any of them."""

import contextlib
import math
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from ...common.needs.vocabulary import CPU, IMAGE, MEMORY, SECRET, Vocabulary
from ...protos import dialect
from ..settings import Pairs, Settings
from ..system import cgroups

_SYSTEMS = {"darwin": "macos"}
_MACHINES = {
    "x86_64": "x86-64",
    "amd64": "x86-64",
    "i386": "x86-32",
    "i686": "x86-32",
    "aarch64": "arm-a64",
    "arm64": "arm-a64",
    "armv7l": "arm-a32",
    "ppc64le": "power-isa-le",
    "ppc64": "power-isa-be",
    "riscv64": "rv64g",
}
# This maps the processor's flags to the REAPI lexicon's names, or to names in the same style.
_EXTENSIONS = {
    "sse4_2": "x86-sse4.2",
    "sse4.2": "x86-sse4.2",
    "avx": "x86-avx",
    "avx1.0": "x86-avx",
    "avx2": "x86-avx2",
    "avx512f": "x86-avx-512",
    "asimd": "arm-neon",
    "neon": "arm-neon",
    "sve": "arm-sve",
    "sve2": "arm-sve2",
    "vfpv3": "arm-vfpv3",
    "vfpv4": "arm-vfpv4",
}


def cores() -> int:
    """Counts the cores that the bot may run on. If its cgroup's quota is less, that is rounded up and used instead."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(usable, math.ceil(cgroups.cpu_limit() or usable))


def memory_bytes() -> int:
    """Returns the machine's memory, or the cgroup's limit if that is less."""
    total = int(psutil.virtual_memory().total)
    return min(total, cgroups.memory_limit() or total)


def _processor_flags() -> list[str]:
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            query = ["/usr/sbin/sysctl", "-in", "machdep.cpu.features", "machdep.cpu.leaf7_features"]
            flags = subprocess.run(query, capture_output=True, text=True).stdout.lower().split()
            return ["neon"] if platform.machine() == "arm64" else flags
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return line.partition(":")[2].split()
    return []


def host_properties(settings: Settings) -> Pairs:
    system, machine = platform.system().lower(), platform.machine().lower()
    extensions = sorted({_EXTENSIONS[flag] for flag in _processor_flags() if flag in _EXTENSIONS})
    detected = {
        "os": [_SYSTEMS.get(system, system)],
        "isa": [_MACHINES.get(machine, machine), *extensions],
        CPU: [str(cores())],
        MEMORY: [str(memory_bytes())],
        IMAGE: [*settings.image_folders, *settings.image_wrappers],
        SECRET: list(settings.secrets),
    }
    replaced = {Vocabulary().key(key) for key, _ in settings.properties}
    pairs = [(key, value) for key, values in detected.items() if key not in replaced for value in values]
    if not settings.allow_network:
        pairs.append((dialect.NETWORK, dialect.NETWORK_FORBIDDEN))
    return list(dict.fromkeys([*pairs, *settings.properties]))
