"""Decides how much room to keep for a job that states no memory, and whether the kernel's kill earns it another run.

The estimate goes into the demand with which the job is queued, and never into the job's own. It changes only when the
job starts and beside what, so it can neither make a job unmatchable nor reach the bot.
"""

from ....common.needs.vocabulary import MEMORY
from ....protos.dialect import KILLED_BY_KERNEL
from ..matching.fleet import Fleet
from ..matching.memory_steps import STEP_BELOW, is_too_small, memory_bytes_of, step_of
from ..matching.refusals import is_available
from ..model import Demand, Job, Lease, Policy, Shape
from ..offers import MEMORY_BYTES_MIN
from .run_history import RunHistory

GROWTH_AFTER_KILL = 2


def _states_memory(demand: Demand) -> bool:
    """Another server's estimate counts too, since its user has chosen it."""
    return MEMORY in dict(demand.needs.resources) or demand.needs.is_oversized


class ExpectedMemory:
    def __init__(self, policy: Policy, fleet: Fleet, run_history: RunHistory) -> None:
        self._policy = policy
        self._fleet = fleet
        self._run_history = run_history
        # For each demand that may be above some bots, the one that its jobs are queued with, until `stale_shapes`.
        self.decided: dict[Demand, Demand] = {}

    def added_to(self, demand: Demand, job: Job, now: float) -> Demand:
        """The demand to queue the job with."""
        size = self._run_history.expected_memory_bytes(job)
        step = step_of(max(size, self._room_after_kills(job)) if job.attempts else size)
        if not step or _states_memory(demand):
            return demand
        # A job that names its bots has chosen for itself.
        demand = demand._replace(expected_memory=step, takes_small_bot=bool(demand.needs.identity))
        if demand.takes_small_bot or STEP_BELOW[step] < MEMORY_BYTES_MIN:
            return demand
        return self.decided.get(demand) or self._decide(demand, now)

    def stale_shapes(self, now: float) -> list[Shape]:
        """The shapes whose jobs have to be queued again, because a bot that is large enough has come or gone."""
        earlier, self.decided = self.decided, {}
        shapes = ((demand, self._fleet.shapes.get(queued_with)) for demand, queued_with in earlier.items())
        return [shape for demand, shape in shapes if shape and shape.jobs and self._decide(demand, now) != shape.demand]

    def may_run_again(self, lease: Lease, now: float) -> bool:
        """Whether the kernel has killed this attempt of a build tool's action, and another could have more room."""
        job = lease.job
        if job.attempts[-1].usage.killer != KILLED_BY_KERNEL or job.submitted or _states_memory(job.demand):
            return False
        if self._attempts_left(job) < 1:
            return False
        others = self._fleet.able_bots(self._fleet.shape(job.demand, now))
        return not lease.is_exclusive or any(memory_bytes_of(bot) > memory_bytes_of(lease.bot) for bot in others)

    def _attempts_left(self, job: Job) -> int:
        return (job.attempts_max or self._policy.attempts) - job.attempts_counted

    def _room_after_kills(self, job: Job) -> int:
        """Twice what it had or reached. Its last attempt gets at least as much as the whole bot on which it died."""
        room = 0
        for attempt in job.attempts:
            if attempt.usage.killer == KILLED_BY_KERNEL:
                had = max(attempt.expected_memory, attempt.usage.peak_memory_bytes or 0)
                room = max(room, GROWTH_AFTER_KILL * had, MEMORY_BYTES_MIN)
                if self._attempts_left(job) == 1 and (bot := self._fleet.bots.get(attempt.bot_id)):
                    room = max(room, memory_bytes_of(bot))
        return room

    def _decide(self, demand: Demand, now: float) -> Demand:
        """A bot that is too small gets the job only if no larger one is in service."""
        on_any = demand._replace(takes_small_bot=True)
        decision = demand
        for bot in self._fleet.able_bots(self._fleet.shape(demand, now)):
            if is_available(demand, bot):
                decision = demand
                break
            if is_too_small(bot, demand) and is_available(on_any, bot):
                decision = on_any
        self.decided[demand] = decision
        return decision
