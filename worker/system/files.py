"""The file operations that every part of the bot needs: creating, copying, removing and detecting changes."""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import stat
import sys
import time
import uuid
from collections.abc import Callable
from operator import attrgetter

from ...common.limits import GIB, MIB

log = logging.getLogger(__name__)

# This is far enough under every system's limit on a path that one more name always fits.
_PATH_BYTES_MAX = 700
_BLOCK_BYTES = 4096
_CLOCK_TICK_SECONDS_MAX = 0.02
_FS_IOC_GETFLAGS = 0x80086601
# ext4 changes these itself as a folder grows: whether it has an index, extents, or its entries inline.
_LAYOUT_FLAGS = 0x1000 | 0x80000 | 0x10000000

# A stamp shows whether a file has changed. Any write, chmod, link or rename moves the ctime, and no program can set it
# back.
Stamp = tuple[int, int, int]


stamp_of: Callable[[os.stat_result], Stamp] = attrgetter("st_ctime_ns", "st_ino", "st_size")


def stamps_show_every_write(path: bytes) -> bool:
    """Tests on a new file at `path` whether its stamp changes with a write through a memory mapping.

    On some file systems, such as tmpfs, it does not.
    """
    try:
        write_file(path, b"0")
        before = stamp_of(os.lstat(path))
        time.sleep(_CLOCK_TICK_SECONDS_MAX)
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
            pages[0] += 1
        return stamp_of(os.lstat(path)) != before
    except OSError:
        return False
    finally:
        remove(path)


def folder_attributes(path: bytes) -> object:
    """Returns everything about a folder that new files in it could inherit, or None if it is not a folder."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if not stat.S_ISDIR(status.st_mode):
        return None
    more: dict[str, object] = {}
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            for name in os.listxattr(path):
                more[name] = os.getxattr(path, name)
        with contextlib.suppress(OSError):
            more["flags"] = _chattr_flags(path)
    return status.st_mode, status.st_uid, status.st_gid, getattr(status, "st_flags", 0), more


def _chattr_flags(folder: bytes) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(8))[:4], sys.byteorder) & ~_LAYOUT_FLAGS
    finally:
        os.close(descriptor)


def footprint(size: int) -> int:
    """Returns how much disk space a file of this size takes."""
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def remove(path: bytes) -> bool:
    """Deletes whatever is at `path`, however deep or unreadable, and follows no symlink.

    It never raises, and returns whether the path has gone.
    """
    try:
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            _remove_folder(path, os.lstat(os.path.dirname(path)).st_dev)
        else:
            os.unlink(path)
    except OSError as error:
        if os.path.lexists(path):
            log.warning("cannot remove %s: %s", os.fsdecode(error.filename or path), error.strerror)
            return False
    return True


def _remove_folder(top: bytes, device: int) -> None:
    folders = [top]
    for index, folder in enumerate(folders):
        status = os.lstat(folder)
        if status.st_dev != device and os.path.ismount(folder):
            raise OSError(errno.EBUSY, "something is mounted there", folder)
        if status.st_mode & 0o700 != 0o700:
            os.chmod(folder, 0o700)
        if index and len(folder) > _PATH_BYTES_MAX:
            folders[index] = top + b"/" + uuid.uuid4().hex.encode()
            os.rename(folder, folders[index])
        with os.scandir(folders[index]) as entries:
            for entry in list(entries):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    os.unlink(entry.path)
    for folder in reversed(folders):
        os.rmdir(folder)


def create(path: bytes, mode: int = 0o600) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def write_all(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, data[written:])


def write_file(path: bytes, data: bytes) -> None:
    descriptor = create(path)
    try:
        write_all(descriptor, data)
    finally:
        os.close(descriptor)


def copy(source: int, target: int, size: int) -> None:
    """Copies `size` bytes from the start of `source`.

    With `copy_file_range`, XFS and Btrfs share the blocks between the two files, which saves disk space. On ext4 it
    takes the same CPU time as the plain copy.
    """
    offset = 0
    if hasattr(os, "copy_file_range"):
        # If the error is anything but a lack of support, the plain copy below raises it again.
        with contextlib.suppress(OSError):
            while offset < size and (copied := os.copy_file_range(source, target, min(size - offset, GIB), offset)):
                offset += copied
    while offset < size:
        if not (data := os.pread(source, min(size - offset, MIB), offset)):
            raise OSError(errno.EIO, "a file became shorter while it was being copied")
        write_all(target, data)
        offset += len(data)
