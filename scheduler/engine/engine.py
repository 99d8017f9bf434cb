"""The engine's interface. One engine lasts for as long as this process is the one that schedules."""

import asyncio
import math
import time
from collections.abc import Callable

from ..database.connections import Database
from ..database.journal import Deposed
from .bots.sessions import BotSessions
from .fleet.administration import FleetAdministration
from .fleet.bot_commands import BotCommands
from .fleet.queries import FleetQueries
from .jobs.cache_entries import CacheEntries
from .jobs.executions import Executions
from .jobs.handovers import Handovers
from .jobs.logs import Logs
from .jobs.operations import Operations
from .jobs.queries import JobQueries
from .jobs.removal import JobRemoval
from .jobs.retention import Retention
from .jobs.submissions import Submissions
from .jobs.updates import JobUpdates
from .jobs.usage_reports import UsageReports
from .state.clock import Clock
from .state.recovery import Recovery
from .state.resources import Resources
from .state.state import EngineState, random_id


class Engine:
    """A method of any of its parts returns only once what it did would survive a kill.

    Views of the fleet do not wait for a commit, so they may show a change a moment before it is safe.
    The parts are replaced when the engine recovers from trouble, so look them up for each call.
    """

    def __init__(
        self,
        resources: Resources,
        database: Database,
        clock: Clock | None = None,
        new_id: Callable[[], str] = random_id,
    ) -> None:
        self._recovery = Recovery(resources, database, clock or Clock(), new_id)
        self._trusted_until, self._is_deposed = math.inf, False
        self._bot_commands = BotCommands(lambda: self._state)
        self.starts = 0  # How often the parts have been made.
        self._adopt(self._recovery.new_state())

    def _adopt(self, state: EngineState) -> None:
        self._state = state
        self.starts += 1
        state.trust_until(self._trusted_until)
        self.operations = Operations(state)
        self.executions = Executions(state, self.operations)
        self.submissions = Submissions(state)
        self.jobs = JobQueries(state)
        self.updates = JobUpdates(state)
        self.removal = JobRemoval(state)
        self.retention = Retention(state)
        self.logs = Logs(state)
        self.usage_reports = UsageReports(state)
        self.cache_entries = CacheEntries(state)
        self.bots = BotSessions(state)
        self.fleet = FleetQueries(state)
        self.administration = FleetAdministration(state)

    async def restore(self) -> None:
        """Picks up where the last engine on this database left off. Call this before anything else."""
        self._adopt(await self._recovery.first_state())

    async def run(self) -> None:
        """Commits, keeps time and prunes until it is cancelled or deposed. Open calls then fail as UNAVAILABLE."""
        try:
            while True:
                try:
                    await self._run_chores()
                except Exception as cause:
                    state = await self._recovery.next_state(self._state, cause)
                    self._state.release_all()
                    self._adopt(state)
        finally:
            self._bot_commands.close()
            self.depose()

    async def _run_chores(self) -> None:
        state = self._state
        chores = [state.run_commits(), state.keep_time(), Handovers(state).run(), self._bot_commands.run(state)]
        chores += self.retention.keep_pruning(), self.retention.keep_trimming()
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def check(self) -> None:
        """Raises if changes cannot be stored just now."""
        self._state.check()

    def trouble(self) -> str:
        """Why changes cannot be stored just now, or nothing."""
        return self._state.trouble()

    def is_cut_off(self) -> bool:
        """Whether commits fail in a way that may not hit another replica."""
        return self._recovery.is_cut_off

    def is_worth_waiting_for(self) -> bool:
        """Whether a caller that meets trouble here would do no better at another replica."""
        return not (self._is_deposed or self.is_cut_off()) and time.monotonic() <= self._trusted_until

    def trust_until(self, monotonic_time: float) -> None:
        """After that time another replica may be scheduling, so this engine answers nothing."""
        self._trusted_until = monotonic_time
        self._state.trust_until(monotonic_time)

    def depose(self) -> None:
        """Another replica has taken over."""
        self._is_deposed = True
        self._state.close(Deposed("this server has stopped scheduling: try again"))

    async def drain(self) -> None:
        """Stores and indexes all that is pending, before a clean stop."""
        await self._state.drain()

    def retire(self) -> None:
        """Lets go of the jobs' inputs after `run`. The next engine pins and evicts for itself."""
        self._state.release_all()
