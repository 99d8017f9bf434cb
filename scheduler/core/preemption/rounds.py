"""Looks for waiting jobs that could start if less urgent ones gave way, and makes room for them.

That is done in rounds, and only while a pre-emptible job runs, so starting and ending other jobs pays nothing for it.
A round is a piece of the backlog, with a step for each bot that it considers.
"""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from ..agenda import Agenda
from ..backlog import Backlog, Work
from ..matching.refusals import Refusal, admit, class_refusal
from ..model import Bot, Job, Lease, Shape
from ..placement.placement import Placement
from ..placement.promises import promise, staying, with_only
from .victims import Cost, can_give_way, plan

ROUND_EVERY_SECONDS = 0.25
PAUSE_SECONDS_PER_STEP = 0.001  # A long round earns a long pause, which bounds the share of the time that rounds take.
JOBS_PER_LANE_MAX = 256  # In one round.

_Options = list[tuple[Cost, str]]  # A heap of what making room costs on each bot.


class Preemption:
    def __init__(
        self, agenda: Agenda, placement: Placement, backlog: Backlog, stop: Callable[[Lease, Job, float], None]
    ) -> None:
        self._agenda = agenda
        self._placement = placement
        self._fleet, self._queue = placement.fleet, placement.queue
        self._backlog = backlog
        self._stop = stop
        self._running: dict[Lease, None] = {}  # Those of pre-emptible jobs. A round drops those that have ended.
        self._promised: dict[Job, Bot] = {}
        self._is_going = False
        self._steps = 0
        placement.on_preemptible = self._watch

    def promised_bot(self, job: Job) -> Bot | None:
        bot = self._promised.get(job)
        return bot if bot and job in bot.promises else None

    def restore(self, live: Mapping[int, Job]) -> None:
        """Promises are not stored, but a job that is being stopped names the one that it makes room for."""
        for lease in self._running:
            job = live.get(lease.job.attempts[-1].preempted_for)
            if job and job.shape and job not in self._promised:
                self._promise(job, lease.bot, {})
        self._review_promises()

    def _watch(self, lease: Lease, now: float) -> None:
        self._running[lease] = None
        if not self._is_going:
            self._is_going = True
            self._agenda.at(now + ROUND_EVERY_SECONDS, self._begin, None)

    def _begin(self, _: None, now: float) -> None:
        self._backlog.add(self._round())

    def _round(self) -> Work:
        now = yield
        self._steps = 0
        self._review_promises()
        self._running = {lease: None for lease in self._running if can_give_way(lease)}
        if self._running and self._queue.has_more_urgent(least := max(one.job.priority for one in self._running)):
            yield from self._make_room(least)
            now = yield
        self._is_going = bool(self._running or self._promised)
        if self._is_going:
            self._agenda.at(now + ROUND_EVERY_SECONDS + PAUSE_SECONDS_PER_STEP * self._steps, self._begin, None)

    # Promises

    def _promise(self, job: Job, bot: Bot, devices: Mapping[str, str]) -> None:
        self._promised[job] = bot
        bot.promises = {**bot.promises, job: promise(job, bot, devices)}
        self._placement.stir(bot)

    def _review_promises(self) -> None:
        for bot in dict.fromkeys(self._promised.values()):
            self._review(bot)
        self._promised = {job: bot for job, bot in self._promised.items() if job in bot.promises}

    def _review(self, bot: Bot) -> None:
        """Keeps the promises that the bot can still keep, the most urgent first."""
        for job in sorted(bot.promises, key=attrgetter("priority")):
            others = {other: lease for other, lease in bot.promises.items() if other is not job}
            devices = self._room_for(job, bot)
            bot.promises = others if devices is None else {**others, job: promise(job, bot, devices)}
        if self._fleet.bots.get(bot.id) is bot:
            self._placement.stir(bot)

    def _room_for(self, job: Job, bot: Bot) -> Mapping[str, str] | None:
        if not (job.shape and self._fits(job.shape, bot) and bot.in_service) or self._queue.is_capped(job):
            return None
        verdict = admit(job.shape.demand, with_only(bot, staying(bot, job.priority, but=job)))
        return None if isinstance(verdict, Refusal) else verdict

    def _fits(self, shape: Shape, bot: Bot) -> bool:
        if shape.pinned is None:
            return bot.bot_class in shape.classes
        return bot.id in shape.pinned and not class_refusal(shape.demand, bot.bot_class)

    def _may_start(self, job: Job) -> bool:
        """Whether the job still needs room, and its user's and group's limits would let it use that."""
        if not job.shape or self.promised_bot(job):
            return False
        for share in self._queue.shares_of(job):
            if share.running_max is not None:
                promised = sum(share in self._queue.shares_of(other) for other in self._promised if other.shape)
                if share.running + promised >= share.running_max:
                    return False
        return True

    # Making room

    def _make_room(self, least_priority: int) -> Work:
        least_by_bot: dict[Bot, int] = {}
        for lease in self._running:
            least_by_bot[lease.bot] = max(lease.job.priority, least_by_bot.get(lease.bot, lease.job.priority))
        classes = {bot.bot_class for bot in least_by_bot}
        shapes = set[Shape]().union(*(one.shapes for one in classes))
        shapes.update(shape for bot in least_by_bot for shape in self._fleet.pinned.get(bot.id, ()))
        # What a job has stopped once it may not stop again, so its options are its own.
        have_stopped = {attempt.preempted_for for lease in self._running for attempt in lease.job.attempts}
        for priority, fronts in groupby(self._queue.fronts(shapes, least_priority), key=attrgetter("priority")):
            bots = [bot for bot, least in least_by_bot.items() if least > priority]
            options: dict[tuple[Shape, int], _Options] = {}
            # Lanes take turns, so that the room is shared between users and groups.
            lanes = deque[tuple[Job, deque[Job] | None]]((front, None) for front in fronts)
            while lanes:
                yield
                self._steps += 1
                job, rest = lanes.popleft()
                if (shape := job.shape) and job.priority == priority and self._may_start(job):
                    key = shape, job.id if job.id in have_stopped else 0
                    if key not in options:
                        options[key] = yield from self._options(job, bots)
                    if not (yield from self._take_cheapest(job, options[key])) and not key[1]:
                        continue
                elif shape and not self.promised_bot(job):
                    continue
                if rest is None and job.shape:
                    rest = deque(self._queue.behind(job, len(self._promised) + JOBS_PER_LANE_MAX))
                if rest:
                    lanes.append((rest.popleft(), rest))

    def _options(self, job: Job, bots: Sequence[Bot]) -> Generator[None, float, _Options]:
        """If stopping jobs would help anywhere, every other bot is asked too, since it may have room in a moment."""
        shape = job.shape
        assert shape
        options = yield from self._costs(job, [bot for bot in bots if self._fits(shape, bot)])
        if job.shape is not shape or not any(cost[0] for cost, _ in options):
            return []
        asked = set(bots)
        others = [bot for bot in self._fleet.able_bots(shape) if bot not in asked and not bot.on_demand]
        options += yield from self._costs(job, others)
        heapq.heapify(options)
        return options

    def _costs(self, job: Job, bots: Iterable[Bot]) -> Generator[None, float, _Options]:
        options = []
        for bot in bots:
            yield
            self._steps += 1
            if job.shape and (found := plan(job, bot)):
                options.append((found.cost, bot.id))
        return options

    def _take_cheapest(self, job: Job, options: _Options) -> Generator[None, float, bool]:
        """Anything may have happened since a cost was worked out, so each is worked out again before it is paid."""
        while options:
            now = yield
            self._steps += 1
            if not self._may_start(job):
                return True
            assert job.shape
            cost, bot_id = options[0]
            bot = self._fleet.bots.get(bot_id)
            found = plan(job, bot) if bot and self._fits(job.shape, bot) else None
            if not (bot and found):
                heapq.heappop(options)
            elif found.cost > cost:
                heapq.heapreplace(options, (found.cost, bot_id))
            else:
                for lease in found.victims:
                    self._stop(lease, job, now)
                self._promise(job, bot, found.devices)
                self._review(bot)
                # What is left of the room may do for the next job.
                heapq.heapreplace(options, ((0, [], 0.0), bot_id))
                return True
        return False
