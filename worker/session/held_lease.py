"""One lease that the bot holds. The session's thread and the slot's thread communicate through this object."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from google.protobuf.message import DecodeError
from google.rpc import status_pb2

from ...client.blobs import Blobs, Source
from ...common.errors import BadRequest, Code
from ...common.limits import CARRIED_BLOBS_MAX, CARRIED_BYTES_MAX, MESSAGE_BYTES_MAX
from ...common.needs.vocabulary import IMAGE
from ...common.text import clip
from ...protos import bots_pb2, dialect, reports_pb2
from ...protos import remote_execution_pb2 as re_pb
from ...storage.digests import Digest, Function


class Stopped(Exception):
    """Raised in a slot's thread to end the work on a lease that has been stopped."""


def status(code: int, message: str) -> status_pb2.Status:
    return status_pb2.Status(code=code, message=clip(message, 2000))


def hand_back(reason: str) -> status_pb2.Status:
    """Returns a status that requeues the job without costing it an attempt. The command must not have started."""
    handed_back = status(Code.ABORTED, reason)
    handed_back.details.add().Pack(reports_pb2.HandBack())
    return handed_back


def not_run() -> status_pb2.Status:
    """Returns the status with which a `--dummy` bot says that it ran nothing."""
    pretended = status(Code.OK, "")
    pretended.details.add().Pack(reports_pb2.NotRun())
    return pretended


class KeptResult(Protocol):
    """The outputs of a lease that has been reported. Both methods block, so they run on a slot's thread."""

    has_files: bool  # Unless this is true, `release` need not be called.

    def send_again(self) -> None:
        """Uploads the outputs, and ends by giving the lease a report."""

    def release(self) -> None:
        """Lets go of the outputs."""


