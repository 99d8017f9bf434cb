"""Says why a job waits, and ends one that has waited too long: past its deadline, or for a bot that does not exist."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ...common.errors import Code
from ...common.text import clip, count
from ...common.units import format_duration
from .agenda import Agenda
from .dependencies.handovers import Handovers
from .dependencies.rollout_order import RolloutOrder
from .explain import Explanation, explain
from .model import Job, Outcome, Policy, Reason, Shape, State
from .placement.placement import Placement
from .preemption.rounds import Preemption
from .sight import EVERYTHING, Sight

STALE_DEADLINES_KEPT = 1000


def _why_again(job: Job) -> str:
    last = job.attempts[-1] if job.attempts else None
    if last and last.preempted_for:
        return f"it was {last.cause} on {clip(last.bot_id)}, and waits to start again"
    if last and last.retried:
        return (
            f"it failed on {clip(last.bot_id)} ({last.cause}), and waits for retry {job.retries_used} of {job.retries}"
        )
    return ""


class Waits:
    def __init__(
        self,
        policy: Policy,
        agenda: Agenda,
        placement: Placement,
        live: Mapping[int, Job],
        rollouts: RolloutOrder,
        handovers: Handovers,
        preemption: Preemption,
        end: Callable[[Job, State, Reason, Outcome, float], None],
    ) -> None:
        self._policy = policy
        self._agenda = agenda
        self._placement = placement
        self._live = live
        self._rollouts = rollouts
        self._handovers = handovers
        self._preemption = preemption
        self._end = end
        self._stale_deadlines = 0
        self._summaries: dict[tuple[Shape, str, Sight, object], str] = {}  # Until `forget_summaries`.

    def time_unmatched(self, job: Job, now: float) -> None:
        if not job.submitted:
            self._agenda.at(now + self._policy.unmatched_timeout, self._check_unmatched, job.id)

    def time_newly_unmatched(self, now: float) -> None:
        fleet = self._placement.fleet
        for shape in fleet.newly_unmatched:
            for job in shape.jobs.values():
                self.time_unmatched(job, now)
        fleet.newly_unmatched.clear()

    def _check_unmatched(self, job_id: int, now: float) -> None:
        job = self._live.get(job_id)
        if job is None or job.shape is None or job.shape.witness:
            return
        due = self._agenda.counted_from(max(job.queued_at, job.shape.unmatched_since)) + self._policy.unmatched_timeout
        if due > now:
            self._agenda.at(due, self._check_unmatched, job_id)
            return
        self._end(job, State.FAILED, Reason.NoMatchingBot, self._unstarted(job), now)

    def time_deadline(self, job: Job) -> None:
        self._agenda.at(job.start_by, self._check_deadline, job.id)

    def _check_deadline(self, job_id: int, now: float) -> None:
        job = self._live.get(job_id)
        if job and job.state == State.PENDING and not job.follows and job.start_by <= now:
            waited = format_duration(job.deadline - job.submitted_at)
            again = " again" if any(not attempt.handed_back for attempt in job.attempts) else ""
            outcome = self._unstarted(job, f"it did not start{again} within {waited}: ")
            self._end(job, State.FAILED, Reason.Deadline, outcome, now)

    def forget_deadline(self) -> None:
        """A deadline may be weeks away, so those of ended jobs are dropped once they could be half of all timers."""
        self._stale_deadlines += 1
        if self._stale_deadlines > max(STALE_DEADLINES_KEPT, self._agenda.timers // 2):
            self._stale_deadlines = 0
            self._agenda.drop_timers(self._check_deadline, self._live.__contains__)

    def _unstarted(self, job: Job, opening: str = "") -> Outcome:
        own = ""
        if self._policy.has_limited_readers:
            own = opening + self._why_unstarted(job, Sight(frozenset({job.instance})))
        return Outcome(Code.FAILED_PRECONDITION, opening + self._why_unstarted(job, EVERYTHING), instance_message=own)

    def _why_unstarted(self, job: Job, sight: Sight) -> str:
        """Thousands of jobs may give up at once, and those that are alike share one explanation."""
        if job.shape is None:
            return self.explain(job).summary
        key = (job.shape, job.user, sight, job.max_running and (job.group, job.max_running))
        if key not in self._summaries:
            self._summaries[key] = explain(self._placement, job.shape.demand, job, sight=sight).summary
        return self._summaries[key]

    def _room_being_made(self, job: Job, sight: Sight) -> str:
        bot = self._preemption.promised_bot(job)
        if bot is None:
            return ""
        victims = [one.job for one in bot.leases.values() if one.job.attempts[-1].preempted_for == job.id]
        if not victims:
            return f"it gets the next room on {clip(bot.id)}, so no job has to give way to it"
        seen = [str(victim.id) for victim in victims if sight.sees(victim.instance)]
        ids = f" ({', '.join(seen[:5])}{', …' if len(victims) > len(seen[:5]) else ''})" if seen else ""
        stopping = f"{count(len(victims), 'pre-emptible job')}{ids} {'is' if len(victims) == 1 else 'are'}"
        return f"{stopping} being stopped on {clip(bot.id)} to make room for it"

    def forget_summaries(self) -> None:
        self._summaries.clear()

    def explain(self, job: Job, sight: Sight = EVERYTHING) -> Explanation:
        """Says why a PENDING job waits. This changes nothing."""
        if job.shape:
            found = explain(self._placement, job.shape.demand, job, sight=sight)
            openings = filter(None, [_why_again(job), self._room_being_made(job, sight)])
            return replace(found, summary="; ".join([*openings, found.summary]))
        if job.retry_at:
            last = job.attempts[-1]
            pause = format_duration(job.retry_at - last.ended_at)
            return Explanation(f"it backs off for {pause} after its last attempt, on {clip(last.bot_id)}: {last.cause}")
        if job.is_set_aside:
            return Explanation("nobody is watching it: it keeps its place, but does not start until its client returns")
        waits = [f"job {other} to succeed" for other in job.after if other in self._live]
        waits += [f"job {other} to end" for other in (*job.after_any, job.follows) if other in self._live]
        if not waits and (ahead := self._rollouts.ahead_of(job)):
            waits = [f"job {ahead} to end"]
        if not waits and job.input_from:
            return Explanation(self._handovers.describe_wait(job))
        if not waits:
            return Explanation("it is one of many jobs that the server is dealing with just now")
        more = f" and {len(waits) - 5:,} more" if len(waits) > 5 else ""
        return Explanation(f"it waits for {', '.join(waits[:5])}{more}")
