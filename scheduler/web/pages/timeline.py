"""Serves the list of recent builds and job groups, and the timeline of each one."""

import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from starlette.responses import Response

from ....common.errors import NotFound
from ....common.text import clip, natural_key
from ....protos import jobs_pb2
from ....protos.job_phases import Span, mishap_of, spans_of, totals
from ..rendering import in_render_thread
from ..request_context import RequestContext
from .charts import round_up
from .filters import choose, spellings

JOBS_PER_CALL = 200
JOBS_PER_INDEX = 1000
JOBS_PER_TIMELINE = 2000
GROUPS_PER_PAGE = 50
ROWS_PER_PAGE = 100
BOTS_DRAWN_MAX = 100
TICKS = 6
_ROUND_SECONDS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400)


class Row(NamedTuple):
    job: jobs_pb2.Job
    spans: list[Span]
    totals: dict[str, float]
    mishaps: Counter[str]  # These count the attempts that gave the job no result, by what became of them.


class Bar(NamedTuple):
    """A bar in the timeline stands for one attempt at a job."""

    job: jobs_pb2.Job
    spans: list[Span]
    mishap: str


class Timeline(NamedTuple):
    rows: list[Row]
    lanes: dict[str, list[list[Bar]]]  # The keys are bot ids.
    start: float
    seconds: float
    ticks: list[float]
    totals: dict[str, float]


_ORDERS: dict[str, Callable[[Row], float]] = {
    "start": lambda row: row.job.id,
    "longest": lambda row: -sum(row.totals[phase] for phase in ("fetch", "run", "upload")),
}


async def _jobs(context: RequestContext, groups: list[str], limit: int) -> tuple[list[jobs_pb2.Job], str]:
    """Returns the newest jobs and a page token for older ones. Small calls keep the scheduler responsive."""
    request = jobs_pb2.ListJobsRequest(
        page_size=JOBS_PER_CALL, page_token=context.query("page"), with_timings=bool(groups)
    )
    request.filter.groups.extend(groups)
    jobs: list[jobs_pb2.Job] = []
    for _ in range(limit // JOBS_PER_CALL):
        found = await context.ask("Jobs.ListJobs", request)
        jobs += found.jobs
        request.page_token = found.next_page_token
        if not request.page_token:
            break
    return jobs, request.page_token


async def show(context: RequestContext) -> Response:
    if not (name := context.query("group")):
        return await _list_groups(context)
    return await context.render("timeline.html", 200, **await of_group(context, name))


async def of_group(context: RequestContext, name: str) -> dict[str, object]:
    """Returns what `timeline_sections.html` needs."""
    order = choose(_ORDERS, context.query("order") or "start", "an order")
    groups = (await context.ask("Jobs.GetGroups", jobs_pb2.GetGroupsRequest(names=spellings([name])))).groups
    jobs, earlier = await _jobs(context, [groups[0].name], JOBS_PER_TIMELINE) if groups else ([], "")
    if not jobs:
        raise NotFound(f"no job is in the group '{clip(name)}'; an action that the cache answers may leave none")
    timeline = await in_render_thread(lambda: lay_out(jobs, time.time()))
    start = context.number("from")
    return {
        "group": groups[0].name,
        "states": groups[0].jobs,
        "timeline": timeline,
        "rows": sorted(timeline.rows, key=order)[start : start + ROWS_PER_PAGE],
        "end": start + ROWS_PER_PAGE,
        "bots_max": BOTS_DRAWN_MAX,
        "earlier": earlier,
    }


async def _list_groups(context: RequestContext) -> Response:
    """A group is listed once, on the page that has its newest job, and with all of its jobs counted."""
    jobs, earlier = await _jobs(context, [], JOBS_PER_INDEX)
    newest: dict[str, int] = {}
    for job in jobs:
        if job.spec.group:
            newest.setdefault(job.spec.group, job.id)
    names = list(newest)
    found = await context.ask("Jobs.GetGroups", jobs_pb2.GetGroupsRequest(names=names[:GROUPS_PER_PAGE]))
    if found.names_covered < len(names):
        earlier = str(newest[names[found.names_covered]] + 1)
    groups = [group for group in found.groups if group.last_job_id < (context.number("page") or math.inf)]
    return await context.render("groups.html", groups=groups, earlier=earlier)


def _mishaps(job: jobs_pb2.Job) -> Counter[str]:
    return Counter(filter(None, (mishap_of(job, index) for index in range(len(job.attempts)))))


def lay_out(jobs: list[jobs_pb2.Job], now: float) -> Timeline:
    rows = [Row(job, spans := spans_of(job, now), totals(spans), _mishaps(job)) for job in jobs]
    bars = defaultdict[str, list[Bar]](list)
    for row in rows:
        for attempt, parts in groupby(row.spans, lambda span: span.attempt):
            if attempt is not None:
                bars[row.job.attempts[attempt].bot].append(Bar(row.job, list(parts), mishap_of(row.job, attempt)))
    start = min(row.spans[0].start for row in rows)
    seconds = max(max(row.spans[-1].end for row in rows) - start, 0.01)
    return Timeline(
        rows,
        {bot: _lanes(bars[bot]) for bot in sorted(bars, key=natural_key)},
        start,
        seconds,
        _ticks(seconds),
        totals(span for row in rows for span in row.spans),
    )


def _lanes(bars: list[Bar]) -> list[list[Bar]]:
    """Spreads the bars over as few lanes as keep them apart, which is the most jobs that the bot ran at once."""
    lanes: list[list[Bar]] = []
    free_at: list[tuple[float, int]] = []
    for bar in sorted(bars, key=lambda bar: bar.spans[0].start):
        if free_at and free_at[0][0] <= bar.spans[0].start:
            _, index = heapq.heappop(free_at)
        else:
            index = len(lanes)
            lanes.append([])
        lanes[index].append(bar)
        heapq.heappush(free_at, (bar.spans[-1].end, index))
    return lanes


def _ticks(seconds: float) -> list[float]:
    least = seconds / TICKS
    if least <= 10:
        step = round_up(least)
    else:
        step = next((step for step in _ROUND_SECONDS if step >= least), 86400 * round_up(least / 86400))
    return [index * step for index in range(TICKS + 1) if index * step < 0.95 * seconds]
