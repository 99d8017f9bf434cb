"""Takes one lease from start to end.

The runner fetches the action, stages its inputs, borrows its devices, hands the command to an executor, and delivers
the outputs. It also decides which status a failure gets, and so whether the server tries the job again.
"""

import contextlib
import dataclasses
import errno
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from google.rpc import status_pb2

from ..client.blobs import Blobs
from ..client.connection import Connection
from ..common.errors import BadRequest, Code, MatchyardError, NotReady, Unavailable
from ..common.limits import MESSAGE_BYTES_MAX, MIB
from ..common.text import clip
from ..common.units import format_duration, format_size
from ..protos import dialect, jobs_pb2
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import FUNCTIONS_BY_NAME, Digest, MissingBlobs
from .checked_action import CheckedAction, check_action
from .devices.attached import AttachedDevices, DeviceLoan
from .execution.amounts import Cores, with_amounts
from .execution.executor import Cause, DeviceAccess, Ending, Executor, Limits, Run
from .execution.kernel_kills import KernelKills
from .execution.selection import Executors
from .execution.xcode import Xcodes
from .inputs.added_folders import with_folders
from .inputs.blob_cache import BlobCache
from .inputs.directories import DirectoryCache, InputTree
from .inputs.disk_budget import DiskBudget
from .inputs.kept_trees import KeptTrees
from .inputs.lease_blobs import LeaseBlobs
from .outputs.collector import Printed
from .outputs.declared import declared_outputs, folders_within, make_folder, make_parents
from .outputs.delivery import Delivery, Produced
from .outputs.live_logs import LiveLogs
from .persistent.failures import NeedsPlainRun
from .persistent.pool import WorkerPool
from .persistent.worker import Worker
from .secret_variables import secret_variables
from .self_test import SelfTest
from .session.health import Health
from .session.held_lease import HeldLease, Stopped, hand_back, not_run, status
from .session.waiting import wait_out
from .settings import Settings
from .system import files
from .system.scratch_folders import ScratchFolders
from .system.shortages import DISK_FULL, check_room, shortage_behind
from .system.tree_paths import shown
from .system.work_folder import WorkDir

log = logging.getLogger(__name__)
T = TypeVar("T")

# A lease waits this long for a blob store or a registry that is unavailable, and is then handed back.
OUTAGE_SECONDS_MAX = 600.0
_FINAL_CODES = (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION)


class _Task(NamedTuple):
    """A lease whose action has been read and admitted. `result` is filled in as the work goes on."""

    lease: HeldLease
    action: CheckedAction
    inputs: InputTree
    blobs: Blobs
    executor: Executor
    result: re_pb.ActionResult


