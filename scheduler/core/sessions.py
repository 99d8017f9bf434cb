"""Follows each bot as it registers, reports, falls silent and is forgotten, and decides when to answer its updates."""

from collections.abc import Callable, Sequence

from ...common.errors import Aborted, BadRequest, Code, Exhausted
from ...common.text import clip, count
from ...common.units import format_duration
from .agenda import Agenda
from .attempts.attempts import Attempts
from .attempts.timeouts import overrun
from .duplicate_bot_ids import Claim, judge_claim
from .effects import AnswerBot, BotChanged, BotEvent
from .holds import HoldBook
from .inventory import Inventory
from .model import Availability, Bot, BotStatus, Hold, Job, Lease, LeaseState, Policy, Report
from .offers import Offer
from .placement.placement import Placement

BOTS_MAX = 100_000
HELD_SHARE = 0.8  # An update is held for this share of its deadline or of the bot timeout, whichever is less.
HELD_SECONDS_MAX = 45.0  # Proxies commonly give up on a call that is quiet for 60 s.
# An update that brought an idle bot's news is held only this long. If the action that waited for its result comes
# meanwhile, that saves a call and a commit.
NEWS_HELD_SECONDS = 0.02
# Our bot is back within this long of the end of a cut. So a cut just short of the bot timeout costs it no job.
RETURN_SECONDS_MAX = 5.0
RETURN_SHARE = 1 / 4  # Of a short bot timeout.
REPLACED_SESSIONS_REMEMBERED_MAX = 10_000

_ENDED = (LeaseState.COMPLETED, LeaseState.CANCELLED)
_STATUS_EVENTS = {
    BotStatus.OK: "healthy",
    BotStatus.UNHEALTHY: "unhealthy",
    BotStatus.HOST_REBOOTING: "rebooting",
    BotStatus.BOT_TERMINATING: "stopped",
    BotStatus.INITIALIZING: "initializing",
}


