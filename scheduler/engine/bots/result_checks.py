"""Checks the results in a bot's update against the storage, without letting the storage hold up the bot's heartbeat.

A check that memory cannot answer is a task that outlives the update. A result is *put off* if its check is still
running after a few seconds, or has raised `Unavailable` or `Exhausted`. Its lease then stays active, and the bot's next
update takes it up again.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from ....common.errors import Exhausted, Unavailable
from ....common.tasks import detach, wait_for_all
from ....common.timers import Timers
from ....protos import bots_pb2, dialect
from ...core.attempts.outcomes import RETRIED_CODES, has_failed
from ...core.model import Bot, LeaseState, Outcome, Report
from ..state.state import EngineState
from .reports import read_completion, read_partial_result, read_plain_completion, read_progress, read_usage
from .stopped_output import complete_live_log, keep_late_result, with_logs

PATIENCE_SECONDS_MAX = 5.0
_ENDED = (bots_pb2.COMPLETED, bots_pb2.CANCELLED)


class Checked(NamedTuple):
    reports: list[Report]
    put_off: list[bots_pb2.Lease]  # These are as the bot reported them.
    cause: str = ""


class _Check(NamedTuple):
    reported: bots_pb2.Lease
    task: asyncio.Task[Report]

    def stands_for(self, reported: bots_pb2.Lease) -> bool:
        has_failed = self.task.done() and self.task.exception()
        return not has_failed and (reported.state, reported.result) == (self.reported.state, self.reported.result)


class ResultChecks:
    def __init__(self, state: EngineState) -> None:
        self._state = state
        self._timers = Timers()
        # For each session, these are the checks that were put off, by lease id, and the timer that forgets them.
        self._put_off: dict[str, tuple[dict[str, _Check], asyncio.TimerHandle]] = {}

    async def read(self, leases: Sequence[bots_pb2.Lease], bot: Bot, deadline_seconds: float | None) -> Checked:
        """Turns the leases of an update into reports. It returns well within the deadline and the bot timeout."""
        session, sessions = bot.session, self._state.core.sessions
        earlier, ended = {}, {}
        if session in self._put_off:
            earlier = self._put_off[session][0]
            # Another project's bot may not send a result twice, so the first copy stands in for it.
            ended = {lease_id: check.reported for lease_id, check in earlier.items() if lease_id in bot.leases}
        ended |= {lease.id: lease for lease in leases if lease.state in _ENDED}
        reports = [read_progress(lease) for lease in leases if lease.id not in ended]
        if ended and not earlier:
            reports += self._take_plain(ended, bot)
        if not ended:
            return Checked(reports, [])

        sessions.note_alive(bot, self._state.clock())
        checks = {
            lease_id: check
            if (check := earlier.get(lease_id)) and check.stands_for(reported)
            else _Check(reported, detach(self._check(reported, bot)))
            for lease_id, reported in ended.items()
        }
        seconds = min(sessions.hold_seconds(deadline_seconds) / 2, PATIENCE_SECONDS_MAX)
        await wait_for_all([check.task for check in checks.values()], self._timers, seconds)

        put_off, cause = {}, "the storage has not answered yet"
        for lease_id, check in checks.items():
            if check.task.done():
                if not isinstance(error := check.task.exception(), Unavailable | Exhausted):
                    reports.append(check.task.result())
                    continue
                cause = str(error)
            put_off[lease_id] = check
            if lease_id in bot.leases:
                holdup = f"its command has ended, and the result waits: {cause}"
                reports.append(Report(lease_id, LeaseState.ACTIVE, is_put_off=True, holdup=holdup))
        self._remember(session, put_off)
        return Checked(reports, [check.reported for check in put_off.values()], cause)

    def _take_plain(self, ended: dict[str, bots_pb2.Lease], bot: Bot) -> list[Report]:
        """Takes the successes that need no task out of `ended`."""
        reports, storage, now = [], self._state.storage, self._state.clock()
        for lease_id, reported in list(ended.items()):
            lease = bot.leases.get(lease_id)
            if lease is None or lease.job.lease is not lease or lease.job.attempts[-1].preempted_for:
                continue
            if report := read_plain_completion(reported, lease, storage, now):
                reports.append(report)
                del ended[lease_id]
        return reports

    async def _check(self, reported: bots_pb2.Lease, bot: Bot) -> Report:
        state, lease = self._state, bot.leases.get(reported.id)
        if lease is None or lease.job.lease is not lease:
            await keep_late_result(state, reported, bot)
        elif reported.state == bots_pb2.COMPLETED:
            report = await read_completion(reported, lease, state.storage, state.clock())
            usage = read_usage(reported)
            may_run_again = report.outcome.code in RETRIED_CODES or usage.killer == dialect.KILLED_BY_KERNEL
            if may_run_again and report.outcome.result is not None:
                await complete_live_log(state, lease, report.outcome.result)
            if lease.job.attempts[-1].preempted_for or (lease.job.retries and has_failed(report.outcome)):
                report = report._replace(outcome=await with_logs(state, lease, report.outcome))
            return report._replace(usage=usage)
        elif lease.job.attempts[-1].preempted_for:
            result = await read_partial_result(reported, lease.job, bot, state.storage, state.clock())
            outcome = await with_logs(state, lease, Outcome(result=result))
            return Report(reported.id, reported.state, outcome, usage=read_usage(reported))
        return Report(reported.id, reported.state)

    def _remember(self, session: str, checks: dict[str, _Check]) -> None:
        if earlier := self._put_off.pop(session, None):
            earlier[1].cancel()
        if checks:
            seconds = 2 * self._state.resources.policy.bot_timeout
            self._put_off[session] = checks, asyncio.get_running_loop().call_later(seconds, self._put_off.pop, session)
