"""How long RPCs take. Plain counters, because this runs once in every call."""

from bisect import bisect_left
from collections import Counter, defaultdict

from ...common.errors import Code

BOUNDS_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0)


class RpcTimings:
    def __init__(self) -> None:
        self.calls: Counter[tuple[str, Code]] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        # By method: how many calls were within each bound and not the one before, then how many were longer.
        self.buckets: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(BOUNDS_SECONDS) + 1))

    def observe(self, method: str, code: Code, seconds: float) -> None:
        self.calls[method, code] += 1
        self.seconds[method] += seconds
        self.buckets[method][bisect_left(BOUNDS_SECONDS, seconds)] += 1
