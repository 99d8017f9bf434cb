"""Brings waiting jobs and free bots together.

After `settle`, no listening bot can start any queued job. So a new job only has to look for a bot,
and a bot that gains room only has to look for a job.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from .effects import Agenda
from .fleet import Fleet
from .matching import SAVED, Refusal, admit, bot_refusal, class_refusal, is_saved_from
from .model import Attempt, Availability, Bot, BotStatus, Demand, Job, Lease, Policy, Shape, State
from .needs import first_unmet
from .queue import Queue
from .vacancies import Vacancies

TARGETS_REMEMBERED_MAX = 20_000
# The bot that drains for a large job may be stuck on something long, so more join it as time passes.
SAVE_ANOTHER_BOT_SECONDS = 60.0

_K = TypeVar("_K")
_V = TypeVar("_V")


class _Recent(OrderedDict[_K, _V], Generic[_K, _V]):
    def put(self, key: _K, value: _V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > TARGETS_REMEMBERED_MAX:
            self.popitem(last=False)


def try_start(demand: Demand, priority: int, bot: Bot) -> Refusal | Mapping[str, str]:
    """The last word on a bot in service whose class fits: a refusal, or the devices to lease."""
    verdict = admit(demand, bot)
    if bot.saving_for and not isinstance(verdict, Refusal) and is_saved_from(demand, priority, bot):
        return SAVED
    return verdict


class Placement:
    def __init__(self, policy: Policy, agenda: Agenda, new_id: Callable[[], str]) -> None:
        self.vacancies = Vacancies()
        self.fleet = Fleet(self.vacancies.refresh)
        self.queue = Queue(policy)
        self._agenda = agenda
        self._new_id = new_id
        self._new_jobs: list[Job] = []
        self._uncapped_users: dict[str, None] = {}
        self._stirred_bots: dict[Bot, None] = {}
        self._run_seconds: _Recent[tuple[str, str], float] = _Recent()
        self._last_bots: _Recent[str, str] = _Recent()

    # What happened

    def enqueue(self, job: Job, demand: Demand, now: float) -> Shape:
        shape = self.fleet.shape(demand, now)
        self.queue.add(job, shape, self.expected_seconds(job))
        self.fleet.note_use(shape, now)
        job.queued_at = now
        self._new_jobs.append(job)
        return shape

    def dequeue(self, job: Job, now: float) -> None:
        shape = job.shape
        assert shape
        self.queue.remove(job)
        if not shape.jobs:
            self.fleet.note_use(shape, now)
        if shape.savers:
            shape.saving_since = now
            for bot in list(shape.savers)[len(shape.jobs) :]:
                self.stop_saving(bot)
            for bot in shape.savers:
                self.stir(bot)  # The job behind may have another priority.

    def stir(self, bot: Bot) -> None:
        """Notes a change that may let the bot start something, or stop it from doing so."""
        self.vacancies.discard(bot)
        self._stirred_bots[bot] = None

    def stop_saving(self, bot: Bot) -> None:
        if bot.saving_for:
            del bot.saving_for.savers[bot]
            bot.saving_for = None
        self.stir(bot)

    def expected_seconds(self, job: Job) -> float:
        return self._run_seconds.get((job.target, job.mnemonic), 0.0) if job.target else 0.0

    def learn(self, job: Job, attempt: Attempt) -> None:
        """From an attempt that ran its command."""
        if job.target:
            key, seconds = (job.target, job.mnemonic), attempt.ended_at - attempt.started_at
            self._run_seconds.put(key, (self._run_seconds.get(key, seconds) + seconds) / 2)
            self._last_bots.put(job.target, attempt.bot_id)

    # Leases

    def start(self, job: Job, bot: Bot, devices: Mapping[str, str], now: float) -> None:
        attempt = Attempt(bot.id, self._new_id(), now, devices)
        job.move(State.RUNNING)
        job.attempts += (attempt,)
        self.hold(job, bot, attempt)
        if job.shape:
            if bot.saving_for is job.shape:
                self.stop_saving(bot)
            self.dequeue(job, now)
        self._agenda.effects.jobs[job.id] = job
        self._agenda.effects.woken[bot.id] = None

    def hold(self, job: Job, bot: Bot, attempt: Attempt) -> Lease:
        lease = job.lease = bot.leases[attempt.lease_id] = Lease(attempt.lease_id, job, bot, attempt.devices)
        for key, amount in job.demand.needs.resources:
            bot.used[key] = bot.used.get(key, 0) + amount
        for handle in attempt.devices.values():
            bot.busy_devices[handle] = lease
        bot.exclusive = bot.exclusive or job.demand.exclusive
        self.queue.count_running(job, 1)
        return lease

    def release(self, lease: Lease) -> None:
        bot, job = lease.bot, lease.job
        del bot.leases[lease.id]
        for key, amount in job.demand.needs.resources:
            bot.used[key] -= amount
        for handle in lease.devices.values():
            del bot.busy_devices[handle]
        bot.exclusive = bot.exclusive and not job.demand.exclusive
        if self.queue.users[job.user].is_capped:
            self._uncapped_users[job.user] = None
        self.queue.count_running(job, -1)
        self.stir(bot)

    def can_follow(self, job: Job, lease: Lease, now: float) -> bool:
        """Whether the second job of a pair can have what the first has just released.

        A pair is one piece of work, so a drain lets it finish. A quarantine or a changed bot does not.
        """
        bot, needs = lease.bot, job.demand.needs
        holds = [bot.holds.bot, *map(bot.holds.devices.get, lease.devices.values())]
        devices = [bot.offer.devices.get(lease.devices[label]) for label, _ in needs.devices]
        return (
            bot.status == BotStatus.OK
            and bot.has_slot
            and not any(hold and hold.kind == Availability.QUARANTINED for hold in holds)
            and not class_refusal(self.fleet.shape(job.demand, now).demand, bot.bot_class)
            and all(bot.used[key] + amount <= bot.offer.resources.get(key, 0) for key, amount in needs.resources)
            and all(
                device and not device.fault and not first_unmet(clauses, device.properties)
                for device, (_, clauses) in zip(devices, needs.devices, strict=True)
            )
        )

    # Decisions

    def settle(self, now: float) -> None:
        while self._new_jobs or self._stirred_bots or self._uncapped_users:
            jobs, self._new_jobs = self._new_jobs, []
            if self.vacancies:
                for job in sorted(jobs, key=lambda job: (job.priority, job.ticket or ())):
                    self._place(job, now)
            while self._stirred_bots:
                bot = next(iter(self._stirred_bots))
                self._fill(bot, now)
                del self._stirred_bots[bot]
            users, self._uncapped_users = self._uncapped_users, {}
            for user in users:
                while any(self._place(job, now) for job in self.queue.fronts_of(user)):
                    pass

    def rescore(self) -> None:
        """Works out every bot's rarity again. A bot that joins shifts the others' only a little, so this can wait."""
        memo: dict[tuple[str, frozenset[str]], float] = {}
        self.fleet.changes = 0
        for bot in self.fleet.bots.values():
            rarity = self.fleet.rarity(bot, memo)
            if rarity != bot.rarity:
                bot.rarity = rarity
                self.vacancies.refresh(bot)

    def _place(self, job: Job, now: float) -> bool:
        """Starts a queued job on the best vacant bot, if one admits it."""
        shape = job.shape
        if shape is None or not self.vacancies or self.queue.users[job.user].is_capped:
            return False
        if self.fleet.changes * 8 > len(self.fleet.bots):
            self.rescore()
        if shape.pinned is None:
            choices = [self.vacancies.candidates(bot_class, shape) for bot_class in self.vacancies.classes_for(shape)]
        else:
            choices = [iter([bot]) for bot in self._vacant(shape, shape.pinned)]
        found = [match for bots in choices if (match := self._first_to_admit(job, shape, bots))]
        if not found:
            return False
        best = min(found, key=lambda match: (match[0].rarity, bool(match[0].leases), match[0].last_seen, match[0].id))
        if (last_id := self._last_bots.get(job.target)) is not None:
            last = self._first_to_admit(job, shape, self._vacant(shape, [last_id]))
            if last and last[0].rarity <= best[0].rarity:
                best = last
        bot, devices = best
        self.vacancies.discard(bot)
        self.start(job, bot, devices, now)
        if bot.has_slot and bot not in self._stirred_bots:
            self.vacancies.add(bot)
        return True

    def _vacant(self, shape: Shape, ids: Iterable[str]) -> list[Bot]:
        bots = filter(None, map(self.fleet.bots.get, ids))
        return [bot for bot in bots if bot in self.vacancies and not class_refusal(shape.demand, bot.bot_class)]

    @staticmethod
    def _first_to_admit(job: Job, shape: Shape, bots: Iterable[Bot]) -> tuple[Bot, Mapping[str, str]] | None:
        for bot in bots:
            verdict = try_start(shape.demand, job.priority, bot)
            if not isinstance(verdict, Refusal):
                return bot, verdict
        return None

    def _fill(self, bot: Bot, now: float) -> None:
        if not bot.in_service:
            self.stop_saving(bot)
        elif bot.listening:
            while bot.has_slot and (choice := self._next_for(bot, now)):
                self.start(choice[0], bot, choice[1], now)
            if bot.has_slot:
                self.vacancies.add(bot)

    def _next_for(self, bot: Bot, now: float) -> tuple[Job, Mapping[str, str]] | None:
        """The best job that the bot can start. If a better one only lacks room, the bot starts saving for it."""
        due = self._saved_job(bot)
        refused: set[Shape] = set()
        for job in self.queue.in_order(self.fleet.shapes_for(bot)):
            if due and job.priority >= due[0].priority:
                return due
            shape = job.shape
            assert shape
            if shape in refused:
                continue
            verdict = try_start(shape.demand, job.priority, bot)
            if not isinstance(verdict, Refusal):
                return job, verdict
            refused.add(shape)
            if verdict.for_room and (bot.saving_for is None or job.priority < bot.saving_priority):
                due = None if self._save(bot, shape, job.priority, now) else due
        return None

    def _saved_job(self, bot: Bot) -> tuple[Job, Mapping[str, str]] | None:
        """The job that the bot has been saving for, if there is now room. Gives up if there never will be."""
        shape = bot.saving_for
        if shape is None:
            return None
        job = next(self.queue.in_order({shape}), None)
        verdict = admit(shape.demand, bot)
        if job is None or (isinstance(verdict, Refusal) and not verdict.for_room):
            self.stop_saving(bot)
            return None
        bot.saving_priority = job.priority
        return None if isinstance(verdict, Refusal) else (job, verdict)

    def _save(self, bot: Bot, shape: Shape, priority: int, now: float) -> bool:
        if not shape.savers:
            shape.saving_since = now
        allowed = len(shape.jobs) + (now - shape.saving_since) // SAVE_ANOTHER_BOT_SECONDS
        if len(shape.savers) >= allowed or bot_refusal(shape.demand, bot):
            return False
        self.stop_saving(bot)
        bot.saving_for, bot.saving_priority = shape, priority
        shape.savers[bot] = None
        return True
