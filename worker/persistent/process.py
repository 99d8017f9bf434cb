"""One running worker, and the exchange of a request for a reply.

The worker has a launcher of its own, which enforces the memory cap, drains its stderr, and kills all of it if the bot
is killed. Between requests it is paused. So it uses no processor, cannot grow, and does not touch its folder while the
bot collects outputs or stages inputs there.
"""

import contextlib
import dataclasses
import math
import os
import select
import time
from pathlib import Path

from ...common.errors import MatchyardError
from ...common.limits import KIB, MIB
from ...common.units import format_duration, format_size
from ...protos.worker_protocol_pb2 import WorkRequest, WorkResponse
from ..execution import launcher
from ..execution.executor import Run, RunControl, Usage
from ..execution.launcher_pool import Launcher, LauncherLost, kill_strays_of
from ..execution.launching_executor import LaunchingExecutor
from ..system import files
from ..system.hooks import last_line
from .failures import WorkerDied, WorkerFailed
from .framing import Framing
from .process_family import ProcessFamily

# A worker that spins cannot be told from one that works. It gets half of the action's timeout, and at most this.
REPLY_SECONDS_MAX = 600.0
# A worker hangs if it has used less than that share of one core for this long. An idle JVM uses a tenth of it.
STALL_SECONDS, STALL_CORE_SHARE = 10.0, 0.02
# A worker is killed for writing more than the first to its stderr, and is not used again after the second.
STDERR_BYTES_MAX, STDERR_KEPT_BYTES_MAX = 64 * MIB, 16 * MIB
_SAMPLE_SECONDS = 0.05
_PIPE_BYTES = 64 * KIB


