"""Running totals, for metrics and the dashboard. They start from nothing with each process."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from ...core.model import Job, Reason, State

WAIT_BOUNDS_SECONDS = (0.001, 0.01, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0)


@dataclass(slots=True)
class Counters:
    merged: int = 0
    leases: int = 0
    retries: int = 0
    ended: Counter[tuple[State, Reason]] = field(default_factory=Counter)
    # Time in the queue: how many waits were within each bound and not the one before, then how many were longer.
    waits: list[int] = field(default_factory=lambda: [0] * (len(WAIT_BOUNDS_SECONDS) + 1))
    wait_seconds: float = 0.0

    def count_lease(self, job: Job) -> None:
        self.leases += 1
        self.retries += len(job.attempts) > 1
        waited = job.attempts[-1].started_at - job.queued_at if job.queued_at else 0.0
        self.waits[bisect_left(WAIT_BOUNDS_SECONDS, waited)] += 1
        self.wait_seconds += waited
