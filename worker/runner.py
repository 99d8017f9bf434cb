"""One lease from start to end: fetch, stage, run, collect, upload, clean up."""

import contextlib
import dataclasses
import errno
import logging
import os
import queue
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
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
from .checked_action import Plan, read_plan, secret_variables
from .devices.attached import Devices, Loan
from .execution import launcher
from .execution.executor import Launch, Sandbox
from .execution.images import Sandboxes
from .execution.xcode import Xcodes
from .inputs.blob_cache import Cache
from .inputs.directories import Listings
from .inputs.kept_trees import Trees
from .outputs.collector import Collector, declared_outputs, make_folder, make_parents
from .outputs.live_logs import LiveLogs
from .session.held_lease import Stopped, Task, not_run, status
from .settings import Settings
from .system import work_folder as disk
from .system.processes import Launcher, LauncherLost, kill_strays
from .system.tree_paths import shown

log = logging.getLogger(__name__)
T = TypeVar("T")

RESULT_BYTES_MAX = MESSAGE_BYTES_MAX // 2
# How long a lease waits for a blob store that is away.
OUTAGE_SECONDS_MAX = 600.0
# How long a stopped task may spend on reading what its command wrote.
STOPPED_COLLECTION_SECONDS_MAX = 30.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# A command that fails with less than this left is taken to have failed for that reason.
_FREE_BYTES_MIN = MIB


