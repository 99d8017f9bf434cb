"""Serves `/metrics` in Prometheus's format. The server only keeps plain counters, which each scrape reads."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from starlette.responses import Response

from ...common.errors import Denied, MatchyardError
from ...common.text import clip
from ...protos import fleet_pb2
from . import service_calls
from .request_context import RequestContext
from .site import Site

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
DEMANDS_MAX = 50
DEMAND_KEPT_SECONDS = 3600
NEEDS_CHARS_MAX = 200
OTHER = "", "(other)"
# This leaves time to answer within Prometheus's default limit of 10 seconds for a scrape.
TIMEOUT_SECONDS = 3.0

Labels = tuple[str, ...]


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"matchyard_{name}", help_text, value)


def _counter(name: str, help_text: str, value: float) -> Metric:
    return CounterMetricFamily(f"matchyard_{name}", help_text, value)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    help_text: str,
    labels: Labels,
    values: Mapping[Labels, float],
) -> Metric:
    family = kind(f"matchyard_{name}", help_text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _needs_label(shape: fleet_pb2.Overview.Shape) -> str:
    needs = [f"{need.name}={need.value}" for need in shape.needs.properties]
    if shape.bots:
        needs.append(f"id={'|'.join(shape.bots)}{'|…' if shape.bots_total > len(shape.bots) else ''}")
    if shape.reservation:
        needs.append(f"reservation={shape.reservation}")
    return ",".join(sorted(needs))


class Demand:
    """Counts queued jobs by their needs. Users choose the needs, so only `DEMANDS_MAX` of them get a label at a time.

    A label stays at 0 for a while after its queue empties, because an autoscaler takes a missing series for a fault.
    """

    def __init__(self) -> None:
        self._last_queued: dict[Labels, float] = {}

    def measure(self, farm: fleet_pb2.Overview, now: float) -> dict[Labels, float]:
        known = {key: at for key, at in self._last_queued.items() if now - at < DEMAND_KEPT_SECONDS}
        queued = Counter[Labels]()
        for shape in farm.shapes:
            key = shape.instance_name, clip(_needs_label(shape), NEEDS_CHARS_MAX)
            if key in known or len(known) < DEMANDS_MAX:
                known[key] = now
                queued[key] += shape.queued
        self._last_queued = known
        # If the overview left some queues out, a label that it does not mention may still have jobs.
        idle = dict.fromkeys(known, 0) if len(farm.shapes) == farm.shapes_total else {}
        return {**idle, **queued, OTHER: farm.queued - queued.total()}


class _Scrape:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    def __init__(self) -> None:
        self._demand = Demand()
        self._process = ProcessCollector(namespace="matchyard", registry=None)

    async def serve(self, context: RequestContext) -> Response:
        if not context.sees_all:
            raise Denied("metrics cover every instance, so they take a token that is not limited to some")
        site, farm = context.site, None
        with contextlib.suppress(MatchyardError):
            request = fleet_pb2.GetOverviewRequest(shapes_max=DEMANDS_MAX, without_explanations=True)
            farm = await service_calls.ask(site, "Fleet.GetOverview", request, context.call, TIMEOUT_SECONDS)
        families = [
            _gauge("healthy", "1 if this server can reach the scheduler.", farm is not None and not site.trouble()),
            _gauge("reload_failed", "1 if the last SIGHUP met a bad file.", site.resources.counters.is_reload_failed),
            *(self._farm_metrics(farm) if farm is not None else ()),
            *_job_metrics(site),
            *_storage_metrics(site),
            *_rpc_metrics(site),
            *_budget_metrics(site),
            *self._process.collect(),
        ]
        registry = CollectorRegistry()
        registry.register(_Scrape(families))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE)

    def _farm_metrics(self, farm: fleet_pb2.Overview) -> Iterator[Metric]:
        now = time.time()
        yield _gauge("queued_jobs", "Jobs that wait for a bot.", farm.queued)
        yield _gauge("unmatched_jobs", "Queued jobs that no known bot could run.", farm.unmatched)
        yield _gauge("blocked_jobs", "Jobs that wait for other jobs.", farm.blocked)
        yield _gauge("running_jobs", "Jobs that a bot has a lease on.", farm.running)
        since = min((shape.waiting_since for shape in farm.shapes), default=now)
        yield _gauge("queue_age_seconds", "The age of the oldest job at the front of a queue.", max(now - since, 0))
        demand = self._demand.measure(farm, now)
        help_text = "Queued jobs by what they need."
        yield _labelled(GaugeMetricFamily, "unmet_demand_jobs", help_text, ("instance_name", "needs"), demand)
        yield _gauge("slots", "Slots of live bots.", farm.slots)
        states = [name for name, state in fleet_pb2.Availability.items() if state]
        bots: dict[Labels, float] = {(name.lower(),): farm.bots.get(name, 0) for name in states}
        yield _labelled(GaugeMetricFamily, "bots", "Known bots.", ("state",), bots)
        devices: dict[Labels, float] = {(name.lower(),): farm.devices.get(name, 0) for name in [*states, "MISSING"]}
        yield _labelled(GaugeMetricFamily, "devices", "Known devices.", ("state",), devices)
        yield from _on_demand_metrics(farm)


def _on_demand_metrics(farm: fleet_pb2.Overview) -> Iterator[Metric]:
    wanted: dict[Labels, float] = {(entry.name,): entry.wanted for entry in farm.on_demand}
    help_text = "Bots that an on-demand entry's queued and running jobs can use."
    yield _labelled(GaugeMetricFamily, "wanted_bots", help_text, ("entry",), wanted)
    phases = ("starting", "running", "draining", "stopping")
    bots: dict[Labels, float] = {(one.name, phase): getattr(one, phase) for one in farm.on_demand for phase in phases}
    yield _labelled(GaugeMetricFamily, "on_demand_bots", "An on-demand entry's bots.", ("entry", "phase"), bots)
    failing: dict[Labels, float] = {(entry.name,): entry.is_failing for entry in farm.on_demand}
    help_text = "1 if an entry's last start failed, or one of its bots could not be stopped."
    yield _labelled(GaugeMetricFamily, "on_demand_failing", help_text, ("entry",), failing)


def _job_metrics(site: Site) -> Iterator[Metric]:
    counters = site.resources.counters
    waits = counters.queue_wait_seconds
    yield HistogramMetricFamily("matchyard_queue_wait_seconds", "From queueing to a lease.", waits.buckets(), waits.sum)
    yield _counter("leases", "Attempts handed to bots.", counters.leases)
    yield _counter("retries", "Attempts after a job's first.", counters.retries)
    yield _counter("merged_executions", "Executions that joined an identical one under way.", counters.merged)
    ended: dict[Labels, float] = {(state, reason): number for (state, reason), number in counters.ended.items()}
    yield _labelled(CounterMetricFamily, "jobs_ended", "Jobs that have ended.", ("state", "reason"), ended)
    lookups: dict[Labels, float] = {("hit",): site.resources.cache.hits, ("miss",): site.resources.cache.misses}
    yield _labelled(CounterMetricFamily, "cache_lookups", "Lookups in the action cache.", ("result",), lookups)


def _storage_metrics(site: Site) -> Iterator[Metric]:
    usage = site.resources.storage.usage()
    yield _gauge("storage_blobs", "Blobs in the store.", usage.blobs)
    yield _gauge("storage_bytes", "The size of the store.", usage.bytes)
    yield _gauge("storage_limit_bytes", "The store's limit, --max-storage.", usage.max_bytes)
    yield _gauge("storage_pinned_bytes", "Inputs of unfinished jobs, which are not evicted.", usage.pinned_bytes)
    yield _counter("storage_evictions", "Blobs evicted to make room.", usage.evicted)


def _budget_metrics(site: Site) -> Iterator[Metric]:
    pools = site.resources.budget.pools()
    for name, help_text, figure in (
        ("in_flight_bytes", "What calls hold of the budget.", "used"),
        ("in_flight_peak_bytes", "The most that calls have held since the start.", "peak"),
        ("in_flight_limit_bytes", "The budget.", "limit"),
        ("in_flight_waiting_calls", "Calls that wait for room in the budget.", "waiting"),
    ):
        values: dict[Labels, float] = {(part,): getattr(pool, figure) for part, pool in pools.items()}
        yield _labelled(GaugeMetricFamily, name, help_text, ("part",), values)


def _rpc_metrics(site: Site) -> Iterator[Metric]:
    timings = site.timings
    ended: dict[Labels, float] = {(method, code.name): number for (method, code), number in timings.calls.items()}
    yield _labelled(CounterMetricFamily, "rpcs", "RPCs that have ended.", ("method", "code"), ended)
    latency = HistogramMetricFamily("matchyard_rpc_seconds", "From an RPC's start to its end.", labels=["method"])
    for method, seconds in timings.seconds_by_method.items():
        latency.add_metric([method], seconds.buckets(), seconds.sum)
    yield latency
