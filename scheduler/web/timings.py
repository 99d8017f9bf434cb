"""Counts the RPCs that have ended and how long they took, for the metrics."""

from collections import Counter, defaultdict

from ...common.errors import Code
from ...common.histogram import Histogram

BOUNDS_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0)


class RpcTimings:
    def __init__(self) -> None:
        self.calls: Counter[tuple[str, Code]] = Counter()
        self.seconds_by_method: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(BOUNDS_SECONDS))

    def observe(self, method: str, code: Code, seconds: float) -> None:
        self.calls[method, code] += 1
        self.seconds_by_method[method].observe(seconds)
