"""Keeps the unfinished jobs: takes each in, tracks its callers, and ends it exactly once."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ...common.errors import Code, Exhausted
from ...common.text import clip, count
from .agenda import Agenda
from .attempts.attempts import Attempts
from .attempts.outcomes import ending_of
from .backlog import Backlog, Work
from .dependencies.batches import Batches
from .dependencies.handovers import Handovers
from .dependencies.links import Links
from .dependencies.rollout_order import RolloutOrder
from .effects import BatchChanged, JobAccepted, JobChanged, JobEnded, RequestReplaced
from .matching.fleet_dependent_needs import interpret
from .model import Caller, Job, Lease, Outcome, Policy, Reason, Request, State
from .placement.placement import Placement
from .preemption.rounds import Preemption
from .queueing import Queueing
from .waits import Waits
from .watchers import Watchers

CALLERS_PER_JOB_MAX = 256  # Past this, an identical Execute gets a run of its own.


class Jobs:
    def __init__(self, policy: Policy, agenda: Agenda, placement: Placement) -> None:
        live: dict[int, Job] = {}
        self.live = live  # The unfinished ones. Only the database knows the others.
        self.watchers = Watchers(policy, agenda, live, self.cancel_caller)
        self.backlog = backlog = Backlog()
        self.handovers = handovers = Handovers(agenda)
        self.preemption = Preemption(agenda, placement, backlog, self._preempt)
        rollouts, batches = RolloutOrder(), Batches(agenda, backlog, self.cancel)
        self.waits = waits = Waits(policy, agenda, placement, live, rollouts, handovers, self.preemption, self._end)
        self._queueing = queueing = Queueing(agenda, placement, live, self.watchers, backlog, waits)
        self.links = Links(agenda, placement, backlog, live, queueing, waits, batches, rollouts, handovers, self._end)
        self.attempts = Attempts(policy, agenda, placement, live, queueing, waits, batches, self._end)
        self.batches, self.stopping, self.restarts = batches.by_id, self.attempts.stopping, self.attempts.restarts
        self._policy = policy
        self._agenda = agenda
        self._placement = placement
        self._limits_queues = any(limits.queued is not None for limits in (policy.default_user, *policy.users.values()))
        self._mergeable: dict[str, Job] = {}
        self._live_by_user: Counter[str] = Counter()

    # Arriving

    def submit(self, jobs: Sequence[Job], now: float, ended: Mapping[int, State] | None = None) -> None:
        """Accepts all of the jobs or none. `ended` has the state of each dependency that has already ended.

        A job that comes with an outcome (a cache hit, or missing inputs) is only recorded.
        """
        self._check_room([job for job in jobs if job.outcome is None])
        for job in jobs:
            job.submitted_at = now
            self._agenda.emit(JobAccepted(job))
            self.adopt(job, now)
        for job in jobs:
            if job.outcome:
                self._end_with(job, job.outcome, now)
            elif ended:
                self.links.check_dependencies(job, ended, now)

    def submit_many(self, jobs: Sequence[Job], ended: dict[int, State], failures: int = 0) -> Work:
        """Like `submit`, for the unfinished jobs of one large request. The caller stores them, with this change.

        They are accepted at once, and reach the queue through the work that this returns, which is in the backlog.
        `failures` is how many others of the request have already failed, and count towards stopping these.
        """
        self._check_room(jobs)
        self.live.update({job.id: job for job in jobs})
        self._live_by_user.update([job.user for job in jobs])
        for job in jobs:
            if job.stop_after_failures or job.rollout:
                self.links.join_groups(job)
        if failures and jobs and (batch := self.batches.get(jobs[0].batch_id)):
            batch.failures = failures
            self._agenda.emit(BatchChanged(batch.id, batch))
        self.backlog.add(work := self.links.admit(jobs, ended))
        return work

    def adopt(self, job: Job, now: float) -> None:
        """Takes in a new job, or a stored one after a restart. Its dependencies come first."""
        self.live[job.id] = job
        self._live_by_user[job.user] += 1
        if job.merge_key and not job.outcome:
            self._mergeable[job.merge_key] = job
        if job.stop_after_failures or job.rollout:
            self.links.join_groups(job)
        for caller in job.callers:
            self.watchers.start_timeout(job, caller, now)
        if job.state == State.RUNNING:
            job.demand = interpret(self._placement.fleet, job.demand, now)
        if job.state != State.PENDING or job.outcome:
            return
        self.links.link(job)
        if not job.blockers:
            self.links.take_turn(job, now)

    def join(self, merge_key: str, caller: Caller, priority: int, now: float) -> Job | None:
        """Adds a caller to the unfinished job for the same action, if there is one."""
        job = self._mergeable.get(merge_key)
        if job is None or len(job.callers) >= CALLERS_PER_JOB_MAX:
            return None
        job.callers += (caller,)
        self.watchers.changed[job.id] = None
        self.watchers.start_timeout(job, caller, now)
        if priority < job.priority:
            self._queueing.change_priority(job, priority, now)
        self._agenda.emit(JobChanged(job))
        return job

    def _check_room(self, jobs: Sequence[Job]) -> None:
        if jobs and len(self.live) + len(jobs) > self._policy.jobs_max:
            raise Exhausted(f"the queue is at its limit of {self._policy.jobs_max:,} unfinished jobs: try again later")
        for user in {job.user for job in jobs} if self._limits_queues else ():
            limit = self._policy.limits(user).queued
            if limit is not None:
                share = self._placement.queue.users.get(user)
                waiting = self._live_by_user[user] - (share.running if share else 0)
                if waiting + sum(job.user == user for job in jobs) > limit:
                    raise Exhausted(f"{clip(user)} may have at most {count(limit, 'queued job')}: try again later")
        self._placement.fleet.check_room(jobs)

    # Waiting

    def change_priority(self, job: Job, priority: int, now: float) -> None:
        self._queueing.change_priority(job, priority, now)
        self._agenda.emit(JobChanged(job))

    def supply_inputs(self, job: Job, request: Request, hit: Outcome | None, now: float) -> None:
        """Answers `InputsDue` for an unfinished job. `hit` is the cached result of the new request, if it has one."""
        self.handovers.leave(job)
        job.request, job.input_from = request, ()
        self._agenda.emit(RequestReplaced(job))
        if hit:
            self._end_with(job, hit, now)
        elif not job.follows:
            self.links.take_turn(job, now)

    def fail_inputs(self, job: Job, outcome: Outcome, now: float) -> None:
        if job.id in self.live:
            self._end_with(job, outcome, now)

    # Callers

    def cancel_caller(self, job: Job, caller: Caller, why: str, now: float) -> None:
        """The job goes on while any other caller wants it."""
        if job.id in self.live and not caller.cancelled:
            caller.cancelled = why
            self.watchers.changed[job.id] = None
            self._agenda.emit(JobChanged(job))
            if all(other.cancelled for other in job.callers):
                self.cancel(job, why, now)

    def delete_caller(self, job: Job, caller: Caller) -> None:
        """Forgets the operation without cancelling the job."""
        caller.deleted = caller.detached = True
        self.watchers.changed[job.id] = None
        self._agenda.emit(JobChanged(job))

    # Ending

    def cancel(self, job: Job, why: str, now: float) -> None:
        if job.id in self.live:
            if job.lease:
                self.attempts.cancel(job.lease, why, now)
            self._end(job, State.CANCELLED, Reason.NoReason, Outcome(Code.CANCELLED, why), now)

    def fail_unmatched(self, job: Job, why: str, now: float) -> None:
        """Ends a waiting job for which no bot will come."""
        outcome = Outcome(Code.FAILED_PRECONDITION, why, instance_message=why)
        self._end(job, State.FAILED, Reason.NoMatchingBot, outcome, now)

    def _preempt(self, lease: Lease, urgent: Job, now: float) -> None:
        self.attempts.preempt(lease, urgent, now)

    def _end_with(self, job: Job, outcome: Outcome, now: float) -> None:
        self._end(job, *ending_of(outcome), outcome, now)

    def _end(
        self, job: Job, state: State, reason: Reason, outcome: Outcome, now: float, lease: Lease | None = None
    ) -> None:
        job.move(state)
        job.end_reason, job.outcome, job.ended_at = reason, outcome, now
        if job.awaited_restart:
            self.restarts.note_end(job)
        if job.blockers:
            job.ready_at = now
        if job.shape:
            self._placement.dequeue(job, now)
        del self.live[job.id]
        self.links.note_end(job, lease)
        if job.deadline:
            self.waits.forget_deadline()
        self._live_by_user[job.user] -= 1
        if not self._live_by_user[job.user]:
            del self._live_by_user[job.user]
        if self._mergeable.get(job.merge_key) is job:
            del self._mergeable[job.merge_key]
        has_succeeded = state == State.COMPLETED and bool(job.attempts)
        self._agenda.emit(JobEnded(job, has_succeeded and job.request.cacheable and not outcome.is_pretended))

    def settle(self, now: float) -> None:
        self._queueing.follow_changes(now)
        self.links.settle(now)
        self.waits.time_newly_unmatched(now)