class WorkerProcess:
    """It is started with the arguments, environment, folders and limits of `run`, whose `scratch` becomes its own."""

    def __init__(self, executor: LaunchingExecutor, run: Run, framing: Framing, run_folder: Path) -> None:
        self._framing = framing
        self._run = run
        self._launcher = Launcher(run_folder)
        self._pipes = contextlib.ExitStack()
        self._report: launcher.Report | None = None
        self._is_running = False
        self._cpu_seconds = 0.0
        self.is_stopped = self.may_have_survivors = False
        self.requests = self.memory_bytes = 0
        self.usage = Usage(wall_seconds=0)
        try:
            self._start(executor)
        except (MatchyardError, OSError) as error:
            self.kill()
            raise WorkerFailed(f"the worker cannot be started: {error}") from None

    def _start(self, executor: LaunchingExecutor) -> None:
        run = self._run
        limits = dataclasses.replace(
            run.limits, timeout_seconds=math.inf, grace_seconds=0, output_bytes=STDERR_BYTES_MAX
        )
        for folder in (run.scratch, run.scratch + b"/tmp"):
            os.mkdir(folder, 0o700)
        for path in (run.stdout, run.stderr):
            os.close(files.create(path))
        request = executor.request_for(dataclasses.replace(run, limits=limits))._replace(has_streams=True)
        with contextlib.ExitStack() as theirs:
            stdin, self._requests = os.pipe()
            theirs.callback(os.close, stdin)
            self._pipes.callback(os.close, self._requests)
            self._replies, stdout = os.pipe()
            theirs.callback(os.close, stdout)
            self._pipes.callback(os.close, self._replies)
            os.set_blocking(self._requests, False)
            self._launcher.start(request, [stdin, stdout])
        self._is_running = True
        self._family = ProcessFamily(self._launcher.pid)

    @property
    def is_fit(self) -> bool:
        """Whether it can take another request. It cannot if it has ended, or has written something unasked."""
        if not self._is_running or self.is_stopped:
            return False
        (poll := select.poll()).register(self._replies, select.POLLIN)
        try:
            if os.stat(self._run.stderr).st_size > STDERR_KEPT_BYTES_MAX:
                return False
        except OSError:
            return False
        # Some JSON workers end their line only after the reply has been read.
        while poll.poll(0):
            if not os.read(self._replies, _PIPE_BYTES).isspace():
                return False
        return True

    def ask(self, request: WorkRequest, run: Run, control: RunControl) -> WorkResponse | None:
        """Returns None if the run was stopped. Afterwards the worker is paused or dead, and `usage` is this run's."""
        self.requests += 1
        try:
            control.start_command(lambda: self._family.resume(run.limits.cores), self._stop, 0)
            try:
                reply = self._exchange(self._framing.encode(request), run.limits.timeout_seconds)
            finally:
                control.end_command()
        except WorkerFailed as failure:
            self.kill()
            if self.is_stopped:
                return None
            why = self._cause_of_death() if isinstance(failure, WorkerDied) else str(failure)
            raise type(failure)(why + self._last_words()) from None
        except BaseException:
            self.kill()
            raise
        return reply

    def _exchange(self, request: bytes, timeout_seconds: float) -> WorkResponse:
        seconds_max = min(timeout_seconds / 2, REPLY_SECONDS_MAX)
        started = progressed_at = time.monotonic()
        cpu_before = cpu_at_progress = self._cpu_seconds
        unsent, received, peak, reply = memoryview(request), bytearray(), 0, None
        poll = select.poll()
        poll.register(self._replies, select.POLLIN)
        poll.register(self._requests, select.POLLOUT)
        while reply is None:
            ready = dict(poll.poll(1000 * _SAMPLE_SECONDS))
            if self._requests in ready and not (unsent := unsent[self._write(unsent) :]):
                poll.unregister(self._requests)
            if self._replies in ready:
                received += self._read()
                if (reply := self._framing.reply_in(received)) is not None:
                    if unsent:
                        raise WorkerFailed("the worker answered before it had read the request")
                    if not self._family.pause():
                        self.kill()
            now, (cpu_seconds, self.memory_bytes) = time.monotonic(), self._family.sample()
            self._cpu_seconds, peak = max(self._cpu_seconds, cpu_seconds), max(peak, self.memory_bytes)
            self.usage = Usage(
                wall_seconds=now - started, cpu_seconds=self._cpu_seconds - cpu_before, peak_memory_bytes=peak
            )
            if self._cpu_seconds - cpu_at_progress >= STALL_SECONDS * STALL_CORE_SHARE:
                progressed_at, cpu_at_progress = now, self._cpu_seconds
            if reply is None and now - started > seconds_max:
                raise WorkerFailed(f"the worker did not answer within {format_duration(seconds_max)}")
            if reply is None and now - progressed_at > STALL_SECONDS:
                raise WorkerFailed(f"the worker neither answered nor worked for {format_duration(STALL_SECONDS)}")
        return reply

    def _write(self, data: memoryview) -> int:
        try:
            return os.write(self._requests, data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            raise WorkerDied from None

    def _read(self) -> bytes:
        if not (data := os.read(self._replies, _PIPE_BYTES)):
            raise WorkerDied
        return data

    def _stop(self, grace_max: float) -> None:
        self.is_stopped = True
        self._launcher.stop(0)

    def kill(self) -> None:
        """Returns when all of its processes have gone. It may be called again."""
        if self._is_running:
            self._is_running = False
            self._launcher.stop(0)
            with contextlib.suppress(LauncherLost):
                self._report = self._launcher.wait()
            self.may_have_survivors = self._report is not None and self._report.survivors
            if self._report is None or not launcher.ADOPTS_ORPHANS:
                kill_strays_of(self._run)
        self._launcher.close()
        self._pipes.close()

    def _cause_of_death(self) -> str:
        if (report := self._report) is None:
            return "the worker was killed"
        if report.cause == launcher.OUT_OF_MEMORY:
            return f"the worker used more than the action's {format_size(self._run.limits.memory_bytes)} of memory"
        if report.cause == launcher.TOO_MUCH_OUTPUT:
            return f"the worker wrote more than {format_size(STDERR_BYTES_MAX)} to its stderr"
        if report.cause in (launcher.UNSTARTED, launcher.UNWRITABLE):
            return f"the worker cannot run: {os.strerror(report.number)}"
        return f"the worker exited with {report.number}"

    def _last_words(self) -> str:
        with contextlib.suppress(OSError), open(self._run.stderr, "rb") as stderr:
            if line := last_line(stderr):
                return f" (its stderr ends: {line})"
        return ""
