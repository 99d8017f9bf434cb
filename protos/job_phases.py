"""Splits a job's life into phases, from its wait for other jobs to the upload of its outputs."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from . import jobs_pb2
from . import remote_execution_pb2 as re_pb

# "blocked" is the wait for other jobs, and "away" the time in which a bot could not reach the server.
# "restart" is the wait for the bot to start again, under --await-restart.
PHASES = ("blocked", "queued", "fetch", "run", "upload", "away", "lost", "restart")
# A bot finds the server again within about this long of its return.
_RECONNECT_SECONDS = 5.0


class Span(NamedTuple):
    phase: str
    start: float
    end: float
    attempt: int | None = None  # This indexes the job's attempts. It is None for time in the queue.


def _seconds(stamp: Timestamp) -> float:
    return stamp.seconds + stamp.nanos / 1e9


def spans_of(job: jobs_pb2.Job, now: float | None = None) -> list[Span]:
    """Returns spans that cover the time from the job's submission to its end without gaps, on the server's clock."""
    spans, at = [], job.submitted_at
    over = max(job.ended_at or now or time.time(), at)
    if job.ready_at or job.reason in (jobs_pb2.Dependency, jobs_pb2.DependencyNeverSatisfied):
        at = max(min(job.ready_at or over, over), at)
        spans.append(Span("blocked", job.submitted_at, at))
    for index, attempt in enumerate(job.attempts):
        start = max(attempt.started_at, at)
        end = max(attempt.ended_at or over, start)
        spans.append(Span("queued", at, start))
        if is_lost(job, index):
            spans.append(Span("lost", start, end, index))
        else:
            spans += _split(job.result.execution_metadata, start, end, index, attempt.server_back_at)
        at = end
    if job.attempts and job.attempts[-1].awaited_restart:
        spans.append(Span("restart", at, max(over, at)))
    elif not job.attempts or job.state == jobs_pb2.PENDING or at < over:
        spans.append(Span("queued", at, max(over, at)))
    return spans


def is_lost(job: jobs_pb2.Job, index: int) -> bool:
    """Whether that attempt has ended without giving the job its result."""
    attempt = job.attempts[index]
    if attempt.awaited_restart:
        return False
    if index < len(job.attempts) - 1 or job.state == jobs_pb2.PENDING or job.reason == jobs_pb2.BotLost:
        return True
    return attempt.launch_failed or attempt.handed_back or 0 < attempt.ended_at < job.ended_at


def mishap_of(job: jobs_pb2.Job, index: int) -> str:
    """What became of that attempt, in a word or two. It is empty if the job's own state tells."""
    attempt = job.attempts[index]
    if not is_lost(job, index):
        return ""
    if attempt.retried or attempt.preempted:
        return "retried" if attempt.retried else "pre-empted"
    return "handed back" if attempt.handed_back else "lost"


def _split(
    timings: re_pb.ExecutedActionMetadata, start: float, end: float, attempt: int, server_back_at: float
) -> Iterator[Span]:
    """Splits one attempt into its phases. The bot's clock may be wrong, so only its durations are used."""
    began, ended = _seconds(timings.execution_start_timestamp), _seconds(timings.execution_completed_timestamp)
    if not (began and ended):
        yield Span("run", start, end, attempt)
        return
    taken_up = _seconds(timings.worker_start_timestamp) or _seconds(timings.input_fetch_start_timestamp) or began
    run_start = min(start + max(began - taken_up, 0), end)
    run_end = min(run_start + max(ended - began, 0), end)
    if start < server_back_at < run_start:
        yield Span("away", start, start := server_back_at, attempt)
    yield Span("fetch", start, run_start, attempt)
    yield Span("run", run_start, run_end, attempt)
    if server_back_at > max(run_start, run_end - _RECONNECT_SECONDS):
        uploaded = _seconds(timings.output_upload_completed_timestamp) - _seconds(timings.output_upload_start_timestamp)
        upload_start = min(max(end - uploaded, server_back_at, run_end), end)
        yield Span("away", run_end, run_end := upload_start, attempt)
    yield Span("upload", run_end, end, attempt)


def totals(spans: Iterable[Span]) -> dict[str, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for span in spans:
        seconds[span.phase] += span.end - span.start
    return seconds
