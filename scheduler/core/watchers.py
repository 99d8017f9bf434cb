"""Whether anybody still wants the result of a build tool's action.

A build tool shows that it does by keeping a stream open, or by polling. An action that nobody watches is set aside, so
that it does not start. It goes back to its place if its client returns, and is cancelled if none does in time.
"""

from collections.abc import Callable, Mapping

from ...common.units import format_duration
from .agenda import Agenda
from .model import Caller, Job, Policy

POLL_COUNTS_SECONDS = 10.0  # For how long after a poll its caller counts as watching.


class Watchers:
    def __init__(
        self,
        policy: Policy,
        agenda: Agenda,
        live: Mapping[int, Job],
        cancel_caller: Callable[[Job, Caller, str, float], None],
    ) -> None:
        self._policy = policy
        self._agenda = agenda
        self._live = live
        self._cancel_caller = cancel_caller
        self.changed: dict[int, None] = {}  # The ids of jobs whose watchers have changed since the last `settle`.

    def watch(self, job: Job, caller: Caller, change: int, now: float) -> None:
        """Notes that a watcher came (1), went (-1) or only polled (0)."""
        caller.watchers += change
        if not change:
            caller.polled_until = now + POLL_COUNTS_SECONDS
        if job.id in self._live:
            self.start_timeout(job, caller, now)
            self.changed[job.id] = None

    def is_watched(self, job: Job, now: float) -> bool:
        """If only a recent poll makes this true, the job is looked at again when that poll stops counting."""
        until = -1.0
        for caller in job.callers:
            if not caller.cancelled:
                if caller.watchers or caller.detached:
                    return True
                until = max(until, caller.polled_until)
        if until > now:
            self._agenda.at(until, self._check_poll, job.id)
        return until > now or not job.callers

    def take_moves(self, now: float) -> list[Job]:
        """The waiting jobs that have to leave the queue, or to go back into it."""
        changed, self.changed = self.changed, {}
        jobs = filter(None, map(self._live.get, changed))
        return [
            job for job in jobs if (job.shape or job.is_set_aside) and self.is_watched(job, now) == job.is_set_aside
        ]

    def start_timeout(self, job: Job, caller: Caller, now: float) -> None:
        """If the caller is not watching, its time to return starts afresh."""
        if not (caller.watchers or caller.detached or caller.cancelled):
            if not caller.unwatched_since:
                self._agenda.at(now + self._policy.unwatched_timeout, self._check_timeout, (job.id, caller))
            caller.unwatched_since = now

    def _check_poll(self, job_id: int, now: float) -> None:
        job = self._live.get(job_id)
        if job and all(caller.polled_until <= now for caller in job.callers):
            self.changed[job_id] = None

    def _check_timeout(self, subject: tuple[int, Caller], now: float) -> None:
        job, caller = self._live.get(subject[0]), subject[1]
        due = self._agenda.counted_from(caller.unwatched_since) + self._policy.unwatched_timeout
        if job is None or caller.watchers or caller.detached or caller.cancelled:
            caller.unwatched_since = 0.0
        elif due > now:
            self._agenda.at(due, self._check_timeout, subject)
        else:
            why = f"nobody watched it for {format_duration(self._policy.unwatched_timeout)}"
            self._cancel_caller(job, caller, why, now)
