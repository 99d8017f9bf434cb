"""Passes work to and from other threads, in ways that Ctrl-C cannot leave half done.

Python raises `KeyboardInterrupt` between any two steps of the main thread. `threading`, `queue.Queue` and grpc take
their locks in Python, so a lock can stay taken for ever. This module uses only operations that are a single step.
"""

import _thread
import contextlib
import errno
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from ..common.errors import SetupError

T = TypeVar("T")

# A signal that comes just before a wait begins, or goes to another thread, is noticed only when the wait ends.
SIGNAL_CHECK_SECONDS = 0.2


def start(work: Callable[[], object]) -> None:
    """Runs `work` on a daemon thread."""
    if not try_to_start(work):
        cause = OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        raise SetupError("cannot start a thread: the program is ending, or has too many") from cause


def try_to_start(work: Callable[[], object]) -> bool:
    if sys.is_finalizing():
        return False
    if not _is_main():
        return _start_listed(work)
    # A bare thread starts in one step, but `threading` would list it for ever once the work had used that module.
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(lambda: _start_listed(work) or work(), ())
        return True
    return False


def _start_listed(work: Callable[[], object]) -> bool:
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=work, name="matchyard", daemon=True).start()
        return True
    return False


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def shielded(work: Callable[[], T]) -> T:
    """Runs `work` and returns its result. Ctrl-C ends the wait for it, but never interrupts the work itself."""
    if not _is_main():
        return work()
    outcome: Mailbox[T] = Mailbox(1)

    def run() -> None:
        try:
            outcome.put(work())
        except BaseException as error:
            outcome.put(error)

    return outcome.take() if try_to_start(run) else work()


class Wakeup:
    """Wakes one waiting thread. Unlike an `Event`, it may be set from a signal handler."""

    def __init__(self) -> None:
        # A SimpleQueue will not do: in CPython 3.11, its `get` waits for ever if the timeout runs out as it begins.
        self._lock = _thread.allocate_lock()
        self._lock.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # It was set already.
            self._lock.release()

    def wait(self, seconds: float = SIGNAL_CHECK_SECONDS) -> None:
        """Waits until it is set, and clears it. This may return early, so the caller has to check its condition."""
        self._lock.acquire(timeout=min(seconds, SIGNAL_CHECK_SECONDS))


class Mailbox(Generic[T]):
    """A bounded queue with one reader, which may be the main thread."""

    def __init__(self, size: int) -> None:
        self.is_closed = False
        self._items: deque[T | BaseException] = deque()
        self._wakeup = Wakeup()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(size):
            self._room.put(None)

    def put(self, letter: T | BaseException) -> None:
        """Waits for room, unless the mailbox is closed."""
        self._room.get()
        if self.is_closed:
            self._room.put(None)  # This lets the next waiting writer go too.
        else:
            self._deliver(letter)

    def take(self) -> T:
        """Waits for the next item and returns it, or raises it if it is an exception."""
        while not self._items:
            self._wakeup.wait()
        letter = self._items.popleft()
        self._room.put(None)
        if isinstance(letter, BaseException):
            raise letter
        return letter

    def close(self, last: T | None = None) -> None:
        """Releases every waiting writer. `last` is delivered to a reader that may still be waiting."""
        self.is_closed = True
        self._room.put(None)
        if last is not None:
            self._deliver(last)

    def _deliver(self, letter: T | BaseException) -> None:
        self._items.append(letter)
        self._wakeup.set()