class Sessions:
    def __init__(
        self,
        policy: Policy,
        agenda: Agenda,
        placement: Placement,
        attempts: Attempts,
        holds: HoldBook,
        inventory: Inventory,
    ) -> None:
        self.on_adopted: Callable[[Bot], None] = lambda bot: None  # Told of each bot that joins the fleet.
        self._policy = policy
        self._agenda = agenda
        self._placement = placement
        self._fleet = placement.fleet
        self._attempts = attempts
        self._holds = holds
        self._inventory = inventory
        self._by_name: dict[str, Bot] = {}
        self._replaced: dict[str, str] = {}
        self._updated: list[tuple[Bot, bool]] = []  # Since the last `settle`, each with whether anything changed.
        self._check_times: dict[Bot, float] = {}

    def find(self, name: str) -> Bot:
        if bot := self._by_name.get(name):
            return bot
        if name in self._replaced:
            raise Aborted(f"another bot has registered as '{clip(self._replaced[name])}': give each bot its own id")
        raise BadRequest(f"the session '{clip(name)}' is unknown or has expired: create a new one")

    def claim(self, new: Bot, asked_at: float, now: float) -> Claim:
        """Whether `new` may register. While that is UNDECIDED, ask again with the same `asked_at`."""
        holder = self._fleet.bots.get(new.id)
        if holder is None:
            return Claim.GRANTED
        claim = judge_claim(holder, new.offer, self._policy, asked_at, self._agenda.counted_from(asked_at), now)
        if claim == Claim.UNDECIDED and holder.listening:
            self._agenda.emit(AnswerBot(holder.id))
        elif claim == Claim.REFUSED:
            # A twin under a supervisor comes back every few seconds, and is one event.
            if not holder.has_clash(now):
                self._note(holder, "clash", "another bot with this id was refused", now)
            holder.clashed_at = now
            self._agenda.emit(BotChanged(holder.id, holder))
        return claim

    def register(self, new: Bot, now: float) -> Bot:
        """Opens `new.session`, closing any other with that bot id. Returns the bot as the fleet holds it."""
        bot = self._fleet.bots.get(new.id)
        before = (bot.offer.devices, bot.instance, bot.last_seen) if bot else ({}, new.instance, now)
        if bot is None:
            if len(self._fleet.bots) >= BOTS_MAX:
                raise Exhausted(f"the server already knows its limit of {BOTS_MAX:,} bots")
            bot = new
            self.adopt(bot, now)
        else:
            if bot.session:
                self._replaced[bot.session] = bot.id
                if len(self._replaced) > REPLACED_SESSIONS_REMEMBERED_MAX:
                    del self._replaced[next(iter(self._replaced))]
                self._close(bot, "the bot started again", now)
            bot.session, bot.status, bot.version, bot.owner = new.session, new.status, new.version, new.owner
            self._fleet.change(bot, new.instance, new.offer, now)
            self._by_name[bot.session] = bot
            bot.silent_since = now
            self._check_later(bot)
        bot.last_seen = now
        self._note(
            bot, "registered", f"{count(bot.offer.slots, 'slot')}, {count(len(bot.offer.devices), 'device')}", now
        )
        self._inventory.note_offer(bot, *before, now)
        self._attempts.restarts.note_status(bot, now)
        return bot

    def adopt(self, bot: Bot, now: float) -> None:
        """Takes in a new bot, or a stored one after a restart."""
        bot.holds = self._holds.of(bot.id)
        bot.silent_since = now
        self.on_adopted(bot)
        self._fleet.add(bot)
        if bot.session:
            self._by_name[bot.session] = bot
        self._check_later(bot)

    def update(
        self, bot: Bot, status: BotStatus | None, offer: Offer | None, reports: Sequence[Report], now: float
    ) -> bool:
        """Opens an update, which stays open until `answer`. Returns whether the update changed anything.

        An `AnswerBot` effect says when to answer: after this `settle` unless the update may be held, or else once
        there is news for the bot. Without one, the update is answered after `hold_seconds`.
        """
        bot.last_seen = bot.silent_since = bot.heard_at = now
        bot.listening = True
        self._placement.stir(bot)
        changed = False
        if offer is not None:
            self._change_offer(bot, offer, now)
            changed = True
        if status is not None and status != bot.status:
            if bot.status == BotStatus.UNHEALTHY:
                # It has found its fault and got over it, so what failed there until now does not count against it.
                bot.strikes, bot.last_success_at = 0, now
            bot.status = status
            self._note(bot, _STATUS_EVENTS[status], bot.offer.unhealthy_reason, now)
            self._attempts.restarts.note_status(bot, now)
            changed = True
        if reports or bot.leases or bot.strays:
            changed = self._take_reports(bot, reports, now) or changed
        if bot.leases:
            changed = self._enforce_timeouts(bot, reports, now) or changed
        self._updated.append((bot, changed))
        return changed

    def settle(self) -> None:
        """Runs after placement, because a bot that has just been given a lease cannot be kept waiting."""
        for bot, changed in self._updated:
            if (changed and bot.leases) or not self.may_hold(bot):
                self._agenda.emit(AnswerBot(bot.id))
        self._updated.clear()

    def hold_seconds(self, deadline_seconds: float | None, *, has_changed: bool = False) -> float:
        """For how long an update with that deadline may stay open without news for the bot."""
        limit = self._policy.bot_timeout
        share = HELD_SHARE * (limit if deadline_seconds is None else min(deadline_seconds, limit))
        return min(share, NEWS_HELD_SECONDS if has_changed else HELD_SECONDS_MAX)

    @staticmethod
    def note_alive(bot: Bot, now: float) -> None:
        """The bot has called, though its update cannot be taken in yet."""
        bot.silent_since = now

    @staticmethod
    def may_hold(bot: Bot) -> bool:
        """Whether the bot's update may stay open."""
        if bot.status != BotStatus.OK or not bot.session or bot.strays:
            return False
        return all(bot.offer.holds_while_busy and lease.state == LeaseState.ACTIVE for lease in bot.leases.values())

    def answer(self, bot: Bot, now: float) -> list[Lease]:
        """Ends the open update. Returns the leases to put in the reply."""
        self.hang_up(bot, now)
        bot.last_seen = now
        for lease in bot.leases.values():
            lease.told = lease.state
        return list(bot.leases.values())

    def hang_up(self, bot: Bot, now: float) -> None:
        """The bot's update is no longer open. It was not silent while it waited, so its silence starts now."""
        bot.silent_since = now
        self._stop_listening(bot)

    def _stop_listening(self, bot: Bot) -> None:
        bot.listening = False
        self._placement.vacancies.discard(bot)

    def _change_offer(self, bot: Bot, offer: Offer, now: float) -> None:
        if bot.offer.differs_only_in_warmth(offer):
            self._fleet.change_warmth(bot, offer)
            self._agenda.emit(BotChanged(bot.id, bot))
            return
        before, after = bot.offer.devices, offer.devices
        changes = [f"{clip(handle)} went" for handle in before if handle not in after]
        for handle, device in after.items():
            if handle not in before:
                changes.append(f"{clip(handle)} came")
            if device.fault != (before[handle].fault if handle in before else ""):
                changes.append(f"{clip(handle)} is " + (f"out of service: {device.fault}" if device.fault else "back"))
        if changes:
            self._note(bot, "devices", "; ".join(changes), now)
        self._placement.room_saving.stop(bot)
        self._fleet.change(bot, bot.instance, offer, now)
        self._inventory.note_offer(bot, before, bot.instance, now, now)
        self._agenda.emit(BotChanged(bot.id, bot))

    def _take_reports(self, bot: Bot, reports: Sequence[Report], now: float) -> bool:
        changed = False
        unreported = dict(bot.leases)
        strays: dict[str, None] = {}
        for report in reports:
            ended = report.state in _ENDED
            changed = changed or ended
            unreported.pop(report.lease_id, None)
            lease = bot.leases.get(report.lease_id)
            if lease is None:
                if not ended:
                    strays[report.lease_id] = None
            elif not ended:
                lease.omitted, lease.holdup = False, report.holdup
                if report.lacks_outputs:
                    lease.resends += 1
                    changed = True
                if lease.state == LeaseState.PENDING and report.state == LeaseState.ACTIVE:
                    lease.state = LeaseState.ACTIVE
            elif lease.state == LeaseState.CANCELLED or report.state == LeaseState.CANCELLED:
                self._attempts.take_stopped(lease, report, now)
            else:
                lease.job.attempts[-1].usage = report.usage
                self._attempts.finish(lease, report.outcome, report.handed_back, now)
                if report.outcome.code == Code.OK and not report.handed_back:
                    self._judge_bots(lease.job, bot, now)
        bot.strays = tuple(strays)
        for lease in unreported.values():
            # A PENDING lease is just sent again. For the others one omission proves nothing,
            # since an older update can overtake a newer one.
            if lease.state != LeaseState.PENDING:
                changed = True
                if lease.omitted:
                    self._attempts.lose(lease, "the bot dropped the lease", now)
                lease.omitted = True
        return changed

    def _enforce_timeouts(self, bot: Bot, reports: Sequence[Report], now: float) -> bool:
        """Returns whether any lease was cancelled."""
        by_id, changed = {report.lease_id: report for report in reports}, False
        for lease in list(bot.leases.values()):
            if lease.job.lease is lease and (why := overrun(lease, by_id.get(lease.id), self._policy, now)):
                self._attempts.time_out(lease, why, now)
                changed = True
        return changed

    def _judge_bots(self, job: Job, bot: Bot, now: float) -> None:
        """The job has run, so it was not to blame where it failed to launch."""
        bot.strikes, bot.last_success_at = 0, now
        if len(job.attempts) == 1:
            return
        for attempt in {attempt.bot_id: attempt for attempt in job.attempts if attempt.launch_failed}.values():
            suspect = self._fleet.bots.get(attempt.bot_id)
            if suspect is None or suspect is bot or suspect.last_success_at > attempt.ended_at or suspect.holds.bot:
                continue
            if suspect.status == BotStatus.UNHEALTHY:
                continue
            suspect.strikes += 1
            if suspect.strikes == self._policy.quarantine_strikes:
                reason = (
                    f"automatic: {count(suspect.strikes, 'job')} in a row failed to launch here and then ran "
                    f"elsewhere; the last was job {job.id}: {attempt.cause}"
                )
                self._holds.set(suspect.id, "", Hold(Availability.QUARANTINED, reason), "the scheduler", now)

    def _note(self, bot: Bot, kind: str, detail: str, now: float) -> None:
        self._agenda.emit(BotChanged(bot.id, bot))
        self._agenda.emit(BotEvent(bot.id, now, kind, clip(detail, 1000), bot.instance))

    def _close(self, bot: Bot, why: str, now: float) -> None:
        del self._by_name[bot.session]
        bot.session, bot.strays = "", ()
        self._stop_listening(bot)
        self._placement.room_saving.stop(bot)
        for lease in list(bot.leases.values()):
            self._attempts.lose(lease, why, now)
        self._agenda.emit(BotChanged(bot.id, bot))
        self._agenda.emit(AnswerBot(bot.id))

    def remove(self, bot: Bot, now: float) -> None:
        """Takes a dead bot out of the fleet. Its holds stay."""
        if bot.session:  # It has said that it is leaving.
            self._close(bot, "the bot has stopped", now)
        del self._check_times[bot]
        self._fleet.remove(bot, now)
        self._inventory.note_forgotten(bot, now)
        self._agenda.emit(BotChanged(bot.id, None))

    def _due(self, bot: Bot) -> float:
        patience = self._policy.bot_timeout if bot.session else self._policy.bot_memory
        if bot.leases and bot.offer.is_current:
            patience += min(RETURN_SECONDS_MAX, patience * RETURN_SHARE)
        return self._agenda.counted_from(bot.silent_since) + patience

    def _check_later(self, bot: Bot) -> None:
        when = self._check_times[bot] = self._due(bot)
        self._agenda.at(when, self._check, (bot, when))

    def _check(self, subject: tuple[Bot, float], now: float) -> None:
        bot, when = subject
        if self._check_times.get(bot) != when:
            return
        if self._due(bot) <= now:
            if not bot.session:
                self.remove(bot, now)
                return
            silence = f"silent for {format_duration(self._policy.bot_timeout)}"
            if bot.leases or not bot.is_leaving:
                self._note(bot, "lost", silence, now)
            self._close(bot, f"the bot was {silence}", now)
        self._check_later(bot)
