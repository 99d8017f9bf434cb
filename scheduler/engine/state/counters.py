"""The running totals that the metrics and the dashboard show. Each process starts them from zero."""

from collections import Counter
from dataclasses import dataclass, field

from ....common.histogram import Histogram

WAIT_BOUNDS_SECONDS = (0.001, 0.01, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0)


@dataclass(slots=True)
class Counters:
    merged: int = 0
    leases: int = 0
    retries: int = 0
    is_reload_failed: bool = False
    # The jobs that have ended, by their state in lower case and their reason, which may be "".
    ended: Counter[tuple[str, str]] = field(default_factory=Counter)
    queue_wait_seconds: Histogram = field(default_factory=lambda: Histogram(WAIT_BOUNDS_SECONDS))

    def count_lease(self, waited_seconds: float, is_retry: bool) -> None:
        self.leases += 1
        self.retries += is_retry
        self.queue_wait_seconds.observe(waited_seconds)