class HeldLease:
    """What the server sent with a lease, whether the lease has been stopped, and its final report."""

    def __init__(self, lease: bots_pb2.Lease, session_name: str, parent: str) -> None:
        self.id = lease.id
        self.session_name = session_name
        self._payload = lease.payload
        configs = {config.key: config.value for config in lease.requirements.configs}
        self.instance = configs.get(dialect.INSTANCE, parent)
        self.function_name = configs.get(dialect.DIGEST_FUNCTION, "sha256")
        self.job_id = configs.get(dialect.JOB_ID, "")
        self.is_submitted = configs.get(dialect.SUBMITTED) == "true"
        # These are the platform properties as the server has read them, or None if it leaves that to the bot.
        self.resolved_needs = (
            [(entry.key, entry.value) for entry in lease.requirements.properties]
            if dialect.NEEDS_RESOLVED in configs
            else None
        )
        self.image_key = configs.get(dialect.IMAGE_KEY, IMAGE)
        self.worker_key = configs.get(dialect.WORKER_KEY, "")
        self.worker_protocol = configs.get(dialect.WORKER_PROTOCOL, "")
        # This maps the job's label for each device to the device's handle.
        self.devices = {
            device.handle: entry.value
            for device in lease.requirements.devices
            for entry in device.properties
            if entry.key == dialect.DEVICE_ID
        }
        self._carries_blobs = configs.get(dialect.CARRY_BLOBS) == "true"
        # No result can be larger than this, if it is not 0.
        self.store_bytes = int(configs.get(dialect.STORE_BYTES, 0))
        self._inline_assignment = lease.inline_assignment
        self._blobs_for_report: list[bytes] = []
        self.log_fields = {"lease": self.id} | ({"job": self.job_id} if self.job_id else {})

        # The session sets this when the server has cancelled the lease or no longer knows it.
        self.is_withdrawn = False
        # The slot's thread sets this last, when no process of the command is left.
        self.report: bots_pb2.Lease | None = None
        # While the command runs, this holds its start by `time.monotonic` and its grace in seconds.
        self.running: tuple[float, float] | None = None
        self.kept: KeptResult | None = None
        self._usage: dict[str, str] = {}
        # What the lease waits for, if anything, and how that read in the last update.
        self.holdup = self.told_holdup = ""
        self.on_holdup: Callable[[], None] = lambda: None
        self.stop_status: status_pb2.Status | None = None
        self.stopping = threading.Event()
        self._lock = threading.Lock()
        self.has_started = False
        self._stop_command: Callable[[float], None] | None = None

    def read_action(self, blobs: Blobs) -> re_pb.Action:
        with contextlib.suppress(DecodeError):
            if self._payload.Is(re_pb.Action.DESCRIPTOR):
                return re_pb.Action.FromString(self._payload.value)
            if self._payload.Is(re_pb.Digest.DESCRIPTOR):
                digest = Digest.from_proto(re_pb.Digest.FromString(self._payload.value), blobs.function)
                if digest.size <= MESSAGE_BYTES_MAX:
                    return re_pb.Action.FromString(blobs.read(digest))
        raise BadRequest("the lease's payload is neither an Action nor the Digest of one")

    def carried_blobs(self, function: Function) -> dict[Digest, bytes]:
        """Returns the blobs that the server sent inside the lease."""
        carried = reports_pb2.CarriedBlobs()
        with contextlib.suppress(DecodeError):
            self._inline_assignment.Unpack(carried)
        return {Digest.of(data, function): data for data in carried.blobs}

    def carry_in_report(self, sources: Mapping[Digest, Source]) -> bool:
        """Puts the blobs into the report, which saves an upload, and returns whether it did.

        The server has to allow that, and the blobs have to be few and small.
        """
        blobs = [source for source in sources.values() if isinstance(source, bytes)]
        if self._carries_blobs and len(sources) == len(blobs) <= CARRIED_BLOBS_MAX:
            self._blobs_for_report = blobs if sum(map(len, blobs)) <= CARRIED_BYTES_MAX else []
        return bool(self._blobs_for_report)

    def set_holdup(self, holdup: str) -> None:
        self.holdup = clip(holdup, 1000)
        self.on_holdup()

    def stop(self, reason: str, *, only_if_unstarted: bool = False) -> None:
        """Stops the work, so that the job can run elsewhere. Any thread may call it.

        A command that has started gets SIGTERM and its grace.
        """
        with self._lock:
            if self.stop_status is not None or (only_if_unstarted and self.has_started):
                return
            self.stop_status = status(Code.UNAVAILABLE, reason) if self.has_started else hand_back(reason)
            self.stopping.set()
            if self._stop_command:
                self._stop_command(math.inf)

    def abandon(self, grace_max: float) -> None:
        """Stops the lease with nobody left to tell. Its command has at most `grace_max` more seconds to end."""
        self.is_withdrawn = True
        self.stop("the session has ended")
        with self._lock:
            if self._stop_command:
                self._stop_command(grace_max)

    def check(self) -> None:
        """Raises `Stopped` if the lease has been stopped."""
        if self.stop_status is not None:
            raise Stopped

    def start_command(self, start: Callable[[], None], stop: Callable[[float], None], grace: float) -> None:
        """Starts the command under the lock, so that either it never starts or a later `stop` reaches it."""
        with self._lock:
            self.check()
            start()
            self.has_started, self._stop_command = True, stop
            self.running = time.monotonic(), grace

    def end_command(self) -> None:
        with self._lock:
            self._stop_command = self.running = None

    def note_usage(self, cpu_seconds: float | None, peak_memory_bytes: int | None, killer: str) -> None:
        """Records what the command used, for the report. `killer` is empty unless it was killed for its memory."""
        if cpu_seconds is not None:
            self._usage[dialect.CPU_SECONDS] = f"{cpu_seconds:.6f}"
        if peak_memory_bytes is not None:
            self._usage[dialect.PEAK_MEMORY_BYTES] = str(peak_memory_bytes)
        if killer:
            self._usage[dialect.MEMORY_KILL] = killer

    def finish(self, outcome: status_pb2.Status, result: re_pb.ActionResult | None) -> None:
        report = bots_pb2.Lease(id=self.id, state=bots_pb2.COMPLETED, status=outcome)
        for key, value in self._usage.items():
            report.requirements.configs.add(key=key, value=value)
        if result is not None:
            report.result.Pack(result)
            if self._blobs_for_report:
                report.inline_assignment.Pack(reports_pb2.CarriedBlobs(blobs=self._blobs_for_report))
        self.report = report

    def take_back_report(self) -> None:
        """The server lacks some of the outputs, so the lease goes on. They will be uploaded, and not carried."""
        self.report, self._blobs_for_report = None, []
