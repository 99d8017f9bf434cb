"""Finds the job, action or bot that makes the core hit a bug again and again, so that the others can go on.

A bug is blamed on the job and the bot that the core had in hand, which the traceback shows. The blame is forgotten
ten minutes after its last bug, and at a restart.
"""

import logging
import time
from collections.abc import Hashable
from traceback import walk_tb

from ....common.errors import Code, MatchyardError, Unavailable
from ....common.text import clip
from ...core.effects import BotChanged, Effect, JobChanged
from ...core.model import Bot, Job, Lease, Outcome, Reason, State
from ...core.scheduler import Snapshot

log = logging.getLogger(__name__)

JOB_STRIKES = 3
# More than a job gets, so that one bad job does not take its bot with it.
BOT_STRIKES = 5
REMEMBERED_SECONDS = 600.0
_CAUSE = "has made the scheduler hit a bug several times: the server's log has the details"


class Suspects:
    def __init__(self) -> None:
        self._strikes: dict[Hashable, tuple[int, float]] = {}  # How many, and when they are forgotten.

    def blame(self, bug: BaseException, last_job_id: int) -> bool:
        """Returns whether there is a suspect. A job after `last_job_id` was just arriving, so its action is blamed."""
        frames = [frame for frame, _ in walk_tb(bug.__traceback__)]
        in_hand = [value for frame in reversed(frames) for value in frame.f_locals.values()]
        in_hand = [part for one in in_hand for part in ((one.job, one.bot) if isinstance(one, Lease) else (one,))]
        keys = list[Hashable](one.id for one in in_hand if isinstance(one, Bot))[:1]
        if job := next((one for one in in_hand if isinstance(one, Job)), None):
            keys = [job.request.action] if job.id > last_job_id else [*keys, _key(job)]
        now = time.monotonic()
        self._strikes = {key: strikes for key, strikes in self._strikes.items() if strikes[1] > now}
        for key in keys:
            self._strikes[key] = self._count(key) + 1, now + REMEMBERED_SECONDS
        return bool(keys)

    def _count(self, key: Hashable) -> int:
        strikes, until = self._strikes.get(key, (0, 0.0))
        return strikes if strikes and time.monotonic() < until else 0

    def check_jobs(self, jobs: list[Job]) -> None:
        for job in jobs if self._strikes else ():
            if self._count(job.request.action) >= JOB_STRIKES:
                raise MatchyardError(f"nothing was queued, because the action {job.request.action} {_CAUSE}")

    def check_bot(self, bot_id: str) -> None:
        if self._count(bot_id) >= BOT_STRIKES:
            raise Unavailable(f"the bot '{clip(bot_id)}' is kept out for ten minutes, because it {_CAUSE}")

    def take_out(self, snapshot: Snapshot, now: float) -> list[Effect]:
        """Fails those jobs and forgets those bots without the core, which cannot be trusted with them."""
        if not self._strikes:
            return []
        lost = {bot.id for bot in snapshot.bots if self._count(bot.id) >= BOT_STRIKES}
        effects: list[Effect] = [BotChanged(bot_id, None) for bot_id in lost]
        failed: set[int] = set()
        for job in snapshot.jobs:
            if self._count(_key(job)) >= JOB_STRIKES:
                log.error("job failed: it %s", _CAUSE, extra={"job": job.id})
                _fail(job, Reason.JobLaunchFailure, Outcome(Code.INTERNAL, f"this job {_CAUSE}"), now)
            elif needed := failed.intersection((*job.after, job.follows)):
                why = f"its dependency can never be met: job {min(needed)} ended FAILED"
                _fail(job, Reason.DependencyNeverSatisfied, Outcome(Code.FAILED_PRECONDITION, why), now)
            elif job.state == State.RUNNING and not job.awaited_restart and job.attempts[-1].bot_id in lost:
                _stop_running(job, f"the bot {_CAUSE}", now)
            else:
                continue
            if job.outcome:
                failed.add(job.id)
            effects.append(JobChanged(job))
        snapshot.jobs = [job for job in snapshot.jobs if job.id not in failed]
        snapshot.bots = [bot for bot in snapshot.bots if bot.id not in lost]
        return effects


def _key(job: Job) -> Hashable:
    # The id of a job that was never committed is given out again.
    return job.id, job.submitted_at


def _stop_running(job: Job, cause: str, now: float) -> None:
    job.attempts[-1].ended_at, job.attempts[-1].cause = now, cause
    job.awaited_restart = None
    job.move(State.PENDING)


def _fail(job: Job, reason: Reason, outcome: Outcome, now: float) -> None:
    if job.state == State.RUNNING:
        _stop_running(job, outcome.message, now)
    job.move(State.FAILED)
    job.end_reason, job.outcome, job.ended_at = reason, outcome, now
