"""Takes one lease from start to end.

The runner fetches the action, stages its inputs, borrows its devices, hands the command to an executor, and uploads the
outputs. It also decides which status a failure gets, and so whether the server tries the job again.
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
from typing import TypeVar

from google.rpc import status_pb2

from ..client.blobs import Blobs
from ..client.connection import Connection
from ..common.errors import BadRequest, Code, MatchyardError, NotReady, TimedOut, Unavailable
from ..common.limits import MESSAGE_BYTES_MAX, MIB
from ..common.text import clip
from ..common.units import format_duration, format_size
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import FUNCTIONS_BY_NAME, Digest, MissingBlobs
from .checked_action import CheckedAction, check_action
from .devices.attached import AttachedDevices, DeviceLoan
from .execution.executor import Cause, DeviceAccess, Ending, Limits, Run
from .execution.selection import Executors
from .execution.xcode import Xcodes
from .inputs.blob_cache import BlobCache
from .inputs.directories import DirectoryCache
from .inputs.disk_budget import DiskBudget
from .inputs.kept_trees import KeptTrees
from .outputs.collector import OutputCollector
from .outputs.declared import declared_outputs, make_folder, make_parents
from .outputs.live_logs import LiveLogs
from .secret_variables import secret_variables
from .session.held_lease import HeldLease, Stopped, not_run, status
from .settings import Settings
from .system import files
from .system.tree_paths import shown
from .system.work_folder import WorkDir

log = logging.getLogger(__name__)
T = TypeVar("T")

RESULT_BYTES_MAX = MESSAGE_BYTES_MAX // 2
# A lease waits this long for a blob store that is unavailable.
OUTAGE_SECONDS_MAX = 600.0
# A stopped lease may spend this long on reading what its command wrote.
STOPPED_COLLECTION_SECONDS_MAX = 30.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# If a command fails while the disk has less free space than this, the full disk is taken to be the cause.
_FREE_BYTES_MIN = MIB


class Runner:
    """One runner serves all slots. Each slot's thread calls `run`."""

    def __init__(
        self,
        settings: Settings,
        work_dir: WorkDir,
        cas: Connection,
        executors: Executors,
        devices: AttachedDevices,
        live_logs: LiveLogs,
    ) -> None:
        self._settings = settings
        self._work_dir = work_dir
        self._cas = cas
        self._devices = devices
        self._live_logs = live_logs
        self._executors = executors
        self._disk_budget = DiskBudget(settings.storage_bytes_max)
        self._cache = BlobCache(work_dir.cache, self._disk_budget)
        self._kept_trees = KeptTrees(work_dir, self._disk_budget, self._cache, settings.slots)
        self._directories = DirectoryCache()
        self._xcodes = Xcodes()

    def run(self, lease: HeldLease) -> None:
        """Works on the lease, and always ends by giving it a report."""
        result = re_pb.ActionResult()
        times = result.execution_metadata
        times.worker = self._settings.id
        times.worker_start_timestamp.FromNanoseconds(time.time_ns())
        try:
            lease.check()
            with contextlib.ExitStack() as cleanup:
                outcome = not_run() if self._settings.dummy else self._work(lease, result, cleanup)
        except Stopped:
            assert lease.stop_status is not None
            outcome = lease.stop_status
        except (MatchyardError, OSError) as error:
            failure = self._status_of(error)
            outcome = lease.stop_status or failure
        except Exception as error:
            log.exception("a fault in the bot", extra=lease.log_fields)
            outcome = status(Code.INTERNAL, f"a fault in the bot: {error!r}")
        times.worker_completed_timestamp.FromNanoseconds(time.time_ns())
        if outcome.code == Code.OK:
            log.debug("exit code %d", result.exit_code, extra=lease.log_fields)
        elif not lease.is_withdrawn:
            log.info("%s: %s", Code(outcome.code).name, outcome.message, extra=lease.log_fields)
        has_result = outcome.code == Code.OK or times.HasField("output_upload_completed_timestamp")
        lease.finish(outcome, result if has_result else None)

    def _status_of(self, error: MatchyardError | OSError) -> status_pb2.Status:
        """Chooses the status for a failure.

        A code that ends the job is used only if the action is at fault. DEADLINE_EXCEEDED is never passed on, because
        it would be taken for the action's own timeout.
        """
        if isinstance(error, MissingBlobs):
            return error.to_status()
        if isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
            if cause.errno in _DISK_FULL:
                self._disk_budget.free_disk()
                self._work_dir.finish_removing()
                return status(Code.RESOURCE_EXHAUSTED, "the bot's disk is full")
            place = shown(os.fsencode(cause.filename).rpartition(b"/root/")[2]) + ": " if cause.filename else ""
            code = Code.INVALID_ARGUMENT if cause.errno == errno.ENAMETOOLONG else Code.INTERNAL
            return status(code, f"{place}{cause.strerror}")
        assert isinstance(error, MatchyardError)
        passed_on = (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE)
        return status(error.code if error.code in passed_on else Code.INTERNAL, str(error))

    def _work(self, lease: HeldLease, result: re_pb.ActionResult, cleanup: contextlib.ExitStack) -> status_pb2.Status:
        times = result.execution_metadata
        times.input_fetch_start_timestamp.FromNanoseconds(time.time_ns())
        if (function := FUNCTIONS_BY_NAME.get(lease.function_name)) is None:
            raise BadRequest(f"the bot does not know the digest function '{clip(lease.function_name)}'")
        blobs = Blobs(self._cas, lease.instance, function)
        message = _retry_while_unavailable(lease, lambda: lease.read_action(blobs))
        command = Digest.from_proto(message.command_digest, function)
        if command.is_empty:
            return status(Code.OK, "")
        if command.size > MESSAGE_BYTES_MAX:
            raise BadRequest(f"the Command is over the limit of {MESSAGE_BYTES_MAX // MIB} MiB")
        root = Digest.from_proto(message.input_root_digest, function)
        inputs, fetched = _retry_while_unavailable(
            lease, lambda: self._directories.fetch(blobs, root, [command], lease.carried_blobs(function))
        )
        action = check_action(message, fetched[command], lease.resolved_needs)
        if not action.arguments:
            if action.outputs or not message.do_not_cache:
                raise BadRequest("the Command has no arguments: name a program to run")
            return status(Code.OK, "")
        if action.settings.network and not self._settings.allow_network:
            raise NotReady("the action asks for the network, which this bot forbids")
        executor = cleanup.enter_context(self._executors.open(action.settings.image, lease.image_key, lease.check))
        executor.admit(action.settings)

        tree = _retry_while_unavailable(lease, lambda: self._kept_trees.stage(inputs, blobs, lease.check))
        cleanup.callback(self._kept_trees.put_back, tree)
        scratch = self._work_dir.new_path()
        cleanup.callback(files.remove, scratch)
        os.mkdir(scratch, 0o700)
        os.mkdir(scratch + b"/tmp")
        view = executor.view(tree.root, action.settings.root_path.encode())
        cwd = make_folder(view, action.working_directory, "the working directory")
        if (reached := view.parts_of(cwd)) != action.working_directory:
            # The working directory is behind a symlink, which changes what `..` means in an output's path.
            action = dataclasses.replace(action, outputs=declared_outputs(action.command, reached))
        make_parents(view, action.outputs)
        times.input_fetch_completed_timestamp.FromNanoseconds(time.time_ns())

        with self._devices.lend(lease) as loan:
            run = Run(
                arguments=action.arguments,
                env=self._environment(lease, action, loan),
                view=view,
                cwd=cwd,
                scratch=scratch,
                settings=action.settings,
                limits=self._limits(action),
                devices=DeviceAccess(nodes=loan.nodes, needs_adb=loan.needs_adb, locks=loan.locks),
            )
            times.execution_start_timestamp.FromNanoseconds(time.time_ns())
            for path in (run.stdout, run.stderr):
                os.close(files.create(path))
            tree.is_reusable = False
            with self._live_logs.following(lease, run.stdout, run.stderr):
                ending = executor.execute(run, lease)
            tree.is_reusable = not ending.may_have_survivors
            self._explain(run, ending)
            times.execution_completed_timestamp.FromNanoseconds(time.time_ns())
            if ending.exit_code and not lease.stop_status:
                self._devices.stop_if_device_vanished(lease)
        times.virtual_execution_duration.FromNanoseconds(int(ending.usage.wall_seconds * 1e9))
        result.exit_code = ending.exit_code
        return self._deliver(lease, action, run, ending, blobs, result)

    def _limits(self, action: CheckedAction) -> Limits:
        grace = action.settings.grace_seconds
        return Limits(
            timeout_seconds=action.timeout,
            grace_seconds=self._settings.grace if grace is None else grace,
            memory_bytes=action.settings.memory_bytes,
            output_bytes=self._settings.output_bytes_max,
        )

    def _environment(self, lease: HeldLease, action: CheckedAction, loan: DeviceLoan) -> dict[bytes, bytes]:
        ours = dict(loan.env)
        if lease.is_submitted:
            ours |= {"MATCHYARD_JOB_ID": lease.job_id, "MATCHYARD_BOT_ID": self._settings.id}
        encoded = {name.encode(): value.encode() for name, value in ours.items()}
        if sys.platform == "darwin":
            encoded |= self._xcodes.variables(action.env)
        return action.env | encoded | secret_variables(action.settings.secrets, self._settings.secrets)

    def _explain(self, run: Run, ending: Ending) -> None:
        """Raises if the ending is not a result of the command's own. A kill for memory is noted in its stderr."""
        if (ending.exit_code or ending.error) and shutil.disk_usage(self._work_dir.run).free < _FREE_BYTES_MIN:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if ending.error:
            raise ending.error
        if ending.cause == Cause.TOO_MUCH_OUTPUT:
            limit = format_size(run.limits.output_bytes)
            raise NotReady(f"the command printed more than the bot's limit of {limit} (--max-output)")
        if ending.cause == Cause.OUT_OF_MEMORY:
            with open(run.stderr, "a") as file:
                file.write(
                    f"matchyard: killed for using more than its {format_size(run.limits.memory_bytes)} of memory\n"
                )

    def _deliver(
        self,
        lease: HeldLease,
        action: CheckedAction,
        run: Run,
        ending: Ending,
        blobs: Blobs,
        result: re_pb.ActionResult,
    ) -> status_pb2.Status:
        """Collects and uploads what the command produced, and returns the lease's status."""
        times = result.execution_metadata
        times.output_upload_start_timestamp.FromNanoseconds(time.time_ns())
        collector = OutputCollector(
            action.command, blobs.function, self._settings.output_bytes_max, _lenient_check(lease)
        )
        result.stdout_digest.CopyFrom(collector.add_stream(run.stdout))
        result.stderr_digest.CopyFrom(collector.add_stream(run.stderr))
        streams = dict(collector.sources)
        outcome = status(Code.OK, "")
        try:
            collector.add_outputs(run.view, action.outputs, result)
            if result.ByteSize() > RESULT_BYTES_MAX:
                raise NotReady(f"the list of outputs is over {RESULT_BYTES_MAX // MIB} MiB: ask for their folder")
        except (NotReady, Stopped) as error:
            # What the command printed may explain it, so that is still delivered.
            outcome, collector.sources = status(Code.FAILED_PRECONDITION, str(error)), streams
            for field, _ in result.ListFields():
                if field.name.startswith("output_"):
                    result.ClearField(field.name)  # type: ignore[arg-type]
        if ending.cause == Cause.TIMED_OUT:
            outcome = status(Code.DEADLINE_EXCEEDED, f"the command timed out after {format_duration(action.timeout)}")
        outcome = lease.stop_status or outcome
        # The server accepts blobs inside a report only if the lease succeeded.
        if outcome.code or not lease.carry_in_report(collector.sources):
            _retry_while_unavailable(lease, lambda: blobs.upload(collector.sources))
        times.output_upload_completed_timestamp.FromNanoseconds(time.time_ns())
        collector.offer_to(self._cache)
        return outcome


def _lenient_check(lease: HeldLease) -> Callable[[], None]:
    """Returns a function like `lease.check` that raises only some time after the lease has been stopped."""
    give_up_at = None

    def check() -> None:
        nonlocal give_up_at
        if lease.stop_status:
            give_up_at = give_up_at or time.monotonic() + STOPPED_COLLECTION_SECONDS_MAX
            if time.monotonic() > give_up_at:
                raise Stopped

    return check


def _retry_while_unavailable(lease: HeldLease, attempt: Callable[[], T]) -> T:
    """Calls `attempt` until the blob store is back, the lease is stopped, or the time is up."""
    give_up_at = None
    while True:
        try:
            return attempt()
        except (Unavailable, TimedOut) as error:
            give_up_at = give_up_at or time.monotonic() + OUTAGE_SECONDS_MAX
            if time.monotonic() > give_up_at:
                raise Unavailable(str(error)) from None
        except MatchyardError as error:
            # A server that shuts down cancels the calls that it has open.
            if error.code != Code.CANCELLED:
                raise
        lease.stopping.wait(0.2)
        lease.check()
