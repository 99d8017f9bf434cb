"""A job that has ended, as the database has it."""

from dataclasses import dataclass

from ...core.model import Attempt, Caller, Job, Outcome, Reason, Request, State


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRecord:
    """Its fields mean what those of the core's `Job` do, so that one view can show either."""

    id: int
    request: Request
    instance: str
    user: str
    priority: int
    notes: tuple[str, ...]
    state: State
    reason: Reason
    attempts: tuple[Attempt, ...]
    callers: tuple[Caller, ...]
    outcome: Outcome | None  # None for an unfinished job, which only a history of a bot reads from the database.
    submitted_at: float
    start_by: float
    ready_at: float
    ended_at: float
    is_stopping: bool = False


# The core's own object goes on changing between awaits. A record does not.
AnyJob = Job | JobRecord
