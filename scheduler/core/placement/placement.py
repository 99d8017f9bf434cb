"""Brings waiting jobs and free bots together.

After `settle`, no listening bot can start any queued job. So a new job only has to look for a bot,
and a bot that gains room only has to look for a job.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from ....common.needs.clauses import first_unmet
from ..effects import Agenda
from ..matching.fleet import Fleet
from ..matching.refusals import SAVED, Refusal, admit, bot_refusal, class_refusal, is_saved_from, scarce_resource
from ..model import Attempt, Availability, Bot, BotStatus, Demand, Job, Lease, Policy, Shape, State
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


def _preference(bot: Bot) -> tuple[float, int]:
    return bot.rarity, len(bot.leases)


class Placement:
    def __init__(self, policy: Policy, agenda: Agenda, new_id: Callable[[], str]) -> None:
        self.vacancies = Vacancies()
        self.fleet = Fleet(self.vacancies.refresh)
        self.queue = Queue(policy)
        self.running: Counter[str] = Counter()  # Jobs that have a lease, by instance.
        self._agenda = agenda
        self._new_id = new_id
        self._has_caps = any(limits.running is not None for limits in (policy.default_user, *policy.users.values()))
        self._new_jobs: list[Job] = []
        self._new_shapes: set[Shape] = set()  # Theirs.
        self._uncapped_users: dict[str, None] = {}
        self._stirred_bots: OrderedDict[Bot, None] = OrderedDict()
        self._run_seconds: _Recent[tuple[str, str], float] = _Recent()
        self._last_bots: _Recent[str, str] = _Recent()

    # What happened

    def enqueue(self, job: Job, demand: Demand, now: float) -> Shape:
        shape = self.fleet.shape(demand, now)
        # Behind a job just like it, which every vacant bot has refused, it need not ask them.
        is_behind = self.queue.holds(shape, job.priority, job.user if self._has_caps else None)
        if not is_behind or shape in self._new_shapes:
            self._new_jobs.append(job)
            self._new_shapes.add(shape)
        self.queue.add(job, shape, self.expected_seconds(job))
        if len(shape.jobs) == 1:
            shape.moved_at = now
            self.fleet.note_use(shape, now)
        job.queued_at = now
        return shape

    def dequeue(self, job: Job, now: float) -> None:
        shape = job.shape
        assert shape
        self.queue.remove(job)
        if not shape.jobs:
            self.fleet.note_use(shape, now)
        shape.moved_at = now
        if shape.savers:
            while len(shape.savers) > len(shape.jobs):
                self.stop_saving(next(reversed(shape.savers)))
            if not self.queue.holds(shape, job.priority):
                for bot in shape.savers:
                    self.stir(bot)  # The job behind has another priority.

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

    def last_bot(self, job: Job) -> str | None:
        """Where its target ran last, and so where its inputs may still be."""
        return self._last_bots.get(job.target)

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
        self.running[job.demand.instance] += 1
        return lease

    def detach(self, job: Job) -> None:
        """Ends the job's claim on its lease, which may go on holding its slot."""
        job.lease, instance = None, job.demand.instance
        self.running[instance] -= 1
        if not self.running[instance]:
            del self.running[instance]

    def release(self, lease: Lease) -> None:
        bot, job = lease.bot, lease.job
        del bot.leases[lease.id]
        for key, amount in job.demand.needs.resources:
            bot.used[key] -= amount
        for handle in lease.devices.values():
            del bot.busy_devices[handle]
        bot.exclusive = bot.exclusive and not job.demand.exclusive
        if self._is_capped(job.user):
            self._uncapped_users[job.user] = None
        self.queue.count_running(job, -1)
        bot.saved_leases += 1
        self.stir(bot)

    def can_follow(self, job: Job, lease: Lease, now: float) -> bool:
        """Whether the second job of a pair can have what the first has just released.

        A pair is one piece of work, so a drain lets it finish. A quarantine or a changed bot does not.
        """
        bot, demand = lease.bot, job.demand
        needs = demand.needs
        holds = [bot.holds.bot, *map(bot.holds.devices.get, lease.devices.values())]
        devices = [bot.offer.devices.get(lease.devices.get(label, "")) for label, _ in needs.devices]
        self.fleet.shape(demand, now)  # So that the bot's class has every key that the job names.
        return (
            bool(bot.session)
            and bot.status == BotStatus.OK
            and bot.has_slot
            and not (demand.exclusive and bot.leases)
            and not any(hold and hold.kind == Availability.QUARANTINED for hold in holds)
            and not (class_refusal(demand, bot.bot_class) or bot_refusal(demand, bot))
            and not scarce_resource(needs, bot)
            and all(
                device and not device.fault and not first_unmet(clauses, device.properties)
                for device, (_, clauses) in zip(devices, needs.devices, strict=True)
            )
        )

    # Decisions

    def settle(self, now: float) -> None:
        while self._new_jobs or self._stirred_bots or self._uncapped_users:
            if self._new_jobs:
                self._place_new_jobs(now)
            while self._stirred_bots:
                bot = next(iter(self._stirred_bots))
                self._fill(bot, now)
                del self._stirred_bots[bot]
            while self._uncapped_users:
                self._place_jobs_of(self._uncapped_users.popitem()[0], now)

    def rescore(self) -> None:
        """Works out every bot's rarity again. A bot that joins shifts the others' only a little, so this can wait."""
        memo: dict[tuple[str, frozenset[str]], float] = {}
        self.fleet.changes = 0
        for bot in self.fleet.bots.values():
            rarity = self.fleet.rarity(bot, memo)
            if rarity != bot.rarity:
                bot.rarity = rarity
                self.vacancies.refresh(bot)

    def _place_new_jobs(self, now: float) -> None:
        jobs, self._new_jobs = self._new_jobs, []
        self._new_shapes.clear()
        if not self.vacancies:
            return
        if len(jobs) > 1:
            jobs.sort(key=lambda job: (job.priority, job.ticket or ()))
        refused: set[Shape] = set()
        for job in jobs:
            shape = job.shape
            if shape and shape not in refused and not self._is_capped(job.user) and not self._place(job, shape, now):
                refused.add(shape)

    def _place_jobs_of(self, user: str, now: float) -> None:
        """The user has dropped below their cap, and bots may have been idle because of it."""
        refused: set[Shape] = set()
        while self.vacancies and not self._is_capped(user):
            for job in self.queue.fronts_of(user):
                assert job.shape
                if job.shape not in refused:
                    if self._place(job, job.shape, now):
                        break
                    refused.add(job.shape)
            else:
                return

    def _is_capped(self, user: str) -> bool:
        return self._has_caps and user in self.queue.users and self.queue.users[user].is_capped

    def _place(self, job: Job, shape: Shape, now: float) -> bool:
        """Starts a queued job on the best vacant bot, if one admits it."""
        if self.fleet.changes * 8 > len(self.fleet.bots):
            self.rescore()
        pinned = shape.pinned
        bots = (
            self.vacancies.candidates(shape) if pinned is None else sorted(self._vacant(shape, pinned), key=_preference)
        )
        cramped = []
        for bot in bots:
            devices = try_start(shape.demand, job.priority, bot)
            if not isinstance(devices, Refusal):
                break
            if devices.for_room and bot.saving_for is None:
                cramped.append(bot)
        else:
            self._ask_to_save(shape, cramped)
            return False
        if (last_id := self.last_bot(job)) and last_id != bot.id:
            for last in self._vacant(shape, [last_id]):
                verdict = try_start(shape.demand, job.priority, last)
                if last.rarity <= bot.rarity and not isinstance(verdict, Refusal):
                    bot, devices = last, verdict
        self.vacancies.discard(bot)
        self.start(job, bot, devices, now)
        if bot.has_slot and bot not in self._stirred_bots:
            self.vacancies.add(bot)
        return True

    def _ask_to_save(self, shape: Shape, cramped: list[Bot]) -> None:
        """Has the emptiest bot that is large enough look at the queue, before smaller jobs fill it further."""
        if not shape.savers and (able := [bot for bot in cramped if not bot_refusal(shape.demand, bot)]):
            self.stir(min(able, key=lambda bot: (len(bot.leases), bot.id)))

    def _vacant(self, shape: Shape, ids: Iterable[str]) -> list[Bot]:
        bots = filter(None, map(self.fleet.bots.get, ids))
        return [bot for bot in bots if bot in self.vacancies and not class_refusal(shape.demand, bot.bot_class)]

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
        if not self.queue.size:
            return None
        due = self._saved_job(bot)
        for job in self.queue.in_order(self.fleet.shapes_for(bot)):
            if due and job.priority >= due[0].priority:
                return due
            shape = job.shape
            assert shape
            verdict = try_start(shape.demand, job.priority, bot)
            if not isinstance(verdict, Refusal):
                return job, verdict
            if verdict.for_room and (bot.saving_for is None or job.priority < bot.saving_priority):
                due = None if self._save(bot, shape, job.priority, now) else due
        return None

    def _saved_job(self, bot: Bot) -> tuple[Job, Mapping[str, str]] | None:
        """The job that the bot has been saving for, if there is now room. Gives up if there never will be.

        Until the bot has left room unused for it, the job has no claim beyond its place in the queue.
        """
        shape = bot.saving_for
        if shape is None:
            return None
        verdict = admit(shape.demand, bot)
        has_claim = (
            (verdict.for_room and bot.saved_leases > 0) if isinstance(verdict, Refusal) else bot.saved_leases > 1
        )
        job = next(self.queue.in_order({shape}), None) if has_claim else None
        if job is None:
            self.stop_saving(bot)
            return None
        bot.saving_priority = job.priority
        return None if isinstance(verdict, Refusal) else (job, verdict)

    def _save(self, bot: Bot, shape: Shape, priority: int, now: float) -> bool:
        allowed = len(shape.jobs) + (now - shape.moved_at) // SAVE_ANOTHER_BOT_SECONDS
        if len(shape.savers) >= allowed or bot_refusal(shape.demand, bot):
            return False
        self.stop_saving(bot)
        bot.saving_for, bot.saving_priority, bot.saved_leases = shape, priority, 0
        shape.savers[bot] = None
        return True
