"""Puts a job that may start into the queue, and moves it there when its watchers or the fleet change."""

from collections.abc import Iterable, Mapping

from .agenda import Agenda
from .backlog import Backlog, Work
from .matching.fleet_dependent_needs import interpret, may_be_stale
from .matching.refusals import is_available
from .model import Demand, Job, Shape
from .placement.placement import Placement
from .placement.retries import places_to_avoid
from .waits import Waits
from .watchers import Watchers

RECHECK_SECONDS = 5.0  # How often a job that holds out for a better bot asks whether there still is one.


class Queueing:
    def __init__(
        self,
        agenda: Agenda,
        placement: Placement,
        live: Mapping[int, Job],
        watchers: Watchers,
        backlog: Backlog,
        waits: Waits,
    ) -> None:
        self._agenda = agenda
        self._placement = placement
        self._live = live
        self._watchers = watchers
        self._backlog = backlog
        self._waits = waits
        self._is_checking_estimates = False

    def enqueue(self, job: Job, now: float) -> None:
        job.is_set_aside = not self._watchers.is_watched(job, now)
        if job.is_set_aside:
            return
        demand = job.demand = interpret(self._placement.fleet, job.demand, now)
        if job.attempts:
            demand = self._elsewhere(job, now)
        expected_memory = self._placement.expected_memory
        demand = expected_memory.added_to(demand, job, now)
        has_foreign_estimates = demand.needs.foreign and demand.needs.has_estimates
        if (expected_memory.decided or has_foreign_estimates) and not self._is_checking_estimates:
            self._is_checking_estimates = True
            self._agenda.at(now + RECHECK_SECONDS, self._check_estimates, None)
        if not self._placement.enqueue(job, demand, now).witness:
            self._waits.time_unmatched(job, now)

    def _elsewhere(self, job: Job, now: float) -> Demand:
        """The demand that keeps the job away from as much of what has failed it as leaves it a bot."""
        for places in places_to_avoid(job):
            elsewhere = job.demand._replace(avoid=places)
            if self.has_other_bot(self._placement.fleet.shape(elsewhere, now)):
                self._agenda.at(now + RECHECK_SECONDS, self._check_avoidance, job.id)
                return elsewhere
        return job.demand

    def change_priority(self, job: Job, priority: int, now: float) -> None:
        """A queued job keeps the time that it has waited."""
        queued_at, is_queued = job.queued_at, job.shape is not None
        if is_queued:
            self._placement.dequeue(job, now)
        job.priority = priority
        if is_queued:
            self.enqueue(job, now)
            job.queued_at = queued_at

    def _requeue(self, job: Job, now: float) -> None:
        """Queues the job afresh. It keeps its place, which follows from its id, and the time that it has waited."""
        queued_at = job.queued_at
        if job.shape:
            self._placement.dequeue(job, now)
        self.enqueue(job, now)
        job.queued_at = queued_at or job.queued_at

    def _interpret_again(self, shapes: Iterable[Shape], now: float) -> None:
        for shape in list(shapes):
            demand = shape.demand._replace(avoid=frozenset(), expected_memory=0, takes_small_bot=False)
            if shape.jobs and interpret(self._placement.fleet, demand, now) != demand:
                self._backlog.add(self._requeue_all(shape))

    def _requeue_all(self, shape: Shape) -> Work:
        for job in list(shape.jobs.values()):
            now = yield
            if job.shape is shape:
                self._requeue(job, now)

    def _check_estimates(self, _: None, now: float) -> None:
        """Whether an estimate is above every bot also changes as bots are held, reserved or lost."""
        shapes = [shape for shape in self._placement.fleet.foreign if shape.jobs and shape.demand.needs.has_estimates]
        for shape in self._placement.expected_memory.stale_shapes(now):
            self._backlog.add(self._requeue_all(shape))
        self._is_checking_estimates = bool(shapes or self._placement.expected_memory.decided)
        if self._is_checking_estimates:
            self._agenda.at(now + RECHECK_SECONDS, self._check_estimates, None)
            self._interpret_again(shapes, now)

    def has_other_bot(self, shape: Shape) -> bool:
        return any(is_available(shape.demand, bot) for bot in self._placement.fleet.able_bots(shape))

    def _check_avoidance(self, job_id: int, now: float) -> None:
        """Lets a job go back to where it has failed, once no other bot is left."""
        job = self._live.get(job_id)
        if not (job and job.shape and job.shape.demand.avoid):
            return
        if self.has_other_bot(job.shape):
            self._agenda.at(now + RECHECK_SECONDS, self._check_avoidance, job_id)
        else:
            self._placement.dequeue(job, now)
            self.enqueue(job, now)

    def follow_changes(self, now: float) -> None:
        if self._watchers.changed:
            for job in self._watchers.take_moves(now):
                self._requeue(job, now)
        if (fleet := self._placement.fleet).has_changed:
            fleet.has_changed = False
            self._interpret_again((shape for shape in fleet.foreign if shape.jobs and may_be_stale(fleet, shape)), now)
