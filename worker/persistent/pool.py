"""Decides which actions get a worker, and which workers stay alive."""

import contextlib
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from ...common.lru import LruCache
from ...common.text import clip
from ...common.units import format_duration
from ..checked_action import CheckedAction
from ..execution.executor import Executor
from ..execution.launching_executor import LaunchingExecutor
from ..execution.selection import Executors
from ..inputs.directories import InputTree
from ..inputs.disk_budget import DiskBudget, Store
from ..inputs.kept_trees import KeptTrees
from ..session.held_lease import HeldLease
from ..session.host_properties import memory_bytes
from ..settings import Settings
from ..system.work_folder import WorkDir
from .failures import NeedsPlainRun, WorkerDied, WorkerFailed
from .framing import FRAMINGS
from .requests import start_arguments, tools_of
from .worker import Worker, WorkerKind

log = logging.getLogger(__name__)

# After a worker has failed, its kind gets plain runs for this long.
BACK_OFF_SECONDS = 300.0
CHECK_SECONDS = 1.0
_FAILURES_REMEMBERED_MAX = 1000


class WorkerPool:
    """It is thread-safe. Any thread may call `on_change`, when `warm_keys` may have changed."""

    def __init__(
        self,
        settings: Settings,
        work_dir: WorkDir,
        budget: DiskBudget,
        trees: KeptTrees,
        executors: Executors,
        on_change: Callable[[], None],
    ) -> None:
        self._settings, self._work_dir, self._budget = settings, work_dir, budget
        self._trees, self._executors, self._on_change = trees, executors, on_change
        given = settings.persistent_worker_memory
        self._memory_bytes_max = memory_bytes() // 4 if given is None else given
        self._lock = threading.Lock()
        self._busy: set[Worker] = set()
        # This has the time since which each is idle. The most recently used comes last.
        self._idle: dict[Worker, float] = {}
        # This has the time and the cause, by the hash of the kind. The kind itself may list thousands of tools.
        self._failures: LruCache[int, tuple[float, str]] = LruCache(_FAILURES_REMEMBERED_MAX)
        budget.register(Store.WORKER_TREES, self._retire_oldest)

    @contextlib.contextmanager
    def lend(self, lease: HeldLease, action: CheckedAction, inputs: InputTree, executor: Executor) -> Iterator[Worker]:
        """Supplies a worker for a lease that has a `worker_key`, or raises `NeedsPlainRun`."""
        if not (isinstance(executor, LaunchingExecutor) and executor.keeps_workers):
            raise NeedsPlainRun("the rootfs sandbox and image wrappers keep no workers")
        worker, is_new = self._take(self._kind_of(lease, action, inputs, executor), executor)
        try:
            if is_new:
                self._on_change()
                if executor.image:
                    worker.holdings.enter_context(self._executors.open(executor.image.name, lease.image_key, lease))
            yield worker
        except WorkerFailed as failure:
            # A worker that has served before and then dies has cost little, and the next one will serve too.
            if not (isinstance(failure, WorkerDied) and worker.requests > 1):
                with self._lock:
                    self._failures.put(hash(worker.kind), (time.monotonic(), str(failure)))
            log.warning("%s, so the action runs without one", failure, extra=lease.log_fields)
            raise
        finally:
            self._give_back(worker)

    def warm_keys(self) -> list[str]:
        """A busy worker counts too, so that the bot's description does not change with every action."""
        with self._lock:
            return [worker.kind.key for worker in (*self._busy, *self._idle)]

    def retire_unused(self) -> None:
        """Ends the workers that have been idle for too long, or have died. Call it every `CHECK_SECONDS`."""
        too_old = time.monotonic() - self._settings.persistent_worker_idle
        with self._lock:
            unused = [worker for worker, since in self._idle.items() if since < too_old or not worker.is_fit]
            for worker in unused:
                self._remove_idle(worker)
        for worker in unused:
            self._retire(worker)

    def close(self) -> None:
        while self._retire_oldest():
            pass

    def _kind_of(self, lease: HeldLease, action: CheckedAction, inputs: InputTree, executor: Executor) -> WorkerKind:
        if lease.devices or action.settings.secrets:
            raise NeedsPlainRun("a job with devices or secrets gets no worker")
        if (protocol := lease.worker_protocol.lower() or "proto") not in FRAMINGS:
            raise NeedsPlainRun(f"persistentWorkerProtocol is '{clip(protocol)}', and has to be proto or json")
        arguments = start_arguments(action.arguments)
        return WorkerKind(
            key=lease.worker_key,
            protocol=protocol,
            arguments=tuple(arguments),
            env=frozenset(action.env.items()),
            working_directory=action.working_directory,
            tools=tools_of(inputs, action.working_directory, arguments),
            settings=action.settings,
            pulled_image=executor.image.name if executor.image else "",
            hidden_files=tuple(map(_identity_of, self._settings.private_paths())),
        )

    def _take(self, kind: WorkerKind, executor: LaunchingExecutor) -> tuple[Worker, bool]:
        """Returns an idle worker of that kind or else a new one, and whether it is new."""
        displaced = None
        with self._lock:
            failure = self._failures.peek(hash(kind))
            if failure and (age := time.monotonic() - failure[0]) < BACK_OFF_SECONDS:
                raise NeedsPlainRun(f"such a worker failed {format_duration(age)} before: {failure[1]}")
            if worker := next((worker for worker in reversed(self._idle) if worker.kind == kind), None):
                self._busy.add(self._remove_idle(worker))
                return worker, False
            if len(self._busy) >= self._settings.persistent_workers:
                raise NeedsPlainRun("all of the bot's workers were busy")
            if len(self._busy) + len(self._idle) >= self._settings.persistent_workers:
                displaced = self._remove_idle(next(iter(self._idle)))
            self._busy.add(worker := Worker(kind, executor, self._work_dir, self._trees))
        if displaced:
            self._retire(displaced)
        return worker, True

    def _give_back(self, worker: Worker) -> None:
        is_kept = (
            worker.memory_bytes <= self._memory_bytes_max
            and worker.tidy()
            and self._budget.reserve(Store.WORKER_TREES, worker.disk_bytes)
        )
        try:
            if not is_kept:
                worker.close()
        finally:
            with self._lock:
                self._busy.remove(worker)
                if is_kept:
                    self._idle[worker] = time.monotonic()
        if not is_kept:
            self._on_change()
        while self._idle_memory_bytes() > self._memory_bytes_max and self._retire_oldest():
            pass

    def _idle_memory_bytes(self) -> int:
        with self._lock:
            return sum(worker.memory_bytes for worker in self._idle)

    def _remove_idle(self, worker: Worker) -> Worker:
        """The caller holds the lock."""
        del self._idle[worker]
        self._budget.release(Store.WORKER_TREES, worker.disk_bytes)
        return worker

    def _retire_oldest(self) -> bool:
        with self._lock:
            if not self._idle:
                return False
            worker = self._remove_idle(next(iter(self._idle)))
        self._retire(worker)
        return True

    def _retire(self, worker: Worker) -> None:
        worker.close()
        self._on_change()


def _identity_of(path: Path) -> Hashable:
    """It changes when the file or folder is replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, None if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns
