"""Runs one command while its caller waits, and reports why it is queued, its live output and its result.

The operation alone decides the outcome. Only Matchyard offers the reasons and the live output, so a failure to get them
is ignored. The stored output then supplies whatever was not shown.
"""

import contextlib
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from ..common.errors import Code, MatchyardError, Unimplemented
from ..protos import jobs_pb2
from ..protos import remote_execution_pb2 as re_pb
from ..protos.pulled_image import image_warning
from ..storage.digests import EMPTY, Digest, new_hasher
from . import decode, threads
from .blobs import Blobs
from .command import Command, Upload, output_path
from .connection import Closed, Connection
from .files import download_outputs
from .logs import JOBS, LogReader
from .operations import Execution, error_of
from .values import Explanation, JobState, LogChunk, Result, Stream

OnOutput: TypeAlias = Callable[[Stream, bytes], object]
OnProgress: TypeAlias = Callable[[str], object]

# A command that ends sooner needs neither a reason nor live output.
QUIET_SECONDS = 0.25
EXPLAIN_EVERY_SECONDS = 2.0
EXPLAIN_TIMEOUT_SECONDS = 5.0
# This bounds the memory that a slow reader costs.
EVENTS_MAX = 16


class _OutputRelay:
    """Passes one stream's output to the caller, and remembers how much of it the caller has been given."""

    def __init__(self, stream: Stream, blobs: Blobs, on_output: OnOutput) -> None:
        self._stream, self._blobs, self._on_output = stream, blobs, on_output
        self._hasher, self._size = new_hasher(blobs.function), 0

    def add(self, data: bytes) -> None:
        self._hasher.update(data)
        self._size += len(data)
        self._on_output(self._stream, data)

    def finish(self, raw: bytes, stored: re_pb.Digest, on_progress: OnProgress) -> None:
        """Gives the rest of the final output, or all of it if what was shown is not its start."""
        function = self._blobs.function
        digest = Digest.from_proto(stored, function) if stored.hash else Digest.of(raw, function)
        if digest in (EMPTY[function], Digest(self._hasher.hexdigest(), self._size, function)):
            return

        def chunks() -> Iterable[bytes]:
            return [raw] if raw else self._blobs.stream(digest)

        if not self._give_rest(chunks()):
            on_progress(f"the last attempt wrote a different {self._stream}, which follows whole")
            for chunk in chunks():
                self._on_output(self._stream, chunk)

    def _give_rest(self, chunks: Iterable[bytes]) -> bool:
        start, to_skip = new_hasher(self._blobs.function), self._size
        for chunk in chunks:
            start.update(skipped := chunk[:to_skip])
            to_skip -= len(skipped)
            if rest := chunk[len(skipped) :]:
                if start.hexdigest() != self._hasher.hexdigest():
                    return False
                self._on_output(self._stream, rest)
        return start.hexdigest() == self._hasher.hexdigest()


class _ExecutionWatcher:
    """Listens to the server on background threads, which pass what they hear to the caller through `events`."""

    def __init__(self, connection: Connection, execution: Execution, *, with_output: bool) -> None:
        self._connection, self._execution, self._with_output = connection, execution, with_output
        self.events: threads.Mailbox[Explanation | LogChunk | re_pb.ExecuteResponse] = threads.Mailbox(EVENTS_MAX)
        self._is_over, self._has_changed = threading.Event(), threading.Event()
        self._log: LogReader | None = None
        self.job_id: int | None = None

    def start(self) -> None:
        for work in (self._follow_operation, self._follow_job):
            threads.start(work)

    def close(self) -> None:
        self.events.close()
        if self._log:
            self._log.cancel()
        self._execution.abandon()

    def _follow_operation(self) -> None:
        try:
            for _ in self._execution.updates():
                self._has_changed.set()
                if self._execution.response is not None:
                    self.events.put(self._execution.response)
        except Exception as error:
            self.events.put(error)
        finally:
            self._is_over.set()
            self._has_changed.set()

    def _follow_job(self) -> None:
        followed = None
        self._is_over.wait(QUIET_SECONDS)
        while not self._is_over.is_set():
            self._has_changed.clear()
            try:
                explanation = _explain(self._connection, self._execution.name)
            except (Unimplemented, Closed):
                return
            except MatchyardError:
                explanation = None
            if explanation:
                self.job_id = explanation.job_id
                self.events.put(explanation)
                # Only the first job's log is followed. If the action is sent again, the stored output follows it.
                if self._with_output and not followed and explanation.state is JobState.RUNNING:
                    followed = explanation.job_id
                    threading.Thread(target=self._follow_log, args=[followed], daemon=True).start()
            self._has_changed.wait(EXPLAIN_EVERY_SECONDS)

    def _follow_log(self, job_id: int) -> None:
        self._log = LogReader(self._connection, job_id, follow=True)
        if not self.events.is_closed:
            with contextlib.suppress(MatchyardError):
                for chunk in self._log:
                    self.events.put(chunk)