class Runner:
    """What all slots share. `run` is called by one thread for each slot."""

    def __init__(
        self, settings: Settings, work_dir: disk.WorkDir, cas: Connection, devices: Devices, live_logs: LiveLogs
    ) -> None:
        self._settings = settings
        self._work_dir = work_dir
        self._cas = cas
        self._devices = devices
        self._live_logs = live_logs
        self.sandboxes = Sandboxes(settings, work_dir)
        self._cache = Cache(work_dir.cache, settings.storage_bytes_max)
        self._trees = Trees(work_dir, self._cache, settings.slots)
        self._listings = Listings()
        self._xcodes = Xcodes()
        # The last one used is the next, so a bot that is seldom busy starts few processes.
        self._launchers: queue.LifoQueue[Launcher] = queue.LifoQueue()
        for _ in range(settings.slots):
            self._launchers.put(Launcher())

    def close(self) -> None:
        while not self._launchers.empty():
            self._launchers.get().close()

    def run(self, task: Task) -> None:
        """Always gives the task its report."""
        result = re_pb.ActionResult()
        times = result.execution_metadata
        times.worker = self._settings.id
        times.worker_start_timestamp.FromNanoseconds(time.time_ns())
        try:
            task.check()
            with contextlib.ExitStack() as cleanup:
                outcome = not_run() if self._settings.dummy else self._work(task, result, cleanup)
        except Stopped:
            assert task.stop_status is not None
            outcome = task.stop_status
        except (MatchyardError, OSError) as error:
            failure = self._status_of(error)
            outcome = task.stop_status or failure
        except Exception as error:
            log.exception("a fault in the bot", extra=task.log_fields)
            outcome = status(Code.INTERNAL, f"a fault in the bot: {error!r}")
        times.worker_completed_timestamp.FromNanoseconds(time.time_ns())
        if outcome.code == Code.OK:
            log.debug("exit code %d", result.exit_code, extra=task.log_fields)
        elif not task.is_withdrawn:
            log.info("%s: %s", Code(outcome.code).name, outcome.message, extra=task.log_fields)
        has_result = outcome.code == Code.OK or times.HasField("output_upload_completed_timestamp")
        task.finish(outcome, result if has_result else None)

    def _status_of(self, error: MatchyardError | OSError) -> status_pb2.Status:
        """A final code only where the action is at fault, and never a code that would pass for its timeout."""
        if isinstance(error, MissingBlobs):
            return error.to_status()
        if isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
            if cause.errno in _DISK_FULL:
                self._trees.free_disk()
                return status(Code.RESOURCE_EXHAUSTED, "the bot's disk is full")
            place = shown(os.fsencode(cause.filename).rpartition(b"/root/")[2]) + ": " if cause.filename else ""
            code = Code.INVALID_ARGUMENT if cause.errno == errno.ENAMETOOLONG else Code.INTERNAL
            return status(code, f"{place}{cause.strerror}")
        assert isinstance(error, MatchyardError)
        passed_on = (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE)
        return status(error.code if error.code in passed_on else Code.INTERNAL, str(error))

    def _work(self, task: Task, result: re_pb.ActionResult, cleanup: contextlib.ExitStack) -> status_pb2.Status:
        times = result.execution_metadata
        times.input_fetch_start_timestamp.FromNanoseconds(time.time_ns())
        if (function := FUNCTIONS_BY_NAME.get(task.function_name)) is None:
            raise BadRequest(f"the bot does not know the digest function '{clip(task.function_name)}'")
        blobs = Blobs(self._cas, task.instance, function)
        action = _patiently(task, lambda: task.action(blobs))
        command = Digest.from_proto(action.command_digest, function)
        if command.is_empty:
            return status(Code.OK, "")
        if command.size > MESSAGE_BYTES_MAX:
            raise BadRequest(f"the Command is over the limit of {MESSAGE_BYTES_MAX // MIB} MiB")
        root = Digest.from_proto(action.input_root_digest, function)
        inputs, fetched = _patiently(task, lambda: self._listings.fetch(blobs, root, [command], task.brought(function)))
        plan = read_plan(action, fetched[command], task.resolved_needs)
        if not plan.arguments:
            if plan.outputs or not action.do_not_cache:
                raise BadRequest("the Command has no arguments: name a program to run")
            return status(Code.OK, "")
        if plan.settings.network and not self._settings.allow_network:
            raise NotReady("the action asks for the network, which this bot forbids")
        sandbox = self.sandboxes.for_image(plan.settings.image, task.image_key)
        sandbox.admit(plan.settings)

        tree = _patiently(task, lambda: self._trees.stage(inputs, blobs, task.check))
        cleanup.callback(self._trees.put_back, tree)
        scratch = self._work_dir.new_path()
        cleanup.callback(disk.remove, scratch)
        os.mkdir(scratch, 0o700)
        os.mkdir(scratch + b"/tmp")
        view = sandbox.view(tree.root, plan.settings.root_path.encode())
        cwd = make_folder(view, plan.working_directory, "the working directory")
        if (reached := view.parts_of(cwd)) != plan.working_directory:
            # By way of a symlink, so `.` and `..` in an output's path are not what they seemed.
            plan = dataclasses.replace(plan, outputs=declared_outputs(plan.command, reached))
        make_parents(view, plan.outputs)
        times.input_fetch_completed_timestamp.FromNanoseconds(time.time_ns())

        with self._devices.lend(task) as loan:
            launch = Launch(
                arguments=plan.arguments,
                env=self._environment(task, plan, loan),
                view=view,
                cwd=cwd,
                scratch=scratch,
                settings=plan.settings,
                device_nodes=loan.nodes,
                needs_adb=loan.needs_adb,
            )
            times.execution_start_timestamp.FromNanoseconds(time.time_ns())
            tree.is_reusable = False
            ending = self._execute(task, plan, sandbox, launch, loan)
            tree.is_reusable = sandbox.is_supervised or ending.cause == launcher.EXITED
            self._explain(plan, sandbox, launch, ending)
            times.execution_completed_timestamp.FromNanoseconds(time.time_ns())
            if ending.number and not task.stop_status:
                self._devices.blame(task)
        times.virtual_execution_duration.FromNanoseconds(int(ending.seconds * 1e9))
        result.exit_code = ending.number
        return self._deliver(task, plan, launch, ending, blobs, result)

    def _environment(self, task: Task, plan: Plan, loan: Loan) -> dict[bytes, bytes]:
        ours = dict(loan.env)
        if task.is_submitted:
            ours |= {"MATCHYARD_JOB_ID": task.job_id, "MATCHYARD_BOT_ID": self._settings.id}
        encoded = {name.encode(): value.encode() for name, value in ours.items()}
        if sys.platform == "darwin":
            encoded |= self._xcodes.variables(plan.env)
        return plan.env | encoded | secret_variables(plan, self._settings.secrets)

    def _execute(self, task: Task, plan: Plan, sandbox: Sandbox, launch: Launch, loan: Loan) -> launcher.Ending:
        stdout, stderr = launch.scratch + b"/stdout", launch.scratch + b"/stderr"
        for path in (stdout, stderr):
            os.close(disk.create(path))
        grace = self._settings.grace if plan.settings.grace_seconds is None else plan.settings.grace_seconds
        request = launcher.Request(
            **sandbox.prepare(launch)._asdict(),
            stdout=stdout,
            stderr=stderr,
            timeout=plan.timeout,
            grace=max(grace, sandbox.grace_seconds_min),
            memory_max=plan.settings.memory_bytes if sandbox.caps_memory else 0,
            output_max=self._settings.output_bytes_max,
        )
        folders = (launch.view.root, launch.scratch)
        process = self._launchers.get()
        try:
            task.launch(lambda: process.start(request, loan.locks), process.stop, request.grace)
            with self._live_logs.following(task, stdout, stderr):
                ending = process.wait()
            if ending.survivors:
                process.close()
                raise MatchyardError("a process that the command started cannot be killed")
        except LauncherLost:
            kill_strays([Path(os.fsdecode(folder)) for folder in folders])
            raise
        finally:
            task.landed()
            self._launchers.put(process)
        if sys.platform != "linux":
            # Nowhere else can the launcher adopt a process that has left its group.
            kill_strays([Path(os.fsdecode(folder)) for folder in folders])
        return ending

    def _explain(self, plan: Plan, sandbox: Sandbox, launch: Launch, ending: launcher.Ending) -> None:
        """Raises if the ending is not the command's own doing."""
        if ending.cause == launcher.UNWRITABLE:
            raise OSError(ending.number, os.strerror(ending.number))
        if ending.number and shutil.disk_usage(self._work_dir.run).free < _FREE_BYTES_MIN:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sandbox.conclude(launch, ending)
        if ending.cause == launcher.TOO_MUCH_OUTPUT:
            limit = format_size(self._settings.output_bytes_max)
            raise NotReady(f"the command printed more than the bot's limit of {limit} (--max-output)")
        if ending.cause == launcher.OUT_OF_MEMORY:
            cap = format_size(plan.settings.memory_bytes)
            with open(launch.scratch + b"/stderr", "a") as file:
                file.write(f"matchyard: killed for using more than its {cap} of memory\n")

    def _deliver(
        self, task: Task, plan: Plan, launch: Launch, ending: launcher.Ending, blobs: Blobs, result: re_pb.ActionResult
    ) -> status_pb2.Status:
        times = result.execution_metadata
        times.output_upload_start_timestamp.FromNanoseconds(time.time_ns())
        collector = Collector(plan.command, blobs.function, self._settings.output_bytes_max, _lenient_check(task))
        result.stdout_digest.CopyFrom(collector.add_stream(launch.scratch + b"/stdout"))
        result.stderr_digest.CopyFrom(collector.add_stream(launch.scratch + b"/stderr"))
        streams = dict(collector.sources)
        outcome = status(Code.OK, "")
        try:
            collector.add_outputs(launch.view, plan.outputs, result)
            if result.ByteSize() > RESULT_BYTES_MAX:
                raise NotReady(f"the list of outputs is over {RESULT_BYTES_MAX // MIB} MiB: ask for their folder")
        except (NotReady, Stopped) as error:
            # What the command printed may explain it, so that is still delivered.
            outcome, collector.sources = status(Code.FAILED_PRECONDITION, str(error)), streams
            for field, _ in result.ListFields():
                if field.name.startswith("output_"):
                    result.ClearField(field.name)  # type: ignore[arg-type]
        if ending.cause == launcher.TIMED_OUT:
            outcome = status(Code.DEADLINE_EXCEEDED, f"the command timed out after {format_duration(plan.timeout)}")
        outcome = task.stop_status or outcome
        # The server takes no carried blobs with a failure.
        if outcome.code or not task.take_along(collector.sources):
            _patiently(task, lambda: blobs.upload(collector.sources))
        times.output_upload_completed_timestamp.FromNanoseconds(time.time_ns())
        collector.offer_to(self._cache)
        return outcome


def _lenient_check(task: Task) -> Callable[[], None]:
    """Like `task.check`, but it raises only once the task has been found stopped for a while."""
    give_up_at = None

    def check() -> None:
        nonlocal give_up_at
        if task.stop_status:
            give_up_at = give_up_at or time.monotonic() + STOPPED_COLLECTION_SECONDS_MAX
            if time.monotonic() > give_up_at:
                raise Stopped

    return check


def _patiently(task: Task, attempt: Callable[[], T]) -> T:
    """Rides out a restart of the blob store, unless the task is stopped meanwhile."""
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
        task.stopping.wait(0.2)
        task.check()
