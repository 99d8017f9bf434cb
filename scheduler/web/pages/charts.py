"""Turns samples into the SVG paths of the overview's charts. A chart is 100 units square, and the page stretches it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....common.units import format_duration
from ..samples import PERIOD_SECONDS, POINTS, SPANS_SECONDS, Point

# A build comes in bursts, so one step's hit rate would jump between 0 and 100%.
HIT_RATE_STEPS = 10
GAP_STEPS = 5
WIDTH_SECONDS_MIN = 60


class Chart(NamedTuple):
    line: str
    area: str
    top: str
    start: str
    # Each reading is an x coordinate, and the text to show when the pointer is there.
    readings: list[tuple[float, str]]


def hit_rate(points: Sequence[Point]) -> float | None:
    """Returns cache hits as a percentage of the actions that were either answered from the cache or started."""
    hits, leases = sum(point.cache_hits for point in points), sum(point.leases for point in points)
    return 100 * hits / (hits + leases) if hits + leases else None


def utilisation(running: int, slots: int) -> float | None:
    return min(100 * running / slots, 100) if slots else None


def round_up(value: float, steps: Sequence[float] = (1, 2, 5, 10)) -> float:
    """Returns the smallest number, at or above `value`, that is one of `steps` times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next((step * power for step in steps if step * power >= value), 10 * power)


def charts(points: Sequence[Point], span: str, now: float) -> dict[str, Chart]:
    """Returns each chart by name. They begin at the first sample, so a new server's charts are not mostly blank."""
    width = max(now - points[0].at if points else 0, WIDTH_SECONDS_MIN)
    gap = GAP_STEPS * max(SPANS_SECONDS[span] / POINTS, PERIOD_SECONDS)

    def chart(value_at: Callable[[int, Point], float | None], unit: str = "") -> Chart:
        values = [(p.at, value) for i, p in enumerate(points) if (value := value_at(i, p)) is not None]
        top = 100 if unit else round_up(max([2, *(value for _, value in values)]), (1, 2, 3, 4, 6, 8, 10))
        runs: list[list[tuple[float, float]]] = []
        readings, previous = [], -math.inf
        for at, value in values:
            if at - previous > gap:
                runs.append([])
            x, previous = round(100 - 100 * (now - at) / width, 2), at
            runs[-1].append((x, round(100 - 100 * value / top, 1)))
            readings.append((x, f"{value:,.0f}{unit} · {format_duration(round(now - at) or 1)} ago"))
        paths = ["M" + "L".join(f"{x:g} {y:g}" for x, y in run) + "h0" for run in runs]
        area = "".join(f"{path}V100H{run[0][0]:g}Z" for path, run in zip(paths, runs, strict=True))
        start = format_duration(round(width / 60) * 60)
        return Chart("".join(paths), area, f"{top:,.0f}{unit}", start, readings)

    return {
        "queued": chart(lambda _, point: point.queued / point.samples),
        "running": chart(lambda _, point: point.running / point.samples),
        "hits": chart(lambda index, _: hit_rate(points[max(index + 1 - HIT_RATE_STEPS, 0) : index + 1]), "%"),
        "utilisation": chart(lambda _, point: utilisation(point.running, point.slots), "%"),
    }
