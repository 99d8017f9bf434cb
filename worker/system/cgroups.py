"""Reads the limits that a container or a systemd unit puts on this process, in either version of Linux's cgroups.

A limit may be set on the process's own cgroup or on any cgroup above it, so the lowest one counts.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_THIS_PROCESS = Path("/proc/self")


def cpu_limit(process: Path = _THIS_PROCESS) -> float | None:
    """Returns the limit in cores, which may be a fraction."""
    limits = []
    for folder in _folders(process, "cpu"):
        version_1 = [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
        quota, period = _text(folder / "cpu.max").split() or version_1
        # No limit is written as "max", or as -1.
        if quota.isdigit():
            limits.append(int(quota) / int(period))
    return min(limits, default=None)


def memory_limit(process: Path = _THIS_PROCESS) -> int | None:
    """Returns the limit in bytes. In version 1, "no limit" is a number far above any machine's memory."""
    limits = []
    for folder in _folders(process, "memory"):
        limits += [_text(folder / "memory.max"), _text(folder / "memory.limit_in_bytes")]
        # Version 1 also reports the limit of the cgroups that a container cannot see.
        limits += re.findall(r"(?m)^hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"))
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def oom_kill_counter(process: Path = _THIS_PROCESS, of_host: Path = Path("/proc/vmstat")) -> Path | None:
    """Finds the file that counts the kernel's kills for memory, in the narrowest cgroup that has one."""
    names = ("memory.events", "memory.oom_control")
    paths = [*(folder / name for folder in _folders(process, "memory") for name in names), of_host]
    return next((path for path in paths if oom_kills(os.fsencode(_text(path))) is not None), None)


def oom_kills(counter: bytes) -> int | None:
    """Reads the content of an `oom_kill_counter`."""
    match = re.search(rb"\noom_kill (\d+)", b"\n" + counter)
    return int(match[1]) if match else None


def _folders(process: Path, controller: str) -> Iterator[Path]:
    """Yields the folder of the process's cgroup, and the folders above it as far as they are mounted."""
    memberships = [line.split(":", 2) for line in _text(process / "cgroup").splitlines()]
    # Version 2 has one hierarchy, which names no controller.
    cgroups = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _text(process / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            top, mount_point = map(_unescaped, mount.split(" ")[3:5])
            own = cgroups.get("" if kind == "cgroup2" else controller)
            if own and own.is_relative_to(top) and ".." not in (below := own.relative_to(top)).parts:
                yield from (Path(mount_point, folder) for folder in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
