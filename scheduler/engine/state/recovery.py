"""Builds the engine's state from the database: at a start, and again whenever the state in memory cannot be trusted.

That is after a failed write, a bug in the core, a jump of the clock or a change of the configuration. What was not
committed is dropped, as in a kill.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from ....common.errors import Exhausted, MatchyardError, Unavailable
from ....common.units import format_duration
from ...database import folding, redating
from ...database.connections import Database
from ...database.history import ID_MAX
from ...database.journal import Deposed
from .clock import JUMP_IGNORED_SECONDS, Clock
from .resources import Resources
from .restoring import restore
from .state import RECONFIGURING, RECOVERING, ClockJumped, CoreBroken, EngineState, Reconfigured, random_id
from .suspects import Suspects

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
# The pause after a bug doubles while bugs keep coming. It stays short if a call set the bug off, or else one caller
# could keep everyone out.
FIRST_PAUSE_SECONDS, PAUSE_SECONDS_MAX, PAUSE_AFTER_CALL_SECONDS_MAX = 0.05, 30.0, 1.0
CALM_SECONDS = 300.0


class Recovery:
    def __init__(self, resources: Resources, database: Database, clock: Clock, new_id: Callable[[], str]) -> None:
        self._database, self._clock, self._suspects = database, clock, Suspects()
        self._resources, self._new_id = resources, new_id
        self.is_cut_off = False  # The last write failed, and not for lack of room.
        self._pause_seconds, self._calm_at = FIRST_PAUSE_SECONDS, 0.0

    def new_state(self) -> EngineState:
        return EngineState(self._resources.newest(), self._database, self._clock, self._new_id, self._suspects)

    async def first_state(self) -> EngineState:
        """Raises if the database cannot be used, or after a bug that has no suspect."""
        await self._compare_clock()
        while True:
            try:
                await restore(state := self.new_state())
                return state
            except Exception as error:
                if isinstance(error, MatchyardError) or not self._suspects.blame(error, ID_MAX):
                    raise
                await asyncio.sleep(self._note_bug(error, PAUSE_SECONDS_MAX))

    async def _compare_clock(self) -> None:
        await self._database.write(folding.recover)
        latest, now = await self._database.read(redating.latest_dates), self._clock()
        if latest.of_all:
            self._clock.note_gap(now - latest.of_all)
        if (ahead := latest.in_use - now) > JUMP_IGNORED_SECONDS:
            log.warning("stored dates are %s ahead of the clock, so those in use are moved", format_duration(ahead))
            await self._database.write(partial(redating.move_dates, name=random_id(), seconds=-ahead, since=now))

    async def next_state(self, old: EngineState, cause: Exception) -> EngineState:
        """Tries until it works, or raises `Deposed`. Meanwhile `old` refuses callers with the cause."""
        jump, name, logged = cause.jump if isinstance(cause, ClockJumped) else None, random_id(), ""
        while True:
            refusal, pause_seconds = self._judge(cause)
            if refusal not in (logged, RECOVERING, RECONFIGURING):
                log.error("scheduling pauses: %s", logged := refusal)
            old.close(Unavailable(refusal))
            await asyncio.sleep(pause_seconds)
            try:
                await self._database.write(folding.recover)
                if jump:
                    await self._database.write(partial(redating.move_dates, name=name, **jump._asdict()))
                    self._clock.follow(jump)
                    jump = None
                await self._database.append(0, b"")  # There is no point in going on until a commit works.
                await restore(state := self.new_state())
            except Exception as error:
                cause = error
            else:
                if refusal == RECONFIGURING and not logged:
                    log.info("scheduling with the new configuration")
                else:
                    log.warning("scheduling has started again from the journal")
                self.is_cut_off = False
                return state

    def _judge(self, cause: Exception) -> tuple[str, float]:
        """Returns what callers are told, and how long to pause."""
        if isinstance(cause, Deposed):
            raise cause
        self.is_cut_off = isinstance(cause, Unavailable)
        if isinstance(cause, Unavailable | Exhausted):
            return str(cause), RETRY_SECONDS
        if isinstance(cause, Reconfigured):
            return RECONFIGURING, 0.0
        if isinstance(cause, ClockJumped):
            return f"{cause} by {format_duration(abs(cause.jump.seconds))}, and the scheduler is following it", 0.0
        if isinstance(cause, CoreBroken):
            return RECOVERING, self._note_bug(cause.__cause__, PAUSE_AFTER_CALL_SECONDS_MAX)
        self._suspects.blame(cause, ID_MAX)
        return RECOVERING, self._note_bug(cause, PAUSE_SECONDS_MAX)

    def _note_bug(self, bug: BaseException | None, seconds_max: float) -> float:
        log.error("the scheduler hit a bug, so it starts again from its journal", exc_info=bug)
        is_repeat, self._calm_at = time.monotonic() < self._calm_at, time.monotonic() + CALM_SECONDS
        self._pause_seconds = min(2 * self._pause_seconds, seconds_max) if is_repeat else FIRST_PAUSE_SECONDS
        return self._pause_seconds