class Runner:
    """One runner serves all slots. Each slot's thread calls `run`."""

    def __init__(
        self,
        settings: Settings,
        work_dir: WorkDir,
        disk_budget: DiskBudget,
        cas: Connection,
        executors: Executors,
        devices: AttachedDevices,
        live_logs: LiveLogs,
        health: Health,
        on_warmth_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._work_dir = work_dir
        self._cas = cas
        self._devices = devices
        self._live_logs = live_logs
        self._executors = executors
        self._disk_budget = disk_budget
        self._cache = BlobCache(work_dir.cache, self._disk_budget)
        self._kept_trees = KeptTrees(work_dir, self._disk_budget, self._cache, settings.slots)
        self._directories = DirectoryCache()
        self._scratch_folders = ScratchFolders(work_dir)
        self._xcodes = Xcodes()
        self._cores = Cores()
        self._kernel_kills = KernelKills()
        self.workers: WorkerPool | None = None
        if settings.persistent_workers:
            self.workers = WorkerPool(settings, work_dir, disk_budget, self._kept_trees, executors, on_warmth_change)
        self.self_test = SelfTest(work_dir, executors.default, self._disk_budget.free_disk, health)

    def warm_keys(self) -> list[str]:
        return self._executors.warm_keys() + (self.workers.warm_keys() if self.workers else [])

    def run(self, lease: HeldLease) -> None:
        """Works on the lease, and always ends by giving it a report."""
        result = re_pb.ActionResult()
        times = result.execution_metadata
        times.worker = self._settings.id
        times.worker_start_timestamp.FromNanoseconds(time.time_ns())
        repairs = self._work_dir.repairs
        try:
            lease.check()
            with contextlib.ExitStack() as cleanup:
                outcome = not_run() if self._settings.dummy else self._work(lease, result, cleanup)
        except Stopped:
            assert lease.stop_status is not None
            outcome = lease.stop_status
        except Exception as error:
            failure = self._status_of(error, lease, repairs)
            outcome = lease.stop_status or failure
        times.worker_completed_timestamp.FromNanoseconds(time.time_ns())
        if outcome.code == Code.OK:
            log.debug("exit code %d", result.exit_code, extra=lease.log_fields)
        elif not lease.is_withdrawn:
            log.info("%s: %s", Code(outcome.code).name, outcome.message, extra=lease.log_fields)
        has_result = outcome.code == Code.OK or times.HasField("output_upload_completed_timestamp")
        lease.finish(outcome, result if has_result else None)

    def _status_of(self, error: Exception, lease: HeldLease, repairs: int) -> status_pb2.Status:
        """Chooses the status for a failure, once the job's own files have gone. `repairs` is the count at its start.

        A code that ends the job is used only if the action is at fault. If the bot or the moment is at fault, a job
        whose command has not started is handed back. Any other failure costs the job an attempt.
        """
        if isinstance(error, MissingBlobs):
            return error.to_status()
        if shortage := shortage_behind(error):
            failure = status(Code.RESOURCE_EXHAUSTED, f"the bot's {shortage}")
        elif (failure := _plain_status(error, lease)).code in _FINAL_CODES:
            return failure
        fault = self.self_test.run(shortage)
        is_blameless = shortage or fault or isinstance(error, Unavailable) or self._work_dir.repairs > repairs
        return hand_back(failure.message) if is_blameless and not lease.has_started else failure

    def _work(self, lease: HeldLease, result: re_pb.ActionResult, cleanup: contextlib.ExitStack) -> status_pb2.Status:
        times = result.execution_metadata
        times.input_fetch_start_timestamp.FromNanoseconds(time.time_ns())
        if (function := FUNCTIONS_BY_NAME.get(lease.function_name)) is None:
            raise BadRequest(f"the bot does not know the digest function '{clip(lease.function_name)}'")
        blobs = LeaseBlobs(self._cas, lease.instance, function, lease.carried_blobs(function))
        message = _fetch(lease, lambda: lease.read_action(blobs))
        command = Digest.from_proto(message.command_digest, function)
        if command.is_empty:
            return status(Code.OK, "")
        if command.size > MESSAGE_BYTES_MAX:
            raise BadRequest(f"the Command is over the limit of {MESSAGE_BYTES_MAX // MIB} MiB")
        root = Digest.from_proto(message.input_root_digest, function)
        inputs, fetched = _fetch(lease, lambda: self._directories.fetch(blobs, root, [command]))
        action = check_action(message, fetched[command], lease.resolved_needs)
        if not action.arguments:
            if action.outputs or not message.do_not_cache:
                raise BadRequest("the Command has no arguments: name a program to run")
            return status(Code.OK, "")
        if action.settings.network and not self._settings.allow_network:
            raise NotReady("the action asks for the network, which this bot forbids")
        executor = self._open_executor(lease, action.settings.image, cleanup)
        executor.admit(action.settings)
        if image := executor.image:
            action = dataclasses.replace(action, env=image.env | action.env)
            times.auxiliary_metadata.add().Pack(jobs_pb2.PulledImage(name=image.name, tag=image.tag))
        task = _Task(lease, action, inputs, blobs, executor, result)
        if self.workers and lease.worker_key:
            try:
                with self.workers.lend(lease, action, inputs, executor) as worker, contextlib.ExitStack() as stack:
                    return self._run_task(task, worker, stack)
            except NeedsPlainRun as reason:
                lease.has_started = False
                times.auxiliary_metadata.add().Pack(jobs_pb2.WorkerUse(why_not=clip(str(reason), 500)))
        return self._run_task(task, None, cleanup)

    def _run_task(self, task: _Task, worker: Worker | None, cleanup: contextlib.ExitStack) -> status_pb2.Status:
        """Stages the inputs, runs the command by itself or in the worker, and delivers the outputs."""
        lease, action, inputs, blobs, executor, result = task
        times = result.execution_metadata
        if not worker:
            inputs = with_folders(inputs, folders_within(action.working_directory, action.outputs))
        try:
            tree = _fetch(lease, lambda: (worker or self._kept_trees).stage(inputs, blobs, lease.check))
        except (MatchyardError, OSError) as error:
            if shortage_behind(error) == DISK_FULL and inputs.disk_bytes > shutil.disk_usage(self._work_dir.run).total:
                size = format_size(inputs.disk_bytes)
                raise MatchyardError(f"the bot's disk is full: the inputs ({size}) are larger than all of it") from None
            raise
        if not worker:
            cleanup.callback(self._kept_trees.put_back, tree)
        scratch = self._scratch_folders.take()
        cleanup.callback(lambda: self._scratch_folders.put_back(scratch, is_reusable=tree.is_reusable))
        view = executor.view(tree.root, action.settings.root_path.encode())
        cwd = make_folder(view, action.working_directory, "the working directory")
        if (reached := view.parts_of(cwd)) != action.working_directory:
            # The working directory is behind a symlink, which changes what `..` means in an output's path.
            action = dataclasses.replace(action, outputs=declared_outputs(action.command, reached))
        make_parents(view, action.outputs)
        times.input_fetch_completed_timestamp.FromNanoseconds(time.time_ns())

        with self._devices.lend(lease) as loan, self._cores.lend(action.settings) as cores:
            run = Run(
                arguments=action.arguments,
                env=self._environment(lease, action, loan, executor),
                view=view,
                cwd=cwd,
                scratch=scratch,
                settings=action.settings,
                limits=self._limits(action, cores),
                devices=DeviceAccess(nodes=loan.nodes, needs_adb=loan.needs_adb, locks=loan.locks),
            )
            times.execution_start_timestamp.FromNanoseconds(time.time_ns())
            for path in (run.stdout, run.stderr):
                os.close(files.create(path))
            check_room(self._work_dir.run)
            tree.is_reusable = False
            kernel_kills = self._kernel_kills.count()
            with self._live_logs.following(lease, run.stdout, run.stderr):
                ending = worker.execute(action, run, lease) if worker else executor.execute(run, lease)
            tree.is_reusable, lease.has_started = not ending.may_have_survivors, ending.has_started
            self._note_usage(lease, run, ending, kernel_kills)
            self._explain(run, ending)
            times.execution_completed_timestamp.FromNanoseconds(time.time_ns())
            if ending.exit_code and not lease.stop_status:
                self._devices.stop_if_device_vanished(lease)
        times.virtual_execution_duration.FromNanoseconds(int(ending.usage.wall_seconds * 1e9))
        result.exit_code = ending.exit_code
        if worker:
            times.auxiliary_metadata.add().Pack(jobs_pb2.WorkerUse(request_number=worker.requests))
        # A worker lives on, and may write to an output that it has left open.
        delivery = Delivery(lease, blobs, result, self._work_dir, None if worker else self._cache)
        return self._deliver(lease, action, run, ending, delivery, result)

    def _open_executor(self, lease: HeldLease, image: str, cleanup: contextlib.ExitStack) -> Executor:
        def attempt() -> Executor:
            return cleanup.enter_context(self._executors.open(image, lease.image_key, lease))

        try:
            return wait_out(lease, attempt, "the image's registry is away", seconds_max=OUTAGE_SECONDS_MAX)
        finally:
            if lease.holdup:
                lease.set_holdup("")

    def _limits(self, action: CheckedAction, cores: tuple[int, ...]) -> Limits:
        grace = action.settings.grace_seconds
        return Limits(
            timeout_seconds=action.timeout,
            grace_seconds=self._settings.grace if grace is None else grace,
            memory_bytes=action.settings.memory_bytes,
            output_bytes=self._settings.output_bytes_max,
            cores=cores,
        )

    def _environment(
        self, lease: HeldLease, action: CheckedAction, loan: DeviceLoan, executor: Executor
    ) -> dict[bytes, bytes]:
        ours = dict(loan.env)
        if lease.is_submitted:
            ours |= {"MATCHYARD_JOB_ID": lease.job_id, "MATCHYARD_BOT_ID": self._settings.id}
        encoded = {name.encode(): value.encode() for name, value in ours.items()}
        if sys.platform == "darwin":
            encoded |= self._xcodes.variables(action.env)
        env = with_amounts(action.settings, action.env, is_whole=not executor.adds_image_env)
        return env | encoded | secret_variables(action.settings.secrets, self._settings.secrets)

    def _note_usage(self, lease: HeldLease, run: Run, ending: Ending, kernel_kills_before: int) -> None:
        """A kill for memory is also noted in the command's stderr."""
        killer = ""
        if ending.cause == Cause.OUT_OF_MEMORY:
            killer, why = (
                dialect.KILLED_BY_BOT,
                f"for using more than its {format_size(run.limits.memory_bytes)} of memory",
            )
        elif self._kernel_kills.has_hit(run, ending, kernel_kills_before):
            killer, why = dialect.KILLED_BY_KERNEL, "by the kernel, because the bot ran out of memory"
        if killer:
            with contextlib.suppress(OSError), open(run.stderr, "a") as file:
                file.write(f"matchyard: killed {why}\n")
        lease.note_usage(ending.usage.cpu_seconds, ending.usage.peak_memory_bytes, killer)

    def _explain(self, run: Run, ending: Ending) -> None:
        """Raises if the ending is not a result of the command's own."""
        if ending.error or (ending.exit_code and ending.cause == Cause.EXITED):
            check_room(self._work_dir.run)  # A full disk is taken to be the cause.
        if ending.error:
            raise ending.error
        if ending.cause == Cause.TOO_MUCH_OUTPUT:
            limit = format_size(run.limits.output_bytes)
            raise NotReady(f"the command printed more than the bot's limit of {limit} (--max-output)")

    def _deliver(
        self,
        lease: HeldLease,
        action: CheckedAction,
        run: Run,
        ending: Ending,
        delivery: Delivery,
        result: re_pb.ActionResult,
    ) -> status_pb2.Status:
        """Collects and uploads what the command produced, and returns the lease's status."""
        times = result.execution_metadata
        times.output_upload_start_timestamp.FromNanoseconds(time.time_ns())
        outcome = status(Code.OK, "")
        if ending.cause == Cause.TIMED_OUT:
            outcome = status(Code.DEADLINE_EXCEEDED, f"the command timed out after {format_duration(action.timeout)}")
        stdout, stderr = map(Printed, (run.stdout, run.stderr), ending.unwritten)
        outcome = delivery.deliver(
            lease.stop_status or outcome,
            Produced(stdout, stderr, run.view, action.outputs),
            action.command,
            self._settings.output_bytes_max,
        )
        times.output_upload_completed_timestamp.FromNanoseconds(time.time_ns())
        return outcome


def _plain_status(error: Exception, lease: HeldLease) -> status_pb2.Status:
    """DEADLINE_EXCEEDED is never passed on, because it would be taken for the action's own timeout."""
    if isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError) and cause.filename:
        place = shown(os.fsencode(cause.filename).rpartition(b"/root/")[2])
        code = Code.INVALID_ARGUMENT if cause.errno == errno.ENAMETOOLONG else Code.INTERNAL
        return status(code, f"{place}: {cause.strerror}")
    if isinstance(error, OSError):
        return status(Code.INTERNAL, error.strerror or str(error))
    if isinstance(error, MatchyardError):
        passed_on = (*_FINAL_CODES, Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE)
        return status(error.code if error.code in passed_on else Code.INTERNAL, str(error))
    log.error("a fault in the bot", exc_info=error, extra=lease.log_fields)
    return status(Code.INTERNAL, f"a fault in the bot: {error!r}")


def _fetch(lease: HeldLease, attempt: Callable[[], T]) -> T:
    return wait_out(lease, attempt, "its inputs cannot be fetched yet", seconds_max=OUTAGE_SECONDS_MAX)
