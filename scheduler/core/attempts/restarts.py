"""Keeps a job whose command has succeeded running until its bot has started again and is healthy.

Such a job holds no lease, and so no slot.
"""

from collections.abc import Callable, Mapping

from ....common.errors import Code
from ....common.text import clip
from ....common.units import format_duration
from ..agenda import Agenda
from ..effects import JobChanged
from ..model import AwaitedRestart, Bot, BotStatus, Job, Lease, Outcome, Reason, State


class Restarts:
    def __init__(
        self,
        agenda: Agenda,
        bots: Mapping[str, Bot],
        end: Callable[[Job, State, Reason, Outcome, float, Lease | None], None],
    ) -> None:
        self.by_bot: dict[str, dict[int, Job]] = {}
        self._agenda, self._bots, self._end = agenda, bots, end

    def begin(self, job: Job, bot: Bot, outcome: Outcome, now: float) -> None:
        job.awaited_restart = AwaitedRestart(bot.session, outcome.result)
        self._agenda.emit(JobChanged(job))
        self.adopt(job, now)

    def adopt(self, job: Job, now: float) -> None:
        self.by_bot.setdefault(job.attempts[-1].bot_id, {})[job.id] = job
        self._agenda.at(now + job.restart_seconds, self._check, (job, now))

    def note_status(self, bot: Bot, now: float) -> None:
        """The bot has registered, or its health has changed."""
        for job in list(self.by_bot.get(bot.id, {}).values()) if bot.status == BotStatus.OK else ():
            if job.awaited_restart and job.awaited_restart.session != bot.session:
                outcome = Outcome(exit_code=0, result=job.awaited_restart.result)
                self._end(job, State.COMPLETED, Reason.NoReason, outcome, now, None)

    def note_end(self, job: Job) -> None:
        """However the job has ended, it keeps what its command printed and made."""
        assert job.outcome and job.awaited_restart
        job.outcome, job.awaited_restart = job.outcome._replace(result=job.awaited_restart.result), None
        waiting = self.by_bot[bot_id := job.attempts[-1].bot_id]
        del waiting[job.id]
        if not waiting:
            del self.by_bot[bot_id]

    def give_up(self, job: Job, why: str, now: float) -> None:
        message = f"the command succeeded, but the bot '{clip(job.attempts[-1].bot_id)}' {why}"
        self._end(job, State.FAILED, Reason.BotLost, Outcome(Code.ABORTED, message), now, None)

    def _check(self, subject: tuple[Job, float], now: float) -> None:
        job, since = subject
        if not job.awaited_restart:
            return
        if (due := self._agenda.counted_from(since) + job.restart_seconds) > now:
            self._agenda.at(due, self._check, subject)
            return
        bot, within = self._bots.get(job.attempts[-1].bot_id), f"within {format_duration(job.restart_seconds)}"
        if bot is None or not bot.session or bot.is_leaving:
            self.give_up(job, f"did not come back {within}", now)
        elif bot.session == job.awaited_restart.session:
            self.give_up(job, f"did not restart {within}", now)
        else:
            self.give_up(job, f"came back, and was not healthy {within}", now)
