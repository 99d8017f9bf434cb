"""Turns jobs and explanations into the messages that the Jobs and Fleet services show."""

from ....common.limits import ACTION_TIMEOUT_DEFAULT_SECONDS
from ....common.text import natural_key
from ....common.units import format_duration
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....protos.job_phases import spans_of, totals
from ....protos.pulled_image import image_warning, pulled_image
from ....protos.worker_use import worker_note
from ...core.explain import Explanation
from ...core.model import Job, State
from ..state.encoding import origin_of, progress_of
from ..state.job_record import AnyJob
from ..state.masking import mask


def job_view(job: AnyJob, *, with_result: bool = False, with_timings: bool = False) -> jobs_pb2.Job:
    origin, progress = origin_of(job), progress_of(job)
    view = jobs_pb2.Job(
        id=job.id,
        instance_name=origin.instance_name,
        spec=origin.spec,
        user=origin.user,
        submitted=origin.submitted,
        needs=origin.needs,
        arguments=origin.arguments,
        submitted_at=origin.submitted_at,
        deadline_at=job.start_by,
        state=job.state,  # type: ignore[arg-type]
        reason=job.reason,  # type: ignore[arg-type]
        started_at=job.attempts[-1].started_at if job.attempts and job.state != State.PENDING else 0,
        ready_at=job.ready_at,
        ended_at=job.ended_at,
        attempts=progress.attempts,
        notes=progress.notes,
        stopping=job.is_stopping,
    )
    mask(view.needs)  # An earlier release stored passwords in full.
    view.spec.priority = job.priority
    if outcome := job.outcome:
        view.cached = outcome.cached
        if outcome.code:
            view.status.code, view.status.message = outcome.code, outcome.message
        elif job.attempts and job.attempts[-1].usage.killer:
            view.status.message = job.attempts[-1].cause
        if outcome.exit_code is not None:
            view.exit_code = outcome.exit_code
        if outcome.result is not None and with_result:
            view.result.CopyFrom(outcome.result)
            if image := pulled_image(outcome.result):
                view.image = image.name
                view.notes.extend(filter(None, [image_warning(outcome.result)]))
            view.notes.extend(filter(None, [worker_note(outcome.result)]))
        elif outcome.result is not None and with_timings:
            view.result.execution_metadata.CopyFrom(outcome.result.execution_metadata)
    return view


def add_details(view: jobs_pb2.Job, job: AnyJob, now: float) -> None:
    """Adds what a full record has, and a listing does not. `view` has to have its result."""
    action = re_pb.Action.FromString(origin_of(job).action)
    view.input_root_digest.CopyFrom(action.input_root_digest)
    view.timeout_seconds = action.timeout.ToNanoseconds() / 1e9 or ACTION_TIMEOUT_DEFAULT_SECONDS
    view.phase_seconds.update(totals(spans_of(view, now)))


def explanation_view(explanation: Explanation) -> jobs_pb2.Explanation:
    view = jobs_pb2.Explanation(summary=explanation.summary, hints=explanation.hints, jobs_ahead=explanation.jobs_ahead)
    view.notes.extend(explanation.notes)
    for row in explanation.rows:
        examples = sorted(row.examples, key=natural_key)
        view.rows.add(verdict=row.verdict, count=row.count, text=row.text, key=row.key, example_bots=examples)
    return view


def standing(job: AnyJob, now: float) -> str:
    """For a job that runs, or has ended without an error."""
    outcome = job.outcome
    if outcome is None:
        attempt = job.attempts[-1]
        if attempt.awaited_restart:
            waited = format_duration(now - attempt.ended_at)
            return f"its command has succeeded, and it has waited {waited} for {attempt.bot_id} to start again"
        running = f"it has been running on {attempt.bot_id} for {format_duration(now - attempt.started_at)}"
        holdup = job.lease.holdup if isinstance(job, Job) and job.lease else ""
        stopping = f"it is being {attempt.cause}, and will wait to start again" if attempt.preempted_for else ""
        return "; ".join(filter(None, [running, stopping, holdup]))
    if outcome.cached:
        return "it was answered from the cache"
    if (last := job.attempts[-1]).usage.killer:
        return f"it ran on {last.bot_id} and was {last.cause}"
    return f"it ran on {job.attempts[-1].bot_id} and exited with code {outcome.exit_code}"
