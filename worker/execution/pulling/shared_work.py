"""Lets many leases wait for one pull, which has a thread of its own so that it outlasts any one of them."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ....common.errors import Aborted
from ....common.needs.image_names import ImageName
from ..images import Waiter

T = TypeVar("T")

# For this long after a failure, its answer is given again. So the number of slots does not multiply the requests.
FAILURE_KEPT_SECONDS = 2.0
_CHECK_SECONDS = 0.1


class Task(Generic[T]):
    value: T

    def __init__(self, standing: str, *, is_retry: bool) -> None:
        self._standing = standing
        # Until a new try gets somewhere, leases go on showing why the last one failed.
        self.holdup = "" if is_retry else standing
        self.waiters = 0
        self.is_abandoned = False
        self.error: Exception | None = None
        self.ended = threading.Event()
        self.ended_at = 0.0

    def check(self) -> None:
        if self.is_abandoned:
            raise Aborted("no action waits for the image any more")

    def report(self, text: str) -> None:
        self.holdup = f"{self._standing} ({text})"


class SharedWork(Generic[T]):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._lock = threading.Lock()
        self._tasks: dict[ImageName, Task[T]] = {}

    def names(self) -> list[ImageName]:
        """Those that are being worked on, but for retries that have got nowhere yet."""
        with self._lock:
            return [name for name, task in self._tasks.items() if task.holdup and not task.ended_at]

    def run(self, name: ImageName, work: Callable[[Task[T]], T], waiter: Waiter) -> T:
        """Starts `work`, unless it is running for that name, and waits for it. It stops when nobody waits."""
        task = self._join(name, work)
        try:
            while not task.ended.wait(_CHECK_SECONDS):
                waiter.check()
                if task.holdup and task.holdup != waiter.holdup:
                    waiter.set_holdup(task.holdup)
        finally:
            with self._lock:
                task.waiters -= 1
                if not (task.waiters or task.ended_at):
                    task.is_abandoned = True
                    del self._tasks[name]
        if task.error:
            raise task.error.with_traceback(None)
        return task.value

    def _join(self, name: ImageName, work: Callable[[Task[T]], T]) -> Task[T]:
        with self._lock:
            last, oldest = self._tasks.get(name), time.monotonic() - FAILURE_KEPT_SECONDS
            self._tasks = {key: task for key, task in self._tasks.items() if not 0 < task.ended_at < oldest}
            if (task := self._tasks.get(name)) is None:
                is_retry = bool(last and last.ended_at > oldest - 5 * FAILURE_KEPT_SECONDS)
                task = Task(f"the bot is pulling the image {name}", is_retry=is_retry)
                threading.Thread(target=self._work, args=(name, task, work), name="pull", daemon=True).start()
                self._tasks[name] = task
            task.waiters += 1
        self._on_change()
        return task

    def _work(self, name: ImageName, task: Task[T], work: Callable[[Task[T]], T]) -> None:
        try:
            task.value = work(task)
        except Exception as error:
            task.error = error
        with self._lock:
            task.ended_at = time.monotonic()
            if not (task.error or task.is_abandoned):
                del self._tasks[name]
        task.ended.set()
        self._on_change()
