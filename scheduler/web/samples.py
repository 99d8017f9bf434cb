"""Samples the farm's totals every few seconds for the charts, and keeps them in a fixed amount of memory."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from ...common.errors import MatchyardError
from ...protos import fleet_pb2
from ..transport.call import Call
from .service_calls import ask
from .site import Site

SPANS_SECONDS = {"10m": 600, "1h": 3600, "24h": 86400}
POINTS = 300
PERIOD_SECONDS = 2.0


@dataclass(slots=True)
class Point:
    """Holds the sums of the samples that fell within one step of a chart."""

    at: float
    samples: int = 0
    queued: int = 0
    running: int = 0
    slots: int = 0
    cache_hits: int = 0
    leases: int = 0


class Samples:
    def __init__(self) -> None:
        self.points = {span: deque[Point](maxlen=POINTS) for span in SPANS_SECONDS}
        self._last_counts: tuple[int, int] | None = None

    def add(self, now: float, overview: fleet_pb2.Overview) -> None:
        counts = overview.cache_hits, overview.leases
        before, self._last_counts = self._last_counts or counts, counts
        hits, leases = counts[0] - before[0], counts[1] - before[1]
        if hits < 0 or leases < 0:  # Another replica schedules now, and has counts of its own.
            hits = leases = 0
        for span, points in self.points.items():
            step = SPANS_SECONDS[span] / POINTS
            if not points or now // step > points[-1].at // step:
                points.append(Point(now))
            point = points[-1]
            point.samples += 1
            point.queued += overview.queued
            point.running += overview.running
            point.slots += overview.slots
            point.cache_hits += hits
            point.leases += leases

    def within(self, span: str, now: float) -> list[Point]:
        return [point for point in self.points[span] if 0 <= now - point.at <= SPANS_SECONDS[span]]

    async def keep_sampling(self, site: Site) -> None:
        while True:
            try:
                overview = await ask(site, "Fleet.GetOverview", fleet_pb2.GetOverviewRequest(), Call(user="dashboard"))
            except MatchyardError:
                self._last_counts = None  # The charts show a gap.
            else:
                self.add(time.time(), overview)
            await asyncio.sleep(PERIOD_SECONDS)
