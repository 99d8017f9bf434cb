"""Closes each attempt, and decides whether its job ends, backs off or returns to the queue."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ....common.errors import Code
from ....common.text import clip, count
from ..agenda import Agenda
from ..dependencies.batches import Batches
from ..effects import AnswerBot, JobChanged, ResultAdded
from ..model import Attempt, Bot, Job, Lease, LeaseState, Logs, Outcome, Policy, Reason, Report, State, Usage
from ..placement.placement import Placement
from ..queueing import Queueing
from ..waits import Waits
from .back_off import back_off_seconds
from .outcomes import RAN_CODES, RETRIED_CODES, cause_of, ending_of, has_failed
from .restarts import Restarts

if TYPE_CHECKING:
    from ....protos.remote_execution_pb2 import ActionResult

HAND_BACKS_MAX = 20  # Past this, handing a job back costs an attempt after all.
# A bot that hands a job back after this long has waited for something, such as a registry. That may go on for a week.
WAITED_SECONDS_MIN, HAND_BACKS_AFTER_WAITS_MAX = 600.0, 1000
STOPPING_SECONDS_MAX = 600.0  # How long readers of a cancelled job wait for what its command still writes.


def _is_hand_back_free(job: Job, now: float) -> bool:
    earlier = [attempt.ended_at - attempt.started_at for attempt in job.attempts if attempt.handed_back]
    waits = sum(seconds >= WAITED_SECONDS_MIN for seconds in earlier)
    if now - job.attempts[-1].started_at >= WAITED_SECONDS_MIN:
        return waits < HAND_BACKS_AFTER_WAITS_MAX
    return len(earlier) - waits < HAND_BACKS_MAX


class Attempts:
    def __init__(
        self,
        policy: Policy,
        agenda: Agenda,
        placement: Placement,
        live: Mapping[int, Job],
        queueing: Queueing,
        waits: Waits,
        batches: Batches,
        end: Callable[[Job, State, Reason, Outcome, float, Lease | None], None],
    ) -> None:
        self.stopping: dict[int, Job] = {}  # Cancelled jobs whose commands may still be writing.
        self.restarts = Restarts(agenda, placement.fleet.bots, end)
        self._policy = policy
        self._agenda = agenda
        self._placement = placement
        self._live = live
        self._queueing = queueing
        self._waits = waits
        self._batches = batches
        self._end = end

    # The server stops an attempt

    def cancel(self, lease: Lease, why: str, now: float) -> None:
        """The caller ends the job."""
        self._withdraw(lease, why, now)
        if lease.state == LeaseState.CANCELLED:
            lease.job.is_stopping, self.stopping[lease.job.id] = True, lease.job
            self._agenda.at(now + STOPPING_SECONDS_MAX, self._note_stopped, lease.job.id)

    def time_out(self, lease: Lease, why: str, now: float) -> None:
        """Ends the attempt of a live lease whose bot has not enforced the timeout."""
        self._withdraw(lease, why, now)
        if not self._run_again(lease.job, None, now):
            self._end(lease.job, State.FAILED, Reason.Timeout, Outcome(Code.DEADLINE_EXCEEDED, why), now, None)

    def preempt(self, lease: Lease, urgent: Job, now: float) -> None:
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

    # An attempt has ended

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
            attempt = self._close_attempt(job, cause_of(job, outcome), now)
            if code in RAN_CODES:
                self._placement.run_history.learn(job, attempt, has_succeeded=not (code or outcome.exit_code))
            if job.restart_seconds and not (code or outcome.exit_code):
                attempt.awaited_restart = True
                self.restarts.begin(job, lease.bot, outcome, now)
            elif outcome.exit_code and self._placement.expected_memory.may_run_again(lease, now):
                self._retry(job, Reason.NonZeroExitCode, outcome, now)
            elif not (job.retries and has_failed(outcome) and self._run_again(job, outcome.logs, now)):
                self._end(job, *ending_of(outcome), outcome, now, lease)

    def take_stopped(self, lease: Lease, report: Report, now: float) -> None:
        """The bot has reported the end of a lease that one side has cancelled."""
        job, outcome = lease.job, report.outcome
        if job.lease is lease and (attempt := job.attempts[-1]).preempted_for:
            attempt.usage = report.usage
            # Another project's bot may report a command that exits on SIGTERM as if it had run to its end.
            is_own_ending = lease.told != LeaseState.CANCELLED or lease.bot.offer.is_current
            if report.state == LeaseState.COMPLETED and outcome.code in RAN_CODES and is_own_ending:
                attempt.preempted_for = 0
                self.finish(lease, outcome, False, now)
                return
            attempt.logs = outcome.logs
        self.lose(lease, "the bot dropped the lease", now)

    def lose(self, lease: Lease, why: str, now: float) -> None:
        """The lease's process is gone, or has to be taken as gone, with no result."""
        self._placement.release(lease)
        if lease.id == lease.job.attempts[-1].lease_id:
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
        if self._agenda.back_at > attempt.started_at:
            attempt.server_back_at = self._agenda.back_at
        self._placement.detach(job)
        return attempt

    # The next attempt

    def _run_again(self, job: Job, logs: Logs | None, now: float) -> bool:
        """Queues a job whose command has failed, if it has a retry left."""
        if job.retries_used >= job.retries:
            return False
        job.attempts[-1].retried, job.attempts[-1].logs = True, logs
        self._wait_again(job, 0.0, now)
        return True

    def _retry(self, job: Job, reason: Reason, outcome: Outcome, now: float, failed_on: Bot | None = None) -> None:
        attempts = job.attempts_counted
        # Run anywhere else, the second of a pair would not be comparable with the first.
        if job.follows or attempts >= (job.attempts_max or self._policy.attempts):
            last = job.attempts[-1]
            message = f"gave up after {count(len(job.attempts), 'attempt')}; on {clip(last.bot_id)}: {last.cause}"
            code = Code.ABORTED if outcome.code in (Code.OK, Code.CANCELLED) else outcome.code
            self._end(job, State.FAILED, reason, Outcome(code, message, result=outcome.result), now, None)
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
            self._waits.time_deadline(job)
        self._batches.stop_if_failing(job, now)

    def _back_off(self, job: Job, bot: Bot, code: int, now: float) -> float:
        elsewhere = self._placement.fleet.shape(job.demand._replace(avoid=frozenset({bot.id})), now)
        return back_off_seconds(job, bot, code, has_other_bot=self._queueing.has_other_bot(elsewhere), now=now)

    def _end_back_off(self, job_id: int, now: float) -> None:
        if job := self._live.get(job_id):
            job.retry_at = 0.0
            self._queueing.enqueue(job, now)