def _explain(connection: Connection, operation_name: str) -> Explanation | None:
    if not operation_name:
        return None
    request = jobs_pb2.ExplainJobRequest(operation_name=operation_name)
    return decode.explanation(connection.call_once(JOBS, "ExplainJob", request, EXPLAIN_TIMEOUT_SECONDS))


def _await_response(
    watch: _ExecutionWatcher, relays: Mapping[Stream, _OutputRelay], on_progress: OnProgress
) -> re_pb.ExecuteResponse:
    last_reason, first_attempt, has_restarted = "", None, False
    while not isinstance(event := watch.events.take(), re_pb.ExecuteResponse):
        if isinstance(event, LogChunk):
            first_attempt = event.attempt if first_attempt is None else first_attempt
            if event.attempt == first_attempt:
                relays[event.stream].add(event.data)
            elif not has_restarted:
                has_restarted = True
                on_progress("the command has started again; the rest of its output comes when it ends")
        elif event.state is JobState.PENDING and event.summary != last_reason:
            last_reason = event.summary
            on_progress(f"job {event.job_id} waits: {last_reason}")
        elif event.state is JobState.RUNNING and last_reason:
            last_reason = ""
            on_progress(f"job {event.job_id} has started")
    return event


def _fate(execution: Execution, job_id: int | None) -> str:
    """Says what has become of an interrupted command."""
    job = f"job {job_id}" if job_id else "the command"
    if execution.is_cancelled:
        return f"cancelled {job}"
    if execution.response is not None:
        return f"{job} had already ended"
    return f"the server has not confirmed that {job} is cancelled, but cancels work that nobody waits for"


def execute(
    connection: Connection,
    command: Command,
    *,
    priority: int,
    download_to: Path | None,
    executable: Mapping[str, bool],
    on_output: OnOutput | None,
    on_progress: OnProgress,
    request_id: str = "",
) -> Result:
    upload = Upload(connection)
    try:
        action = upload.add(command)
        upload.send()
    except KeyboardInterrupt:
        on_progress("cancelled the command before it was sent")
        raise
    blobs = Blobs(connection, function=action.function)
    kept: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
    relays = {
        stream: _OutputRelay(stream, blobs, on_output or (lambda name, data: kept[name].extend(data)))
        for stream in kept
    }

    execution = Execution(
        connection, upload, action, shlex.join(command.arguments), priority=priority, request_id=request_id
    )
    watch = _ExecutionWatcher(connection, execution, with_output=on_output is not None)
    try:
        with contextlib.closing(watch):
            watch.start()
            response = _await_response(watch, relays, on_progress)
    except KeyboardInterrupt:
        on_progress(_fate(execution, watch.job_id))
        raise

    result, timed_out = response.result, response.status.code == Code.DEADLINE_EXCEEDED
    relays["stdout"].finish(result.stdout_raw, result.stdout_digest, on_progress)
    relays["stderr"].finish(result.stderr_raw, result.stderr_digest, on_progress)
    if response.status.code and not timed_out:
        raise error_of(response.status)
    if warning := image_warning(result):
        on_progress(f"Warning: {warning}")
    modes = {output_path(path): is_executable for path, is_executable in executable.items()}
    for file in result.output_files:
        file.is_executable = modes.get(file.path, file.is_executable)
    outputs = decode.outputs(result, action.function)
    job_id = None
    with contextlib.suppress(MatchyardError):
        job_id = explanation.job_id if (explanation := _explain(connection, execution.name)) else None
    return Result(
        exit_code=None if timed_out else result.exit_code,
        timed_out=timed_out,
        stdout=bytes(kept["stdout"]),
        stderr=bytes(kept["stderr"]),
        outputs=outputs,
        downloaded=tuple(download_outputs(blobs, result, download_to)) if download_to and outputs else (),
        bot=result.execution_metadata.worker,
        cached=response.cached_result,
        job_id=job_id,
        operation=execution.name,
        action_digest=action,
    )
