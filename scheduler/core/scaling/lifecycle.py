"""Takes each bot that the server starts through its phases, from the start command until it has gone."""

from collections.abc import Mapping

from ....common.text import clip
from ....common.units import format_duration
from ..agenda import Agenda
from ..attempts.restarts import Restarts
from ..effects import BotEvent, RunBotCommand, StartedBotChanged
from ..model import Availability, Bot, BotStatus
from ..placement.placement import Placement
from ..sessions import Sessions
from .entries import BOOT_DEFAULT_SECONDS, Failure, OnDemand, Phase, StartedBot

PAUSE_SECONDS_MIN, PAUSE_SECONDS_MAX = 5.0, 600.0
# A bot whose machine is switched off goes silent. One that is still heard this long after that is stopped again.
LINGER_SECONDS = 30.0
STILL_CONNECTED = "the command succeeded, but the bot is still connected"


def retry_time(failure: Failure) -> float:
    return failure.at + min(PAUSE_SECONDS_MIN * (1 << min(failure.repeats, 10)), PAUSE_SECONDS_MAX)


class Lifecycle:
    def __init__(
        self,
        entries: Mapping[str, OnDemand],
        agenda: Agenda,
        placement: Placement,
        sessions: Sessions,
        restarts: Restarts,
        bot_timeout: float,
    ) -> None:
        self.started: dict[str, StartedBot] = {}
        self.failures: dict[str, Failure] = {}  # By entry: the last start's, until a later one succeeds.
        self.failed_at: dict[str, float] = {}  # By id, until that bot comes up.
        self._entries, self._agenda, self._placement = entries, agenda, placement
        self._sessions, self._restarts, self._bot_timeout = sessions, restarts, bot_timeout
        self._bots = placement.fleet.bots
        sessions.on_adopted = self._mark

    def adopt(self, started: StartedBot, now: float) -> None:
        """Takes in a stored one. Nobody knows whether its command ran: a start is waited for, and a stop repeated."""
        self.started[started.id] = started
        started.since, started.needed_at = min(started.since, now), now
        if bot := self._bots.get(started.id):
            self._mark(bot)

    def connected(self, bot_id: str) -> Bot | None:
        bot = self._bots.get(bot_id)
        return bot if bot and bot.availability[0] != Availability.DEAD else None

    def is_busy(self, bot_id: str) -> bool:
        bot = self._bots.get(bot_id)
        return bool(bot and (bot.leases or bot.strays)) or bool(self._restarts.by_bot.get(bot_id))

    # Starting

    def start(self, name: str, bot_id: str, now: float) -> None:
        started = self.add(name, bot_id, Phase.STARTING, now)
        started.is_awaited = True
        self._note(started, "starting", "on demand", now)
        self._agenda.emit(RunBotCommand(bot_id, self._entries[name].start, is_stop=False))

    def add(self, name: str, bot_id: str, phase: Phase, now: float) -> StartedBot:
        started = self.started[bot_id] = StartedBot(bot_id, name, self._entries[name].stop, phase, now, now)
        self._agenda.emit(StartedBotChanged(bot_id, started))
        return started

    def start_ended(self, bot_id: str, failure: Failure | None, now: float) -> None:
        started = self.started.get(bot_id)
        if started and started.phase == Phase.STARTING:
            started.is_awaited = False
            if failure and not self._is_ready(bot_id):
                self.fail(started, failure, now)
                self.drain(started, "its start failed", now)

    def check_boot(self, started: StartedBot, now: float) -> Bot | None:
        """Returns the bot if it has come up. After its boot timeout, it is given up."""
        if self._is_ready(started.id):
            return self._bots[started.id]
        seconds = self._boot_seconds(started)
        if now >= self._agenda.counted_from(max(started.since, started.needed_at)) + seconds:
            what = "become healthy" if self.connected(started.id) else "connect"
            self.fail(started, Failure(f"{clip(started.id)} did not {what} within {format_duration(seconds)}"), now)
            self.drain(started, "its start failed", now)
        return None

    def arrive(self, started: StartedBot, failure: Failure | None, now: float) -> None:
        """`failure` says how the bot falls short of its entry, if it does."""
        if failure:
            self.fail(started, failure, now)
        else:
            self.failed_at.pop(started.id, None)
            if (last := self.failures.get(started.entry)) and started.since > last.at:
                del self.failures[started.entry]
        started.needed_at = now
        self._move(started, Phase.RUNNING, now)

    def fail(self, started: StartedBot, failure: Failure, now: float) -> None:
        """Starts that were under way together count as one failure, so that the pause doubles once for them all."""
        last = self.failures.get(started.entry)
        repeats = last.repeats + (started.since > last.at) if last else 0
        self.failures[started.entry] = failure._replace(at=now, repeats=repeats)
        self.failed_at[started.id] = now
        self._note(started, "start failed", describe(failure), now)

    def _is_ready(self, bot_id: str) -> bool:
        return bool((bot := self.connected(bot_id)) and bot.status == BotStatus.OK)

    def _boot_seconds(self, started: StartedBot) -> float:
        entry = self._entries.get(started.entry)
        return entry.boot_seconds if entry else BOOT_DEFAULT_SECONDS

    def is_lost(self, started: StartedBot, now: float) -> bool:
        """A bot that reboots has as long to come back as it had to boot."""
        if self.connected(started.id):
            return False
        bot = self._bots.get(started.id)
        is_rebooting = self._restarts.by_bot.get(started.id) or (bot and bot.status == BotStatus.HOST_REBOOTING)
        seen_at = max(started.needed_at, bot.last_seen if bot else 0.0)
        return not is_rebooting or now >= self._agenda.counted_from(seen_at) + self._boot_seconds(started)

    # Stopping

    def drain(self, started: StartedBot, why: str, now: float) -> None:
        self._move(started, Phase.DRAINING, now)
        self._note(started, "retiring", why, now)

    def recall(self, started: StartedBot, now: float) -> None:
        self._move(started, Phase.RUNNING, now)
        self._note(started, "recalled", "it is wanted again", now)

    def begin_stop(self, started: StartedBot, now: float) -> None:
        self._move(started, Phase.STOPPING, now)

    def go_on_stopping(self, started: StartedBot, now: float, *, may_command: bool) -> None:
        if started.is_stopped and not self.connected(started.id):
            self.forget(started.id, now)
        elif may_command and not started.is_awaited and now >= started.stop_at:
            if started.is_stopped:
                started.stop_failure = Failure(STILL_CONNECTED, at=now)
                self._note(started, "stop failed", STILL_CONNECTED, now)
            started.is_awaited, started.is_stopped = True, False
            self._agenda.emit(RunBotCommand(started.id, started.stop, is_stop=True))

    def stop_ended(self, bot_id: str, failure: Failure | None, now: float) -> None:
        started = self.started.get(bot_id)
        if not started or started.phase != Phase.STOPPING:
            return
        started.is_awaited, started.is_stopped = False, failure is None
        if failure:
            repeats = started.stop_failure.repeats + 1 if started.stop_failure else 0
            started.stop_failure = failure._replace(at=now, repeats=repeats)
            started.stop_at = retry_time(started.stop_failure)
            self._note(started, "stop failed", describe(failure), now)
        else:
            started.stop_at = now + self._bot_timeout + LINGER_SECONDS
            # After a success that did nothing, only the bot's going shows that all is well.
            if started.stop_failure and started.stop_failure.cause != STILL_CONNECTED:
                started.stop_failure = None

    def forget(self, bot_id: str, now: float) -> None:
        """The bot leaves the fleet at once, and its id is free. An operator's holds stay."""
        self._note(self.started.pop(bot_id), "retired", "", now)
        self._agenda.emit(StartedBotChanged(bot_id, None))
        if bot := self._bots.get(bot_id):
            self._sessions.remove(bot, now)

    def keep_stop_current(self, started: StartedBot) -> None:
        entry = self._entries.get(started.entry)
        if entry and entry.stop and entry.stop != started.stop:
            started.stop = entry.stop
            self._agenda.emit(StartedBotChanged(started.id, started))

    def _move(self, started: StartedBot, phase: Phase, now: float) -> None:
        started.phase, started.since, started.is_awaited = phase, now, False
        self._agenda.emit(StartedBotChanged(started.id, started))
        if bot := self._bots.get(started.id):
            self._mark(bot)
            self._placement.stir(bot)

    def _mark(self, bot: Bot) -> None:
        started = self.started.get(bot.id)
        bot.is_retiring = started is not None and started.phase >= Phase.DRAINING

    def _note(self, started: StartedBot, kind: str, detail: str, now: float) -> None:
        entry = self._entries.get(started.entry)
        self._agenda.emit(BotEvent(started.id, now, kind, detail, entry.instance if entry else ""))


def describe(failure: Failure, *, with_output: bool = True) -> str:
    return f"{failure.cause} ({failure.output})" if with_output and failure.output else failure.cause
