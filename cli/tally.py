"""Sums up jobs that have ended: how many of each state, which failed, and which did not make an output."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..common.text import clip
from .output import note, warn
from .views import count_by_state, label, outcome

if TYPE_CHECKING:
    from ..client import Job

JOBS_NAMED_MAX = 20


def print_tally(jobs: Sequence["Job"]) -> None:
    """Jobs that failed by themselves come before those that were cancelled, or only waited for a failure."""
    from ..client import JobState, Reason

    incomplete = [job for job in jobs if job.missing_outputs and job.state is JobState.COMPLETED]
    for job in incomplete[:JOBS_NAMED_MAX]:
        warn(f"{_title(job)} did not make {clip(', '.join(job.missing_outputs), 400)}")
    if rest := len(incomplete[JOBS_NAMED_MAX:]):
        warn(f"{rest:,} more did not make an output either")
    if ran := [job for job in jobs if job.exit_code]:
        note(f"For the output, run `matchyard job logs {max(ran, key=lambda job: job.exit_status).id}`.")
    if len(jobs) < 2:
        return
    note(count_by_state(jobs))
    copies = {job.retry_of: job.id for job in sorted(jobs, key=lambda job: job.id)}
    failures = [job for job in jobs if job.state is not JobState.COMPLETED]
    failures.sort(key=lambda job: job.state is JobState.CANCELLED or job.reason is Reason.DEPENDENCY_NEVER_SATISFIED)
    for job in failures[:JOBS_NAMED_MAX]:
        latest = copies.get(job.retry_of or job.id, job.id)
        note(f"  {_title(job)}: {clip(outcome(job), 200)}" + (f"; retried as job {latest}" if latest != job.id else ""))
    if rest := len(failures[JOBS_NAMED_MAX:]):
        note(f"  and {rest:,} more: see `matchyard job list --state failed,cancelled`")
    if any(copies.get(job.retry_of or job.id, job.id) != job.id for job in failures):
        note("To leave out the jobs that were retried, use `matchyard job wait --latest` with --group or --tag.")


def _title(job: "Job") -> str:
    return f"job {job.id} ({clip(label(job), 100)})" if label(job) else f"job {job.id}"
