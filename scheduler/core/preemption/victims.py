"""Chooses which jobs on one bot to stop: the fewest, then the least urgent, then those that lose the least work."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, combinations, islice
from typing import NamedTuple

from ..matching.refusals import Refusal, admit
from ..model import Bot, Job, Lease, LeaseState
from ..placement.large_jobs import would_delay
from ..placement.promises import staying, with_only

PREEMPTIONS_PER_JOB_MAX = 100  # After this many, a job is left to finish.
# Past this many sets on one bot, the choice is a set from which no job can be spared, but maybe not the smallest.
SETS_TRIED_MAX = 256

Cost = tuple[int, list[int], float]


class Plan(NamedTuple):
    victims: Sequence[Lease]  # None are needed if the room is free, or is held only by leases that are stopping.
    devices: Mapping[str, str]

    @property
    def cost(self) -> Cost:
        return _cost(self.victims)


def _cost(victims: Collection[Lease]) -> Cost:
    urgencies = sorted((-lease.job.priority for lease in victims), reverse=True)
    return len(victims), urgencies, -sum(lease.job.attempts[-1].started_at for lease in victims)


def can_give_way(lease: Lease) -> bool:
    job = lease.job
    return (
        job.preemptible
        and job.lease is lease
        and lease.state != LeaseState.CANCELLED
        and sum(bool(attempt.preempted_for) for attempt in job.attempts) < PREEMPTIONS_PER_JOB_MAX
    )


def _gives_way_to(lease: Lease, urgent: Job) -> bool:
    """No job stops the same job twice, so one that keeps coming back to the queue cannot make a loop."""
    return (
        lease.job.priority > urgent.priority
        and can_give_way(lease)
        and all(attempt.preempted_for != urgent.id for attempt in lease.job.attempts)
    )


def plan(job: Job, bot: Bot) -> Plan | None:
    """How to make room for a queued job on a bot whose class fits it, or None if stopping jobs would not help."""
    assert job.shape
    demand, saved = job.shape.demand, bot.saving_for
    if not bot.in_service:
        return None
    leases = staying(bot, job.priority, but=job)

    def without(victims: Collection[Lease]) -> Plan | None:
        gone = set(victims)
        view = with_only(bot, (lease for lease in leases if lease not in gone))
        verdict = admit(demand, view)
        if isinstance(verdict, Refusal):
            return None
        if saved and bot.saving_priority < job.priority and would_delay(demand, job.priority, view, saved):
            return None
        return Plan(list(victims), verdict)

    if found := without(()):
        return found
    candidates = sorted((lease for lease in leases if _gives_way_to(lease, job)), key=lambda lease: _cost([lease]))
    if not candidates or not (everything := without(candidates)):
        return None
    return next(filter(None, (without([lease]) for lease in candidates)), None) or _several(everything, without)


def _several(everything: Plan, without: Callable[[Collection[Lease]], Plan | None]) -> Plan:
    """Spares one job after another, the dearest first, and then looks for a cheaper set."""
    best, candidates = everything, everything.victims
    for spared in reversed(candidates):
        best = without([lease for lease in best.victims if lease is not spared]) or best
    sets = chain.from_iterable(combinations(candidates, size) for size in range(2, len(best.victims)))
    for victims in islice(sets, SETS_TRIED_MAX):
        if _cost(victims) < best.cost:
            best = without(victims) or best
    return best
