"""Follows each job from its submission to its one ending, through its dependencies, callers and retries."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from ...common.errors import Code, Exhausted
from ...common.needs.comparisons import AMOUNT_SCALE
from ...common.needs.vocabulary import MEMORY
from ...common.text import clip, count
from ...common.units import format_size
from ...protos.dialect import KILLED_BY_KERNEL
from .agenda import Agenda
from .back_off import back_off_seconds
from .backlog import Backlog, Work
from .dependencies.handovers import Handovers
from .dependencies.rollout_order import RolloutOrder
from .effects import AnswerBot, BatchChanged, InputsDue, JobAccepted, JobChanged, JobEnded, RequestReplaced, ResultAdded
from .matching.fleet_dependent_needs import interpret
from .model import (
    Attempt,
    Batch,
    Bot,
    Caller,
    Job,
    Lease,
    LeaseState,
    Logs,
    Outcome,
    Policy,
    Reason,
    Report,
    Request,
    State,
    Usage,
)
from .placement.job_pairs import can_follow
from .placement.placement import Placement
from .preemption.rounds import Preemption
from .queueing import Queueing
from .waits import Waits
from .watchers import Watchers

if TYPE_CHECKING:
    from ...protos.remote_execution_pb2 import ActionResult

CALLERS_PER_JOB_MAX = 256  # Past this, an identical Execute gets a run of its own.
HAND_BACKS_MAX = 20  # Past this, handing a job back costs an attempt after all.
# A bot that hands a job back after this long has waited for something, such as a registry. That may go on for a week.
WAITED_SECONDS_MIN, HAND_BACKS_AFTER_WAITS_MAX = 600.0, 1000
STEPS_PER_SETTLE_MAX = 32  # Of the backlog.
STOPPING_SECONDS_MAX = 600.0  # How long readers of a cancelled job wait for what its command still writes.
# A bot reports these codes when the fault is its own, so another bot may do better.
RETRIED_CODES = frozenset(
    {
        Code.UNKNOWN,
        Code.INTERNAL,
        Code.UNAVAILABLE,
        Code.ABORTED,
        Code.RESOURCE_EXHAUSTED,
        Code.DATA_LOSS,
        Code.CANCELLED,
    }
)
_RAN_CODES = (Code.OK, Code.DEADLINE_EXCEEDED)


def ending_of(outcome: Outcome) -> tuple[State, Reason]:
    if outcome.code == Code.OK:
        return (State.FAILED, Reason.NonZeroExitCode) if outcome.exit_code else (State.COMPLETED, Reason.NoReason)
    return State.FAILED, Reason.Timeout if outcome.code == Code.DEADLINE_EXCEEDED else Reason.JobLaunchFailure


def _has_failed(outcome: Outcome) -> bool:
    """Whether the command ran, and then failed or timed out."""
    return outcome.code == Code.DEADLINE_EXCEEDED or (outcome.code == Code.OK and bool(outcome.exit_code))


def _cause(job: Job, outcome: Outcome) -> str:
    """How the job's last attempt ended, for one that is not the bot's fault."""
    killer = job.attempts[-1].usage.killer
    if outcome.code or not killer:
        return outcome.message if outcome.code else f"exit code {outcome.exit_code or 0}"
    if killer == KILLED_BY_KERNEL:
        return "killed by the kernel, because the bot ran out of memory"
    stated = dict(job.demand.needs.resources).get(MEMORY, 0) // AMOUNT_SCALE
    return f"killed for using more than its {format_size(stated)} of memory" if stated else "killed for its memory"


def _is_hand_back_free(job: Job, now: float) -> bool:
    earlier = [attempt.ended_at - attempt.started_at for attempt in job.attempts if attempt.handed_back]
    waits = sum(seconds >= WAITED_SECONDS_MIN for seconds in earlier)
    if now - job.attempts[-1].started_at >= WAITED_SECONDS_MIN:
        return waits < HAND_BACKS_AFTER_WAITS_MAX
    return len(earlier) - waits < HAND_BACKS_MAX


class Jobs:
    def __init__(self, policy: Policy, agenda: Agenda, placement: Placement) -> None:
        self.live: dict[int, Job] = {}  # The unfinished ones. Only the database knows the others.
        self.stopping: dict[int, Job] = {}  # Cancelled jobs whose commands may still be writing.
        self.batches: dict[int, Batch] = {}
        self.watchers = Watchers(policy, agenda, self.live, self.cancel_caller)
        self.backlog = Backlog()
        self.handovers = Handovers(agenda)
        self._policy = policy
        self._agenda = agenda
        self._placement = placement
        self._limits_queues = any(limits.queued is not None for limits in (policy.default_user, *policy.users.values()))
        self._mergeable: dict[str, Job] = {}
        self._dependents: dict[int, dict[int, Job]] = {}
        self._followers: dict[int, Job] = {}  # The second of each pair, by the id of the first.
        self._endings: dict[int, dict[int, State]] = {}  # For each submission that `_admit` has not linked yet.
        self._rollouts = RolloutOrder()
        self._live_by_user: Counter[str] = Counter()
        self._ended: deque[tuple[Job, Lease | None]] = deque()
        self.preemption = Preemption(agenda, placement, self.backlog, self._preempt)
        self.waits = Waits(
            policy, agenda, placement, self.live, self._rollouts, self.handovers, self.preemption, self._end
        )
        self._queueing = Queueing(agenda, placement, self.live, self.watchers, self.backlog, self.waits)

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
                self._check_dependencies(job, ended, now)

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
                self._join_groups(job)
        if failures and jobs and (batch := self.batches.get(jobs[0].batch_id)):
            batch.failures = failures
            self._agenda.emit(BatchChanged(batch.id, batch))
        self.backlog.add(work := self._admit(jobs, ended))
        return work

    def _admit(self, jobs: Sequence[Job], ended: dict[int, State]) -> Work:
        """Links every job to those that it waits for, and only then lets any start, the most urgent first."""
        self._endings[id(ended)] = ended
        order: list[tuple[int, float, int, Job]] = []
        for job in jobs:
            now = yield
            if job.id in self.live:
                self._link(job)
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
            if job.id in self.live and not job.blockers and not self._stop_if_failing(job, now):
                self._take_turn(job, now)

    def catch_up(self, job: Job, ended: Mapping[int, State], now: float) -> None:
        """Ends a waiting job that can never start, because of what happened before it was linked or restored."""
        if job.state == State.PENDING and not self._stop_if_failing(job, now):
            if job.follows and job.follows not in self.live:
                self._cannot_follow(job, now)
            else:
                self._check_dependencies(job, ended, now)

    def _check_dependencies(self, job: Job, ended: Mapping[int, State], now: float) -> None:
        if failed := [i for i in job.after if ended.get(i, State.COMPLETED) != State.COMPLETED]:
            self._never_satisfied(job, f"job {failed[0]} ended {ended[failed[0]].name}", now)

    def adopt(self, job: Job, now: float) -> None:
        """Takes in a new job, or a stored one after a restart. Its dependencies come first."""
        self.live[job.id] = job
        self._live_by_user[job.user] += 1
        if job.merge_key and not job.outcome:
            self._mergeable[job.merge_key] = job
        if job.stop_after_failures or job.rollout:
            self._join_groups(job)
        for caller in job.callers:
            self.watchers.start_timeout(job, caller, now)
        if job.state == State.RUNNING:
            job.demand = interpret(self._placement.fleet, job.demand, now)
        if job.state != State.PENDING or job.outcome:
            return
        self._link(job)
        if not job.blockers:
            self._take_turn(job, now)

    def _join_groups(self, job: Job) -> None:
        if job.stop_after_failures:
            if job.batch_id not in self.batches:
                self.batches[job.batch_id] = Batch(job.batch_id)
            self.batches[job.batch_id].members[job.id] = job
        if job.rollout:
            self._rollouts.join(job)

    def _link(self, job: Job) -> None:
        if job.after or job.after_any or job.follows:
            if job.follows in self.live:
                self._followers[job.follows] = job
            for other in self.live.keys() & {*job.after, *job.after_any, job.follows}:
                self._block(job, other)
            for other in job.input_from:
                self.handovers.join(job, other, has_ended=other not in self.live)
        if job.deadline:
            self.waits.time_deadline(job)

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

    def _block(self, job: Job, other: int) -> None:
        self._dependents.setdefault(other, {})[job.id] = job
        job.blockers += 1

    def _take_turn(self, job: Job, now: float) -> None:
        if ahead := self._rollouts.ahead_of(job):
            self._block(job, ahead)
        elif job.input_from:
            jobs = [job]
            while follower := self._followers.get(jobs[-1].id):
                jobs.append(follower)
            self._agenda.emit(InputsDue(tuple(jobs)))
        else:
            self._queueing.enqueue(job, now)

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
            self._take_turn(job, now)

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
        if job.id not in self.live:
            return
        if lease := job.lease:
            self._withdraw(lease, why, now)
            if lease.state == LeaseState.CANCELLED:
                job.is_stopping, self.stopping[job.id] = True, job
                self._agenda.at(now + STOPPING_SECONDS_MAX, self._note_stopped, job.id)
        self._end(job, State.CANCELLED, Reason.NoReason, Outcome(Code.CANCELLED, why), now)

    def time_out(self, lease: Lease, why: str, now: float) -> None:
        """Ends the attempt of a live lease whose bot has not enforced the timeout."""
        self._withdraw(lease, why, now)
        if not self._run_again(lease.job, None, now):
            self._end_with(lease.job, Outcome(Code.DEADLINE_EXCEEDED, why), now)

    def _preempt(self, lease: Lease, urgent: Job, now: float) -> None:
        """The job counts as running until its process has gone, so that it never runs twice at once."""
        job, attempt = lease.job, lease.job.attempts[-1]
        name = f"job {urgent.id}" if urgent.instance == job.instance else "a job of another instance"
        attempt.preempted_for, attempt.cause = urgent.id, f"pre-empted by {name}"
        if lease.told is None:
            self.lose(lease, attempt.cause, now)
        else:
            lease.state = LeaseState.CANCELLED
            self._agenda.emit(JobChanged(job))
            self._agenda.emit(AnswerBot(lease.bot.id))

    def _withdraw(self, lease: Lease, why: str, now: float) -> None:
        self._close_attempt(lease.job, why, now).preempted_for = 0
        if lease.told is None:
            self._placement.release(lease)
        else:
            lease.state = LeaseState.CANCELLED
            self._agenda.emit(AnswerBot(lease.bot.id))

    def _note_stopped(self, job_id: int, now: float) -> None:
        if job := self.stopping.pop(job_id, None):
            job.is_stopping = False

    def add_result(self, job: Job, result: "ActionResult | None", usage: Usage) -> None:
        """Adds what an ended job's command wrote and used before it was gone. How the job ended stays as it is."""
        assert job.outcome
        job.outcome, job.attempts[-1].usage = job.outcome._replace(result=result), usage
        self._agenda.emit(ResultAdded(job))

    def finish(self, lease: Lease, outcome: Outcome, handed_back: bool, now: float) -> None:
        """The bot has reported on a live lease."""
        job, code = lease.job, outcome.code
        self._placement.release(lease)
        if handed_back and _is_hand_back_free(job, now):
            self._close_attempt(job, f"handed back: {outcome.message}", now).handed_back = True
            self._retry(job, Reason.JobLaunchFailure, outcome, now, lease.bot)
        elif handed_back or code in RETRIED_CODES:
            cause = f"handed back: {outcome.message}" if handed_back else outcome.message or Code(code).name
            self._close_attempt(job, cause, now).launch_failed = not handed_back
            self._retry(job, Reason.JobLaunchFailure, outcome, now, lease.bot)
        else:
            attempt = self._close_attempt(job, _cause(job, outcome), now)
            if code in _RAN_CODES:
                self._placement.run_history.learn(job, attempt, has_succeeded=not (code or outcome.exit_code))
            if outcome.exit_code and self._placement.expected_memory.may_run_again(lease, now):
                self._retry(job, Reason.NonZeroExitCode, outcome, now)
            elif not (job.retries and _has_failed(outcome) and self._run_again(job, outcome.logs, now)):
                self._end_with(job, outcome, now, lease)

    def _run_again(self, job: Job, logs: Logs | None, now: float) -> bool:
        """Queues a job whose command has failed, if it has a retry left."""
        if job.retries_used >= job.retries:
            return False
        job.attempts[-1].retried, job.attempts[-1].logs = True, logs
        self._wait_again(job, 0.0, now)
        return True

    def take_stopped(self, lease: Lease, report: Report, now: float) -> None:
        """The bot has reported the end of a lease that one side has cancelled."""
        job, outcome = lease.job, report.outcome
        if job.lease is lease and (attempt := job.attempts[-1]).preempted_for:
            attempt.usage = report.usage
            # Another project's bot may report a command that exits on SIGTERM as if it had run to its end.
            is_own_ending = lease.told != LeaseState.CANCELLED or lease.bot.offer.is_current
            if report.state == LeaseState.COMPLETED and outcome.code in _RAN_CODES and is_own_ending:
                attempt.preempted_for = 0
                self.finish(lease, outcome, False, now)
                return
            attempt.logs = outcome.logs
        self.lose(lease, "the bot dropped the lease", now)

    def lose(self, lease: Lease, why: str, now: float) -> None:
        """The lease's process is gone, or has to be taken as gone, with no result."""
        self._placement.release(lease)
        self._note_stopped(lease.job.id, now)
        if lease.job.lease is lease and (attempt := lease.job.attempts[-1]).preempted_for:
            self._close_attempt(lease.job, attempt.cause, now)
            self._wait_again(lease.job, 0.0, now)
        elif lease.job.lease is lease:
            self._close_attempt(lease.job, why, now)
            self._retry(lease.job, Reason.BotLost, Outcome(Code.ABORTED, why), now)

    def _close_attempt(self, job: Job, cause: str, now: float) -> Attempt:
        attempt = job.attempts[-1]
        attempt.ended_at, attempt.cause = now, clip(cause, 1000)
        self._placement.detach(job)
        return attempt

    def _retry(self, job: Job, reason: Reason, outcome: Outcome, now: float, failed_on: Bot | None = None) -> None:
        attempts = job.attempts_counted
        # Run anywhere else, the second of a pair would not be comparable with the first.
        if job.follows or attempts >= (job.attempts_max or self._policy.attempts):
            last = job.attempts[-1]
            message = f"gave up after {count(len(job.attempts), 'attempt')}; on {clip(last.bot_id)}: {last.cause}"
            code = Code.ABORTED if outcome.code in (Code.OK, Code.CANCELLED) else outcome.code
            self._end(job, State.FAILED, reason, Outcome(code, message, result=outcome.result), now)
            return
        self._wait_again(job, self._back_off(job, failed_on, outcome.code, now) if failed_on else 0.0, now)

    def _wait_again(self, job: Job, pause_seconds: float, now: float) -> None:
        job.move(State.PENDING)
        self._agenda.emit(JobChanged(job))
        if pause_seconds:
            job.retry_at = now + pause_seconds
            self._agenda.at(job.retry_at, self._end_back_off, job.id)
        else:
            self._queueing.enqueue(job, now)
        if job.deadline:
            self.waits.time_deadline(job)
        self._stop_if_failing(job, now)

    def _back_off(self, job: Job, bot: Bot, code: int, now: float) -> float:
        elsewhere = self._placement.fleet.shape(job.demand._replace(avoid=frozenset({bot.id})), now)
        return back_off_seconds(job, bot, code, has_other_bot=self._queueing.has_other_bot(elsewhere), now=now)

    def _end_back_off(self, job_id: int, now: float) -> None:
        if job := self.live.get(job_id):
            job.retry_at = 0.0
            self._queueing.enqueue(job, now)

    def _end_with(self, job: Job, outcome: Outcome, now: float, lease: Lease | None = None) -> None:
        self._end(job, *ending_of(outcome), outcome, now, lease)

    def _cannot_follow(self, job: Job, now: float) -> None:
        self._never_satisfied(job, f"it cannot run straight after job {job.follows} on the same bot", now)

    def _never_satisfied(self, job: Job, why: str, now: float) -> None:
        outcome = Outcome(Code.FAILED_PRECONDITION, f"its dependency can never be met: {why}")
        self._end(job, State.FAILED, Reason.DependencyNeverSatisfied, outcome, now)

    def _end(
        self, job: Job, state: State, reason: Reason, outcome: Outcome, now: float, lease: Lease | None = None
    ) -> None:
        job.move(state)
        job.end_reason, job.outcome, job.ended_at = reason, outcome, now
        if job.shape:
            self._placement.dequeue(job, now)
        del self.live[job.id]
        for ended in self._endings.values():
            ended[job.id] = state
        if job.rollout:
            self._rollouts.leave(job)
        if self.handovers.takers:
            self.handovers.note_end(job)
        if job.deadline:
            self.waits.forget_deadline()
        self._live_by_user[job.user] -= 1
        if not self._live_by_user[job.user]:
            del self._live_by_user[job.user]
        if self._mergeable.get(job.merge_key) is job:
            del self._mergeable[job.merge_key]
        has_succeeded = state == State.COMPLETED and bool(job.attempts)
        self._agenda.emit(JobEnded(job, has_succeeded and job.request.cacheable and not outcome.is_pretended))
        if job.id in self._dependents or job.stop_after_failures:
            self._ended.append((job, lease))

    # What an ending means for other jobs

    def settle(self, now: float) -> None:
        """Passes endings on to dependent jobs. It loops and does not recurse, as a chain may be thousands long."""
        steps = STEPS_PER_SETTLE_MAX
        self._queueing.follow_changes(now)
        while self._ended or self.backlog.new:
            while self._ended:
                self._pass_on(*self._ended.popleft(), now)
            steps = self.backlog.start(now, steps)
        self.waits.time_newly_unmatched(now)

    def _leave_batch(self, job: Job, now: float) -> None:
        batch = self.batches[job.batch_id]
        del batch.members[job.id]
        if job.state == State.FAILED:
            batch.failures += 1
            self._agenda.emit(BatchChanged(batch.id, batch))
            if batch.failures == job.stop_after_failures:
                self.backlog.add(self._stop_all(batch), is_urgent=True)
        if not batch.members:
            del self.batches[batch.id]
            self._agenda.emit(BatchChanged(batch.id, None))

    def _stop_all(self, batch: Batch) -> Work:
        for job in list(batch.members.values()):
            now = yield
            self._stop_if_failing(job, now)

    def _stop_if_failing(self, job: Job, now: float) -> bool:
        """Cancels a waiting job whose batch has had too many failures."""
        if not job.stop_after_failures or job.state != State.PENDING:
            return False
        failures = self.batches[job.batch_id].failures
        if is_failing := failures >= job.stop_after_failures:
            self.cancel(job, f"stopped after {count(failures, 'failure')} in its group", now)
        return is_failing

    def _pass_on(self, job: Job, lease: Lease | None, now: float) -> None:
        if job.stop_after_failures:
            self._leave_batch(job, now)
        dependents = self._dependents.pop(job.id, {})
        # The second of a pair cannot wait, or another job would take the first's place on the bot.
        if (follower := self._followers.pop(job.id, None)) and lease and follower.id in self.live:
            self._unblock(dependents.pop(follower.id), job, lease, now)
        if dependents:
            self.backlog.add(self._unblock_all(dependents.values(), job))

    def _unblock_all(self, jobs: Iterable[Job], ended: Job) -> Work:
        for job in sorted(jobs, key=attrgetter("priority")):
            now = yield
            if job.id in self.live:
                self._unblock(job, ended, None, now)

    def _unblock(self, job: Job, ended: Job, lease: Lease | None, now: float) -> None:
        job.blockers -= 1
        if self._stop_if_failing(job, now):
            return
        if ended.state != State.COMPLETED and ended.id in job.after:
            self._never_satisfied(job, f"job {ended.id} ended {ended.state.name}", now)
        elif ended.id == job.follows:
            job.demand = interpret(self._placement.fleet, job.demand, now)
            ran = ended.outcome is not None and ended.outcome.code in _RAN_CODES
            if lease and ran and not job.blockers and can_follow(job.demand, lease):
                self._placement.start(job, lease.bot, lease.devices, now)
            else:
                self._cannot_follow(job, now)
        elif not job.blockers and not job.follows:
            self._agenda.emit(JobChanged(job))
            self._take_turn(job, now)
