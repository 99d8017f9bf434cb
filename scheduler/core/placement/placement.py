"""Brings waiting jobs and free bots together.

After `settle`, no listening bot can start any queued job. So a new job only has to look for a bot,
and a bot that gains room only has to look for a job.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping

from ....common.needs.vocabulary import MEMORY
from ..agenda import Agenda
from ..effects import AnswerBot, LeaseGranted
from ..matching.fleet import Fleet
from ..matching.memory_steps import amount_held, fills
from ..matching.refusals import Refusal, class_refusal
from ..model import Attempt, Bot, Demand, Job, Lease, Policy, Shape, State
from .expected_memory import ExpectedMemory
from .large_jobs import RoomSaving, try_start
from .promises import admit_promised
from .queue import Queue
from .run_history import RunHistory
from .shortlists import Shortlists, is_personal
from .vacancies import Vacancies
from .warmth import warmer_bots

# When a user drops below their cap, this many more of their lanes are tried than there are vacant bots.
LANES_TRIED_MAX = 32


def _preference(bot: Bot) -> tuple[float, int]:
    return bot.rarity, len(bot.leases)


def room_taken(demand: Demand, expected_memory: int, bot: Bot) -> tuple[tuple[tuple[str, int], ...], bool]:
    """The resources that a lease holds, and whether it has the bot to itself."""
    resources = demand.needs.resources
    if expected_memory and (held := amount_held(expected_memory, bot)):
        return (*resources, (MEMORY, held)), demand.exclusive or fills(expected_memory, bot)
    return resources, demand.exclusive


def occupy(lease: Lease) -> None:
    bot = lease.bot
    bot.leases[lease.id] = lease
    for key, amount in lease.resources:
        bot.used[key] = bot.used.get(key, 0) + amount
    for handle in lease.devices.values():
        bot.busy_devices[handle] = lease
    bot.exclusive = bot.exclusive or lease.is_exclusive


class Placement:
    def __init__(self, policy: Policy, agenda: Agenda, new_id: Callable[[], str]) -> None:
        self.vacancies = Vacancies()
        self.fleet = Fleet(self.vacancies.refresh)
        self.queue = Queue(policy)
        self.room_saving = RoomSaving(self.queue, self.stir)
        self.run_history = RunHistory(agenda.emit)
        self.expected_memory = ExpectedMemory(policy, self.fleet, self.run_history)
        self.running: Counter[str] = Counter()  # Jobs that have a lease, by instance.
        self.on_preemptible: Callable[[Lease, float], None] = lambda lease, now: None  # Told of each such lease.
        self._shortlists = Shortlists(self.fleet)
        self._agenda = agenda
        self._new_id = new_id
        self._has_caps = any(limits.running is not None for limits in (policy.default_user, *policy.users.values()))
        self._new_jobs: list[Job] = []
        self._new_shapes: set[Shape] = set()  # The shapes of the new jobs.
        self._uncapped_users: dict[str, None] = {}
        self._stirred_bots: OrderedDict[Bot, None] = OrderedDict()

    # What happened

    def enqueue(self, job: Job, demand: Demand, now: float) -> Shape:
        shape = self.fleet.shape(demand, now)
        # If a job just like it is already waiting, then every vacant bot has refused that one, and need not be asked.
        # That does not follow if a throttle may be what holds it back.
        is_behind = self.queue.holds(shape, job.priority, job.user if self._has_caps else None)
        if not is_behind or shape in self._new_shapes or self.queue.throttles:
            self._new_jobs.append(job)
            self._new_shapes.add(shape)
        self.queue.add(job, shape, self.run_history.expected_seconds(job))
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
            self.room_saving.note_job_left(shape, job.priority)

    def stir(self, bot: Bot) -> None:
        """Has the bot look at the queue in the next `settle`, because something about it has changed."""
        self.vacancies.discard(bot)
        self._stirred_bots[bot] = None

    # Leases

    def start(self, job: Job, bot: Bot, devices: Mapping[str, str], now: float) -> None:
        attempt = Attempt(bot.id, self._new_id(), now, devices)
        attempt.expected_memory = job.shape.demand.expected_memory if job.shape else 0
        previous = job.attempts[-1] if job.attempts else None
        job.move(State.RUNNING)
        job.attempts += (attempt,)
        self.hold(job, bot, attempt)
        if job.shape:
            if bot.saving_for is job.shape:
                self.room_saving.stop(bot)
            self.dequeue(job, now)
        self._agenda.emit(LeaseGranted(job, now - job.queued_at if job.queued_at else 0.0, previous))
        self._agenda.emit(AnswerBot(bot.id))

    def hold(self, job: Job, bot: Bot, attempt: Attempt) -> Lease:
        room = room_taken(job.demand, attempt.expected_memory, bot)
        job.lease = lease = Lease(attempt.lease_id, job, bot, attempt.devices, *room)
        occupy(lease)
        self.queue.count_running(job, 1)
        self.running[job.demand.instance] += 1
        if job.preemptible:
            self.on_preemptible(lease, attempt.started_at)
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
        for key, amount in lease.resources:
            bot.used[key] -= amount
        for handle in lease.devices.values():
            del bot.busy_devices[handle]
        bot.exclusive = bot.exclusive and not lease.is_exclusive
        if job.max_running or self._is_capped(job.user):
            self._uncapped_users[job.user] = None
        self.queue.count_running(job, -1)
        self.room_saving.note_lease_ended(bot)
        self.stir(bot)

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
            if not shape or shape in refused or (job.max_running and self.queue.is_capped(job)):
                continue
            if not self._is_capped(job.user) and not self._place(job, shape, now):
                refused.add(shape)

    def _place_jobs_of(self, user: str, now: float) -> None:
        """The user or one of their groups has dropped below its cap, and bots may have been idle because of it."""
        refused: set[Shape] = set()
        while self.vacancies and not self._is_capped(user):
            for tried, job in enumerate(self.queue.fronts_of(user)):
                assert job.shape
                if job.shape not in refused:
                    if self._place(job, job.shape, now):
                        break
                    refused.add(job.shape)
                if tried > LANES_TRIED_MAX + len(self.vacancies):
                    # It is now cheaper for each bot to look for a job.
                    for bot in sorted(self.vacancies, key=_preference):
                        self.stir(bot)
                    return
            else:
                return

    def _is_capped(self, user: str) -> bool:
        return self._has_caps and user in self.queue.users and self.queue.users[user].is_capped

    def _place(self, job: Job, shape: Shape, now: float) -> bool:
        """Starts a queued job on the best vacant bot, if one admits it."""
        if not shape.witness:
            return False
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
            self.room_saving.recruit(shape, cramped)
            return False
        if (last_id := self.run_history.last_bot(job)) and last_id != bot.id:
            for last in self._vacant(shape, [last_id]):
                verdict = try_start(shape.demand, job.priority, last)
                if last.rarity <= bot.rarity and not isinstance(verdict, Refusal):
                    bot, devices = last, verdict
        if self.fleet.warm_bots:
            bot, devices = self._warmer(job, shape, bot) or (bot, devices)
        self.vacancies.discard(bot)
        self.start(job, bot, devices, now)
        if bot.has_slot and bot not in self._stirred_bots:
            self.vacancies.add(bot)
        return True

    def _warmer(self, job: Job, shape: Shape, chosen: Bot) -> tuple[Bot, Mapping[str, str]] | None:
        for bot in warmer_bots(job, chosen, self.fleet, self.vacancies):
            verdict = class_refusal(shape.demand, bot.bot_class) or try_start(shape.demand, job.priority, bot)
            if not isinstance(verdict, Refusal):
                return bot, verdict
        return None

    def _vacant(self, shape: Shape, ids: Iterable[str]) -> list[Bot]:
        bots = filter(None, map(self.fleet.bots.get, ids))
        return [bot for bot in bots if bot in self.vacancies and not class_refusal(shape.demand, bot.bot_class)]

    def _fill(self, bot: Bot, now: float) -> None:
        if not bot.in_service:
            self.room_saving.stop(bot)
        elif bot.listening:
            if bot.promises:
                self._keep_promises(bot, now)
            while bot.has_slot and (choice := self._next_for(bot, now)):
                self.start(choice[0], bot, choice[1], now)
            if bot.has_slot:
                self.vacancies.add(bot)

    def _keep_promises(self, bot: Bot, now: float) -> None:
        """Starts the jobs whose promised room is free. Only more urgent ones go before them."""
        for job in sorted(bot.promises, key=lambda job: job.priority):
            while bot.has_slot and (choice := self._next_for(bot, now)) and choice[0].priority < job.priority:
                self.start(choice[0], bot, choice[1], now)
            if job.shape and not self.queue.is_capped(job) and not class_refusal(job.shape.demand, bot.bot_class):
                devices = admit_promised(job, bot)
                if not isinstance(devices, Refusal):
                    self.start(job, bot, devices, now)
            if not job.shape:
                del bot.promises[job]

    def _next_for(self, bot: Bot, now: float) -> tuple[Job, Mapping[str, str]] | None:
        """The best job that the bot can start. If a better one only lacks room, the bot starts saving for it."""
        if not self.queue.size:
            return None
        claim = self.room_saving.claimant(bot, bot.saving_for) if bot.saving_for else None
        has_lists, refused = self._shortlists.are_worthwhile, list[Shape]()
        if has_lists and bot.saving_for and not claim and not self.queue.has_more_urgent(bot.saving_priority):
            return self._next_beside_saved(bot)
        choice = None
        for job in self.queue.in_order(self._shortlists.when_idle(bot) if has_lists else self.fleet.shapes_for(bot)):
            if bot.saving_for and job.priority >= bot.saving_priority and (claim or has_lists):
                choice = claim or self._next_beside_saved(bot)
                break
            shape = job.shape
            assert shape
            verdict = try_start(shape.demand, job.priority, bot)
            if not isinstance(verdict, Refusal):
                choice = job, verdict
                break
            if has_lists and not is_personal(verdict):
                refused.append(shape)
            if verdict.for_room and (bot.saving_for is None or job.priority < bot.saving_priority):
                claim = None if self.room_saving.start(bot, shape, job.priority, now) else claim
        if refused:
            self._shortlists.note_refused(bot, refused)
        return choice

    def _next_beside_saved(self, bot: Bot) -> tuple[Job, Mapping[str, str]] | None:
        """For a bot that saves room, and has already refused every job that is more urgent than the large one."""
        choice, refused = None, []
        for job in self.queue.in_order(self._shortlists.beside_saved(bot)):
            assert job.shape
            verdict = try_start(job.shape.demand, job.priority, bot)
            if not isinstance(verdict, Refusal):
                choice = job, verdict
                break
            if not is_personal(verdict):
                refused.append(job.shape)
        self._shortlists.note_no_room(bot, refused)
        self._shortlists.note_refused(bot, refused)
        return choice
