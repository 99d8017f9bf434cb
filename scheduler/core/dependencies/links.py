"""Holds a job back until those that it waits for have ended, and then queues it, starts it or fails it."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from ....common.errors import Code
from ..agenda import Agenda
from ..attempts.outcomes import RAN_CODES
from ..backlog import Backlog, Work
from ..effects import InputsDue, JobChanged
from ..matching.fleet_dependent_needs import interpret
from ..model import Job, Lease, Outcome, Reason, State
from ..placement.job_pairs import can_follow
from ..placement.placement import Placement
from ..queueing import Queueing
from ..waits import Waits
from .batches import Batches
from .handovers import Handovers
from .rollout_order import RolloutOrder

STEPS_PER_SETTLE_MAX = 32  # Of the backlog.


class Links:
    def __init__(
        self,
        agenda: Agenda,
        placement: Placement,
        backlog: Backlog,
        live: dict[int, Job],
        queueing: Queueing,
        waits: Waits,
        batches: Batches,
        rollouts: RolloutOrder,
        handovers: Handovers,
        end: Callable[[Job, State, Reason, Outcome, float], None],
    ) -> None:
        self._agenda = agenda
        self._placement = placement
        self._backlog = backlog
        self._live = live
        self._queueing = queueing
        self._waits = waits
        self._batches = batches
        self._rollouts = rollouts
        self._handovers = handovers
        self._end = end
        self._dependents: dict[int, dict[int, Job]] = {}
        self._followers: dict[int, Job] = {}  # The second of each pair, by the id of the first.
        self._endings: dict[int, dict[int, State]] = {}  # For each submission that `admit` has not linked yet.
        self._ended: deque[tuple[Job, Lease | None]] = deque()

    # Arriving

    def join_groups(self, job: Job) -> None:
        if job.stop_after_failures:
            self._batches.join(job)
        if job.rollout:
            self._rollouts.join(job)

    def admit(self, jobs: Sequence[Job], ended: dict[int, State]) -> Work:
        """Links every job to those that it waits for, and only then lets any start, the most urgent first."""
        self._endings[id(ended)] = ended
        order: list[tuple[int, float, int, Job]] = []
        for job in jobs:
            now = yield
            if job.id in self._live:
                self.link(job)
                self.catch_up(job, ended, now)
                if not job.follows:
                    job.blockers += 1
                    seconds = self._placement.run_history.expected_seconds(job)
                    heapq.heappush(order, (job.priority, -seconds, job.id, job))
        del self._endings[id(ended)]
        while order:
            now = yield
            job = heapq.heappop(order)[-1]
            job.blockers -= 1
            if job.id in self._live and not job.blockers and not self._batches.stop_if_failing(job, now):
                self.take_turn(job, now)

    def catch_up(self, job: Job, ended: Mapping[int, State], now: float) -> None:
        """Ends a waiting job that can never start, because of what happened before it was linked or restored."""
        if job.state == State.PENDING and not self._batches.stop_if_failing(job, now):
            if job.follows and job.follows not in self._live:
                self._cannot_follow(job, now)
            else:
                self.check_dependencies(job, ended, now)

    def check_dependencies(self, job: Job, ended: Mapping[int, State], now: float) -> None:
        if failed := [i for i in job.after if ended.get(i, State.COMPLETED) != State.COMPLETED]:
            self._never_satisfied(job, f"job {failed[0]} ended {ended[failed[0]].name}", now)

    def link(self, job: Job) -> None:
        if job.after or job.after_any or job.follows:
            if job.follows in self._live:
                self._followers[job.follows] = job
            for other in self._live.keys() & {*job.after, *job.after_any, job.follows}:
                self._block(job, other)
            for other in job.input_from:
                self._handovers.join(job, other, has_ended=other not in self._live)
        if job.deadline:
            self._waits.time_deadline(job)

    def _block(self, job: Job, other: int) -> None:
        self._dependents.setdefault(other, {})[job.id] = job
        job.blockers, job.ready_at = job.blockers + 1, 0.0

    def take_turn(self, job: Job, now: float) -> None:
        if ahead := self._rollouts.ahead_of(job):
            self._block(job, ahead)
        elif job.input_from:
            self._agenda.emit(InputsDue(job))
        else:
            self._queueing.enqueue(job, now)

    def with_followers(self, job: Job) -> list[Job]:
        """The job, and those that run back to back after it."""
        jobs = [job]
        while follower := self._followers.get(jobs[-1].id):
            jobs.append(follower)
        return jobs

    # What an ending means for other jobs

    def note_end(self, job: Job, lease: Lease | None) -> None:
        """`lease` is the one that the job has just given up, if it ran to its end."""
        for ended in self._endings.values():
            ended[job.id] = job.state
        if job.rollout:
            self._rollouts.leave(job)
        if self._handovers.takers:
            self._handovers.note_end(job)
        if job.id in self._dependents or job.stop_after_failures:
            self._ended.append((job, lease))

    def settle(self, now: float) -> None:
        """Passes endings on to dependent jobs. It loops and does not recurse, as a chain may be thousands long."""
        steps = STEPS_PER_SETTLE_MAX
        while self._ended or self._backlog.new:
            while self._ended:
                self._pass_on(*self._ended.popleft(), now)
            steps = self._backlog.start(now, steps)

    def _pass_on(self, job: Job, lease: Lease | None, now: float) -> None:
        if job.stop_after_failures:
            self._batches.leave(job, now)
        dependents = self._dependents.pop(job.id, {})
        # The second of a pair cannot wait, or another job would take the first's place on the bot.
        if (follower := self._followers.pop(job.id, None)) and lease and follower.id in self._live:
            self._unblock(dependents.pop(follower.id), job, lease, now)
        if dependents:
            self._backlog.add(self._unblock_all(dependents.values(), job))

    def _unblock_all(self, jobs: Iterable[Job], ended: Job) -> Work:
        for job in sorted(jobs, key=attrgetter("priority")):
            now = yield
            if job.id in self._live:
                self._unblock(job, ended, None, now)

    def _unblock(self, job: Job, ended: Job, lease: Lease | None, now: float) -> None:
        job.blockers -= 1
        if not job.blockers:
            job.ready_at = now
        if self._batches.stop_if_failing(job, now):
            return
        if ended.state != State.COMPLETED and ended.id in job.after:
            self._never_satisfied(job, f"job {ended.id} ended {ended.state.name}", now)
        elif ended.id == job.follows:
            job.demand = interpret(self._placement.fleet, job.demand, now)
            ran = ended.outcome is not None and ended.outcome.code in RAN_CODES
            if lease and ran and not job.blockers and can_follow(job.demand, lease):
                self._placement.start(job, lease.bot, lease.devices, now)
            else:
                self._cannot_follow(job, now)
        elif not job.blockers and not job.follows:
            self._agenda.emit(JobChanged(job))
            self.take_turn(job, now)

    def _cannot_follow(self, job: Job, now: float) -> None:
        self._never_satisfied(job, f"it cannot run straight after job {job.follows} on the same bot", now)

    def _never_satisfied(self, job: Job, why: str, now: float) -> None:
        outcome = Outcome(Code.FAILED_PRECONDITION, f"its dependency can never be met: {why}")
        self._end(job, State.FAILED, Reason.DependencyNeverSatisfied, outcome, now)
