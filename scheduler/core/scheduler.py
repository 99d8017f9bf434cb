"""Puts the core together.

To use it, call a method of `jobs`, `sessions` or `holds` with an event and the time. Then call `settle`, which makes
every decision that has become possible and returns the effects.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .agenda import Agenda
from .effects import Effect
from .holds import HoldBook
from .inventory import Inventory
from .jobs import Jobs
from .model import Batch, Bot, Estimate, EstimateKey, Holds, Job, LeaseState, Policy, State
from .placement.placement import Placement
from .scaling.entries import OnDemand, StartedBot
from .scaling.lifecycle import Lifecycle
from .scaling.scaler import Scaler
from .sessions import Sessions

# A timer may look at every bot, so a larger fleet than this gets fewer of them in each tick.
TIMERS_PER_TICK_MAX, SMALL_FLEET_BOTS = 128, 50
STEPS_PER_TICK_MAX = 4  # Of the backlog.
SHORT_STALL_SECONDS_MAX = 10.0  # Our clients hang up when a ping has gone unanswered for this long.
# How long rarities may stay a little stale, for each bot in the fleet.
RESCORE_SECONDS_PER_BOT = 0.005


@dataclass(slots=True)
class Snapshot:
    """What the database kept."""

    jobs: Iterable[Job] = ()  # The unfinished ones, in order of id.
    bots: Iterable[Bot] = ()
    holds: Mapping[str, Holds] = field(default_factory=dict)
    batch_failures: Mapping[int, int] = field(default_factory=dict)
    ended: Mapping[int, State] = field(default_factory=dict)  # The ended jobs that the unfinished ones need to succeed.
    estimates: Mapping[EstimateKey, Estimate] = field(default_factory=dict)
    started_bots: Sequence[StartedBot] = ()


class Scheduler:
    def __init__(
        self, policy: Policy, new_id: Callable[[], str], on_demand: Mapping[str, OnDemand] | None = None
    ) -> None:
        self.policy = policy
        self._agenda = Agenda()
        self.placement = Placement(policy, self._agenda, new_id)
        self.fleet = self.placement.fleet
        self.queue = self.placement.queue
        self.jobs = Jobs(policy, self._agenda, self.placement)
        self.holds = HoldBook(self._agenda, self.placement)
        self.inventory = Inventory(policy, self._agenda, self.fleet.bots, self.holds)
        self.sessions = Sessions(policy, self._agenda, self.placement, self.jobs.attempts, self.holds, self.inventory)
        self._rescored_at = 0.0
        entries, restarts = on_demand or {}, self.jobs.restarts
        lifecycle = Lifecycle(entries, self._agenda, self.placement, self.sessions, restarts, policy.bot_timeout)
        self.scaler = Scaler(entries, self.placement, self.holds, lifecycle)

    def restore(self, snapshot: Snapshot, now: float) -> None:
        """Picks up where an earlier scheduler left off. Every timeout starts afresh."""
        self._agenda.back_at = now
        self.placement.run_history.adopt(snapshot.estimates)
        for bot_id, holds in snapshot.holds.items():
            self.holds.adopt(bot_id, holds)
        for bot in snapshot.bots:
            self.sessions.adopt(bot, now)
        self.inventory.restore(now)
        for batch_id, failures in snapshot.batch_failures.items():
            self.jobs.batches[batch_id] = Batch(batch_id, failures)
        for job in snapshot.jobs:
            self.jobs.adopt(job, now)
            if job.awaited_restart:
                self.jobs.restarts.adopt(job, now)
            elif job.state == State.RUNNING:
                attempt = job.attempts[-1]
                # The bot may or may not have heard of it: it is PENDING until the bot says otherwise.
                lease = self.placement.hold(job, self.fleet.bots[attempt.bot_id], attempt)
                lease.state = lease.told = LeaseState.CANCELLED if attempt.preempted_for else LeaseState.PENDING
        for job in list(self.jobs.live.values()):
            self.jobs.links.catch_up(job, snapshot.ended, now)
        self.jobs.preemption.restore(self.jobs.live)
        self.scaler.restore(snapshot.started_bots, now)

    def forgive_silence(self, now: float) -> None:
        """The scheduler itself was away, so nobody's silence until now counts against them."""
        self._agenda.note_outage(now)

    def note_stall(self, now: float, seconds: float) -> None:
        """The scheduler has heard nobody for that long.

        A stall only puts timeouts off by its length, or else frequent ones would keep a dead bot alive for ever.
        After a long one, callers may have hung up and need time to return, so each timeout starts afresh, once.
        """
        is_long = seconds >= min(SHORT_STALL_SECONDS_MAX, self.policy.bot_timeout / 2)
        self._agenda.note_stall(now, seconds, is_long=is_long)

    def tick(self, now: float) -> bool:
        """Acts on what is due. Returns whether there is more, for another call after `settle`."""
        if self.fleet.changes and now - self._rescored_at > RESCORE_SECONDS_PER_BOT * len(self.fleet.bots):
            self._rescored_at = now
            self.placement.rescore()
        self.fleet.drop_unused_shapes(now)
        self.work_off(now)
        timers = TIMERS_PER_TICK_MAX // (1 + len(self.fleet.bots) // SMALL_FLEET_BOTS)
        if self._agenda.run_due(now, max(timers, 1)):
            return True
        self.scaler.tick(now)
        self.jobs.waits.forget_summaries()
        return bool(self.jobs.backlog)

    def work_off(self, now: float) -> None:
        """Takes a few steps of `jobs.backlog`. Each `tick` does this too."""
        self.jobs.backlog.go_on(now, STEPS_PER_TICK_MAX)

    def settle(self, now: float) -> list[Effect]:
        """Makes every decision that the events since the last call allow."""
        self.jobs.settle(now)
        if not self.jobs.backlog.urgent:
            self.placement.settle(now)
        self.sessions.settle()
        self.fleet.limit_unused_shapes(now)
        return self._agenda.take_effects()
