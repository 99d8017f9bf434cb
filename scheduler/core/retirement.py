"""Forgets a bot or a device for good, with its holds, and fails the jobs that could run nowhere else."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from ...common.errors import NotFound, NotReady
from ...common.needs.clauses import ANY_OF, Clause, first_unmet
from ...common.needs.vocabulary import ID
from ...common.text import clip
from .model import Availability, Job, State
from .scaling.entries import Phase
from .scheduler import Scheduler


def _named(clauses: Iterable[Clause]) -> list[tuple[str, ...]]:
    """For each clause that allows only some ids, those ids."""
    return [clause.operands for clause in clauses if clause.key == ID and clause.sign == ANY_OF]


class Retirement:
    """Lasts for one request. The jobs are failed before `finish`, so a request that was cut short can be repeated."""

    def __init__(self, core: Scheduler, bot_id: str, handle: str, user: str) -> None:
        self._core, self._bot_id, self._handle, self._user = core, bot_id, handle, user
        self._handles = {handle} if handle else self._handles_at(bot_id)
        self._what = f"the bot '{clip(bot_id)}'"
        self._what = f"the device '{clip(handle)}' of {self._what}" if handle else self._what
        self._has_failed_jobs = False

    def check(self) -> None:
        """Raises if what is to be forgotten would only come back."""
        bot = self._core.fleet.bots.get(self._bot_id)
        if self._bot_id in self._core.fleet.on_demand and not self._handle:
            raise NotReady(f"{self._what} is declared on demand: remove it from the configuration")
        if self._bot_id in self._core.scaler.lifecycle.started and not (self._handle or self._is_being_stopped()):
            raise NotReady(f"{self._what} was started on demand, and the server has yet to stop it")
        if bot and self._handle in bot.offer.devices:
            raise NotReady(f"{self._what} is still listed: unplug it, or forget the whole bot")
        if bot and not self._handle and bot.availability[0] != Availability.DEAD:
            raise NotReady(f"{self._what} is still connected: stop it first")

    def strands(self, job: Job) -> bool:
        """Whether the job waits, and is pinned to what goes and to nothing else that is known."""
        needs = job.demand.needs
        if job.state != State.PENDING or not (needs.identity or needs.devices) or not self._may_use(job, self._bot_id):
            return False
        for ids in () if self._handle else _named(needs.identity):
            if not any(self._is_known(other) for other in ids if other != self._bot_id):
                return True
        return any(
            not self._handles.isdisjoint(handles)
            and not any(self._may_use(job, bot_id) for one in handles for bot_id in self._other_places.get(one, ()))
            for _, clauses in needs.devices
            for handles in _named(clauses)
        )

    def fail(self, jobs: Iterable[Job], now: float) -> list[int]:
        """Returns the ids of those that were still waiting."""
        self.check()
        failed = [job for job in jobs if job.state == State.PENDING]
        for job in failed:
            self._has_failed_jobs = True
            self._core.jobs.fail_unmatched(job, f"it is pinned to {self._what}, which has been forgotten", now)
        return [job.id for job in failed]

    def finish(self, now: float) -> None:
        self.check()
        core, bot_id = self._core, self._bot_id
        if not (self._handle in self._handles_at(bot_id) if self._handle else self._is_known(bot_id)):
            if self._has_failed_jobs:
                return
            raise NotFound(f"nothing is known of {self._what}: see `matchyard fleet devices` and `fleet list`")
        if not self._handle:
            for job in list(core.jobs.restarts.by_bot.get(bot_id, {}).values()):
                core.jobs.restarts.give_up(job, "has been forgotten", now)
            if self._is_being_stopped():
                core.scaler.lifecycle.forget(bot_id, now)
            if bot := core.fleet.bots.get(bot_id):
                core.sessions.remove(bot, now)
        core.inventory.forget(bot_id, self._handle, self._user, now)

    @staticmethod
    def _may_use(job: Job, bot_id: str) -> bool:
        return not first_unmet(job.demand.needs.identity, {ID: frozenset({bot_id})})

    def _is_being_stopped(self) -> bool:
        started = self._core.scaler.lifecycle.started.get(self._bot_id)
        return started is not None and started.phase == Phase.STOPPING

    def _is_known(self, bot_id: str) -> bool:
        core = self._core
        return (
            bool(core.fleet.named([bot_id])) or bot_id in core.holds.by_bot or bot_id in core.scaler.lifecycle.started
        )

    def _handles_at(self, bot_id: str) -> set[str]:
        holds = self._core.holds.of(bot_id)
        attached = (handle for bot in self._core.fleet.named([bot_id]) for handle in bot.offer.devices)
        return {*attached, *holds.missing, *holds.devices, *holds.reserved_devices}

    @cached_property
    def _other_places(self) -> dict[str, list[str]]:
        """By handle, the bots that have or miss such a device, apart from what goes."""
        fleet, places = self._core.fleet, defaultdict[str, list[str]](list)
        equipped = (bot.id for bot in fleet.bots.values() if bot.offer.devices)
        for bot_id in {*equipped, *fleet.on_demand, *self._core.holds.by_bot}:
            for handle in self._handles_at(bot_id) - (self._handles if bot_id == self._bot_id else set()):
                places[handle].append(bot_id)
        return places
